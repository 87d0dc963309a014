"""`--model manual` and `--model replay:RUN`."""

import shutil

import pytest

from flopsmith.files import MAX_SOURCE_BYTES
from tests.support.model_server import block, calls
from tests.support.toy_judge import START, ToyJudge, kernel, rewrite, write_task


def saved(folder, text, name="reply.md", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return "--reply", folder / name


def test_manual_waits_for_each_reply(toy, tmp_path):
    ended = toy.start("--model", "manual", "--rounds", 2)
    assert (ended.status, ended.json["waiting_for"]) == (3, ["prompts/001.md"])
    assert "flopsmith run --resume out --reply FILE" in ended.stderr
    prompt = toy.read("prompts/001.md")
    assert START in prompt
    assert "<<<<<<< SEARCH" in prompt
    assert "apply_diff" not in prompt
    assert (toy.resume().status, toy.read("prompts/001.md")) == (3, prompt)

    ended = toy.resume(*saved(tmp_path, rewrite("wrong")))
    assert (ended.status, ended.json["waiting_for"]) == (3, ["prompts/002.md"])
    assert "ROOT CAUSE" in toy.read("prompts/002.md")
    ended = toy.resume(*saved(tmp_path, rewrite(2)))
    assert (ended.column("route"), ended.result["waiting_for"]) == (["failed", "good"], [])
    assert toy.resume(*saved(tmp_path, rewrite(3))).status == 2


def test_manual_calls_no_model_even_if_one_is_at_hand(toy, tmp_path, monkeypatch):
    toy.serve(["unused"])
    monkeypatch.setenv("OPENAI_BASE_URL", toy.server.url)
    monkeypatch.setenv("FLOPSMITH_MODEL", "scripted")
    toy.start("--model", "manual", "--rounds", 1)
    assert toy.resume(*saved(tmp_path, rewrite(2))).column("route") == ["good"]
    assert toy.server.requests == []


def test_a_wide_manual_round_takes_its_replies_in_any_number_of_goes(toy, tmp_path):
    assert len(toy.start("--model", "manual", "--rounds", 1, "--width", 3).json["waiting_for"]) == 3
    assert len({toy.read(f"prompts/00{n}.md") for n in (1, 2, 3)}) == 3
    first, second, third = (saved(tmp_path, rewrite(n), f"{n}.md") for n in (2, 4, 3))
    assert toy.resume(*first).json["waiting_for"] == ["prompts/002.md", "prompts/003.md"]
    assert toy.resume(*first, *second, *third).status == 2
    verdicts = toy.resume(*second, *third).column("verdict")
    assert [verdict["speed"]["speedup"] for verdict in verdicts] == [2, 4, 3]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (rewrite(2).replace("\n", "\r\n"), "utf-8-sig"),
        (rewrite(2).replace("\n", "\r\n"), "utf-16"),
        (f"Voilà\N{EM DASH}faster\n{rewrite(2)}", "cp1252"),
        (rewrite(2).replace("    ", "\xa0" * 4), "utf-8"),
        (kernel(2), "utf-8"),
    ],
    ids=["notepad", "powershell", "ansi", "web-page", "bare-code"],
)
def test_replies_as_people_save_them(toy, tmp_path, text, encoding):
    toy.start("--model", "manual", "--rounds", 1)
    toy.resume(*saved(tmp_path, text, encoding=encoding))
    assert toy.read("best.py") == kernel(2)


def test_an_unusable_reply_file_costs_no_round(toy, tmp_path):
    toy.start("--model", "manual", "--rounds", 1)
    assert toy.resume(*saved(tmp_path, " \n")).status == 2
    for path in ("absent", tmp_path, toy.out / "prompts/001.md"):
        assert toy.resume("--reply", path).status == 2
    assert toy.resume(*saved(tmp_path, rewrite(2))).column("route") == ["good"]


