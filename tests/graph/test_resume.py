"""Going on with a run: after a fault, after its end, elsewhere, and from a folder in bad shape."""

import json
import shutil
import sqlite3
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.machine import flopsmith
from tests.support.model_server import calls, http_error, prompt_of
from tests.support.toy_judge import ToyJudge, kernel, rewrite

_REJECTED = http_error(401, "bad key")


def stopped_mid_attempt(toy):
    """Attempt 1 is done, and attempt 2 has had one reply."""
    replies = [rewrite(2), calls(("apply_diff", {"diff": rewrite(3)})), _REJECTED, "", rewrite(4)]
    ended = toy.run(replies, "--rounds", 3)
    assert ended.status == 4
    assert "flopsmith run --resume out" in ended.stderr
    assert toy.read("best.py") == kernel(2)


def assert_ends_well(toy, *flags):
    ended = toy.resume(*flags)
    assert [verdict["speed"]["speedup"] for verdict in ended.column("verdict")] == [2, 3, 4]
    assert (ended.column("parent"), len(toy.server.requests)) == ([0, 1, 2], 5)
    assert ended.result["usage"]["input_tokens"] == 400


def test_a_fault_loses_no_reply_and_no_verdict(toy):
    stopped_mid_attempt(toy)
    assert_ends_well(toy)
    assert len(toy.work) == len(set(toy.work))


def test_a_moved_folder_needs_neither_its_old_place_nor_the_task(toy, tmp_path):
    stopped_mid_attempt(toy)
    old, toy.out = toy.out, toy.out.rename(tmp_path / "a new place")
    shutil.rmtree(toy.task)
    assert_ends_well(toy)
    assert (len(toy.events("started")), old.exists()) == (2, False)


@pytest.mark.slow
def test_a_finished_run_repeats_nothing_and_goes_on_with_more_rounds(toy):
    first = toy.run([rewrite(2, "likes BLOCK 512"), rewrite(3)], "--rounds", 1, "--tune").result
    toy.work.clear()
    assert toy.resume().result == first == json.loads(toy.read("result.json"))
    assert (toy.work, len(toy.server.requests)) == ([], 1)
    longer = toy.resume("--rounds", 2).result
    assert (longer["attempts"][0], longer["best"]["attempt"]) == (first["attempts"][0], 2)


def test_other_flags_keep_what_the_closing_search_found(toy):
    toy.run([rewrite(2, "likes BLOCK 512")])
    first = toy.resume("--tune").result
    assert first["best"]["tuning"]
    refused = toy.flopsmith("translate", "--resume", toy.out)
    assert (refused.status, "--translate" in refused.stderr) == (2, True)
    assert toy.resume("--no-tune").result["best"] == first["best"]


def test_a_time_out_stands_only_until_the_limit_is_raised(toy):
    first = toy.run([rewrite(2, "afresh takes 200")]).result
    assert (first["best"]["attempt"], "within 120 s" in first["notes"][0]) == (0, True)
    toy.work.clear()
    assert (toy.resume().result, toy.work) == (first, [])
    again = toy.resume("--timeout", 300).result
    assert (again["best"]["attempt"], again["notes"]) == (1, [])
    assert [work for work, _ in toy.work] == ["confirm"]


def test_a_refused_command_keeps_its_reply(toy, tmp_path):
    toy.start("--model", "manual", "--width", 2)
    (reply := tmp_path / "reply.md").write_text(rewrite(2))
    assert toy.resume("--reply", reply, "--target", "gfx1").status == 2
    assert toy.resume("--reply", reply).json["waiting_for"] == ["prompts/002.md"]


@pytest.mark.slow
def test_a_python_that_is_named_from_home_or_path_resumes(toy, monkeypatch):
    python = Path(sys.executable)
    monkeypatch.setenv("HOME", str(python.parent))
    monkeypatch.setenv("PATH", str(python.parent), prepend=":")
    assert toy.start("--python", python.name).status == toy.resume().status == 0
    assert toy.resume(f"--python=~/{python.name}").status == toy.resume().status == 0