def test_a_prompt_may_be_longer_than_a_reply_may(toy, tmp_path):
    toy.start("--model", "manual", "--rounds", 1)
    (toy.out / "prompts/001.md").write_text("x" * (MAX_SOURCE_BYTES + 1))
    assert toy.resume(*saved(tmp_path, rewrite(2))).column("route") == ["good"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_prompt_that_an_editor_saved_again_is_still_told_from_a_reply(toy, tmp_path, encoding):
    toy.start("--model", "manual", "--rounds", 1)
    prompt = toy.out / "prompts/001.md"
    prompt.write_text(prompt.read_text(), encoding=encoding, newline="\r\n")
    assert toy.resume("--reply", prompt).status == 2
    assert toy.resume(*saved(tmp_path, rewrite(2))).column("route") == ["good"]


def test_a_waiting_run_can_be_ended_or_handed_to_a_model(toy, tmp_path):
    toy.start("--model", "manual")
    toy.resume(*saved(tmp_path, rewrite(2)))
    assert toy.resume("--rounds", 1).result["best"]["attempt"] == 1
    assert toy.resume(*toy.serve([rewrite(3)]), "--rounds", 2).column("parent") == [0, 1]


def replay(toy, tmp_path, *flags):
    earlier, toy.out = toy.out.rename(tmp_path / "moved"), tmp_path / "again"
    toy.work.clear()
    place = ["--out", toy.out, "--sandbox", "process"]
    return toy.flopsmith("run", "--model", f"replay:{earlier}", *place, "--json", *flags)


def test_a_replay_makes_the_same_attempts_and_measures_them_afresh(toy, tmp_path):
    with_tools = calls(("apply_diff", {"diff": rewrite(2, "gfx950: 5")}), ("check", {}))
    replies = [rewrite("wrong"), with_tools, "Mended it", block("nowhere", "x"), rewrite(3)]
    first = toy.run(replies, "--rounds", 4)
    shutil.rmtree(toy.task)
    second = replay(toy, tmp_path, "--target", "gfx950")
    for field in ("summary", "route", "parent", "file"):
        assert second.column(field) == first.column(field)
    assert (first.result["best"]["attempt"], second.result["best"]["attempt"]) == (4, 2)
    assert second.result["usage"] == {"input_tokens": 0, "output_tokens": 0, "dollars": 0}
    assert (len(toy.server.requests), toy.events("tuned")) == (len(replies), [])


@pytest.mark.slow
def test_an_edit_still_applies_when_the_tuner_chooses_otherwise(toy, tmp_path, monkeypatch):
    edit = block("# speed: 2", "# speed: 3") + block("BLOCK=256)", "BLOCK=256)  # Seen.")
    toy.run([rewrite(2, "likes BLOCK 256"), edit], "--tune")
    monkeypatch.setattr(ToyJudge, "favourite_block", 64)
    assert replay(toy, tmp_path).column("route") == ["good", "good"]
    assert "BLOCK=64" in toy.read("attempts/001.py")
    assert "# Seen." in toy.read("best.py")


@pytest.mark.slow
def test_a_replay_keeps_the_rounds_as_they_were_and_outlives_its_source(toy, tmp_path):
    toy.run([rewrite(n) for n in range(2, 9)], "--width", 3, "--rounds", 1)
    toy.resume("--width", 2, "--rounds", 2)
    assert replay(toy, tmp_path, "--rounds", 1).column("round") == [1, 1, 1]
    shutil.rmtree(tmp_path / "moved")
    ended = toy.resume("--rounds", 9)
    assert ended.column("round") == [1, 1, 1, 2, 2]
    assert ended.result["stopped"] == "every reply is played"


def test_a_replay_goes_past_a_budget_that_was_lowered_to_end_the_run(toy, tmp_path):
    toy.run([rewrite(2), rewrite(3)])
    toy.resume("--rounds", 1)
    assert replay(toy, tmp_path).result["best"]["attempt"] == 2


def test_what_cannot_be_replayed_is_refused(toy, tmp_path):
    toy.start()
    assert "holds no replies" in replay(toy, tmp_path).json["error"]
    assert "not a run folder" in toy.start("--model", f"replay:{tmp_path}").json["error"]
    toy.task = write_task(tmp_path / "other", kernel(1))
    assert "starts from another" in toy.start("--model", "replay:moved").json["error"]
    assert not toy.out.exists()