def test_another_triton_judges_the_kernels_again(toy, monkeypatch):
    toy.run([rewrite(2)])
    toy.work.clear()
    monkeypatch.setattr(ToyJudge, "machine", replace(ToyJudge.machine, triton="4.0.0"))
    assert toy.resume().result["device"]["triton"] == "4.0.0"
    assert {("check", kernel(2)), ("confirm", kernel(2))} <= set(toy.work)


def test_the_first_command_can_be_repeated_with_resume(toy):
    result = toy.run([rewrite(2)]).result
    assert toy.start("--resume", toy.out).result == result
    assert toy.resume("--task", "softmax").status == toy.resume("--out", "other").status == 2


def test_a_mistyped_flag_does_not_stay_with_the_run(toy):
    stopped_mid_attempt(toy)
    for flags in (["--target", "gfx1"], ["--width", 0], ["--model", "replay:out"]):
        assert toy.resume(*flags).status == 2
    assert_ends_well(toy)


def test_the_endpoint_from_the_environment_is_remembered_but_can_change(toy, monkeypatch):
    def serve_by_environment(replies):
        toy.serve(replies)
        monkeypatch.setenv("OPENAI_BASE_URL", toy.server.url)

    serve_by_environment([_REJECTED])
    assert toy.start("--model", "scripted", "--evaluator", "builtin", "--rounds", 1).status == 4
    serve_by_environment([rewrite(2)])
    assert toy.resume().column("route") == ["good"]
    monkeypatch.delenv("OPENAI_BASE_URL")
    assert len(toy.resume("--rounds", 2).column("id")) == len(toy.server.requests) == 2


@pytest.mark.slow
def test_the_tuner_can_finish_a_round_whose_model_is_gone(toy):
    def answer(request):
        return rewrite(2) if "use this one: cure for strided" in prompt_of(request) else _REJECTED

    assert toy.run(answer, "--width", 3).status == 4
    ended = toy.resume("--model", "builtin", "--tune")
    assert (ended.column("route"), ended.result["best"]["attempt"]) == (["good"], 1)


def test_on_another_card_the_kernels_are_timed_again(toy):
    replies = [rewrite(2, "gfx950: 1.2"), rewrite(1.1, "gfx950: 3"), rewrite(4, "gfx950: wrong")]
    first = toy.run(replies, "--target", "gfx942")
    moved = toy.resume("--target", "gfx950")
    assert moved.column("route") == ["slow", "good", "failed"]
    assert (moved.result["device"]["target"], toy.read("best.py")) == (
        "gfx950",
        kernel(1.1, "gfx950: 3"),
    )
    assert "3.00x" in moved.column("feedback")[1]
    assert toy.resume("--target", "gfx942").result == first.result
    assert len(toy.server.requests) == 3


def test_no_time_of_the_old_card_survives_in_a_round_under_way(toy):
    replies = [rewrite(2, "gfx950: 0.5"), _REJECTED, "no headings"]
    assert toy.run(replies, "--rounds", 1, "--evaluator", "critic").status == 4
    ended = toy.resume("--target", "gfx950")
    assert (ended.column("route"), ended.result["best"]["attempt"]) == (["slow"], 0)


@pytest.mark.slow
def test_a_second_process_is_refused_and_harms_nothing(toy):
    others = []

    def answer(_):
        others.append(flopsmith("run", "--resume", toy.out))
        return rewrite(2)

    assert toy.run(answer, "--rounds", 1).column("route") == ["good"]
    assert (others[0].returncode, "in use by another" in others[0].stderr) == (2, True)


def test_an_out_that_is_taken_is_left_as_it_is(toy, tmp_path):
    toy.run([rewrite(2)])
    assert "already holds another run" in toy.start().json["error"]
    assert toy.read("best.py") == kernel(2)
    (toy.out / "run.json").unlink()
    assert "would overwrite" in toy.start().json["error"]
    assert toy.read("best.py") == kernel(2)
    assert "a file is in the way" in toy.start("--out", toy.out / "best.py" / "x").json["error"]


def test_a_later_format_is_refused(toy):
    toy.start()
    (toy.out / "run.json").write_text('{"format": 2, "all": "different"}')
    ended = toy.resume()
    assert (ended.status, "Upgrade flopsmith" in ended.stderr) == (2, True)


@pytest.mark.parametrize(
    "name", ["run.json", "attempts/001.json", "replies/002-author.json", "attempts/001.py"]
)
def test_a_damaged_record_is_named(toy, name):
    stopped_mid_attempt(toy)
    whole = (toy.out / name).read_bytes()
    (toy.out / name).write_bytes(whole[:40] + b"\xff")
    ended = toy.resume()
    assert (ended.status, f"{name} is damaged" in ended.stderr) == (2, True)
    (toy.out / name).write_bytes(whole)
    assert_ends_well(toy)


def test_an_edited_winner_is_kept_and_the_runs_own_are_not(toy):
    toy.run([rewrite(2), rewrite(3)], "--rounds", 1)
    toy.resume("--rounds", 2)
    assert list(toy.out.glob("best-*")) == []
    mine = (kernel(3) + "# Voilà.\r\n").encode("cp1252")
    (toy.out / "best.py").write_bytes(mine)
    ended = toy.resume()
    (kept,) = toy.out.glob("best-*")
    assert (kept.read_bytes(), toy.read("best.py")) == (mine, kernel(3))
    assert kept.name in ended.stderr


def test_what_can_be_made_again_is(toy):
    stopped_mid_attempt(toy)
    for path in (*toy.out.glob("journal/*"), *toy.out.glob("best.*"), toy.out / "result.json"):
        path.write_text("{")
    with (toy.out / "log.jsonl").open("a") as log:
        log.write('{"event": "torn')
    assert_ends_well(toy)
    assert (toy.read("best.py"), len(toy.events("finished"))) == (kernel(4), 1)


@pytest.mark.parametrize("part", ["file", "rows"])
def test_damaged_checkpoints_can_be_deleted(toy, part):
    stopped_mid_attempt(toy)
    checkpoints = toy.out / "checkpoints.sqlite"
    if part == "file":
        checkpoints.write_text("not a database" * 99)
    else:
        with closing(sqlite3.connect(checkpoints)) as store, store:
            store.execute("update checkpoints set checkpoint = substr(checkpoint, 1, 50)")
    ended = toy.resume()
    assert (ended.status, "delete it" in ended.stderr) == (4, True)
    checkpoints.unlink()
    assert_ends_well(toy)


@pytest.mark.parametrize("place", ["header", "password", "path", "query"])
def test_no_key_reaches_the_folder_or_the_terminal(toy, monkeypatch, place):
    key = "Zq81-very-secret-key"
    if place in ("header", "path"):
        monkeypatch.setenv("OPENAI_API_KEY", key)
    echo = calls(("apply_diff", {"diff": rewrite(2, key)}), text=f"{key} \ud800")
    flags = toy.serve([echo, f"I used {key}", http_error(401, f"{key} is wrong")])
    url = toy.server.url
    url = {
        "header": url,
        "password": url.replace("//", f"//me:{key}@"),
        "path": url.replace("/v1", f"/{key}/v1"),
        "query": f"{url}?api_key={key}",
    }[place]
    ended = toy.start(*flags, "--base-url", url)
    assert ended.status == 4
    assert key not in ended.stdout + ended.stderr
    assert [p for p in toy.out.rglob("*") if p.is_file() and key.encode() in p.read_bytes()] == []
    if toy.server.requests:
        assert toy.read("best.py") == kernel(2, "[key]")


def test_a_time_out_that_has_had_no_feedback_is_judged_again_under_a_higher_limit(toy, monkeypatch):
    monkeypatch.setattr(ToyJudge, "_restarted", True)  # So that the first verdict takes long.
    replies = [rewrite(2, "afresh takes 200"), _REJECTED, "no headings"]
    assert toy.run(replies, "--rounds", 1, "--evaluator", "critic").status == 4
    assert toy.resume("--timeout", 300).column("route") == ["good"]
