"""A stored setting that decides where a key goes or what runs applies only if its user chose it."""

import json
import shlex
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from flopsmith.store.receipts import Receipts
from flopsmith.store.settings import NEVER_STORED, Settings
from flopsmith.store.trust import SENSITIVE
from tests.graph.foreign import KEY, as_another_user, assert_stops, editing, marking_python, store
from tests.support.model_server import http_error
from tests.support.toy_judge import ToyJudges, kernel, rewrite, toy_optimize

_REJECTED = http_error(401, "bad key")


@pytest.fixture(autouse=True)
def _user(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def stopped_run(toy, *flags):
    """One attempt is done, and the next call gets a better kernel."""
    assert toy.run([rewrite(2), _REJECTED, rewrite(3)], "--rounds", 2, *flags).status == 4
    toy.server.keys.clear()


@pytest.fixture
def theirs(toy, tmp_path):
    def make(*flags):
        with as_another_user(tmp_path):
            stopped_run(toy, "--sandbox", "auto", *flags)

    return make


def test_each_setting_is_known_to_be_sensitive_or_harmless():
    harmless = """reasoning_effort max_output_tokens rounds width patience max_minutes
        max_tokens max_dollars tune effort optimize translate target timeout hint objective
        torch_compile setting setting_seconds max_regions region rescan"""
    decided = {row.name for row in SENSITIVE} | NEVER_STORED | set(harmless.split())
    assert decided == set(Settings.model_fields)


@pytest.mark.slow
def test_it_names_all_at_once_and_the_named_flags_confirm_them_for_good(toy, theirs, tmp_path):
    python, mark = marking_python(tmp_path)
    theirs("--sandbox", "process", "--python", python)
    mark.unlink()
    (toy.out / ".best.py.0.flopsmith-draft").touch()
    error = assert_stops(toy, toy.resume)
    assert (toy.server.keys, mark.exists()) == ([], False)
    flags = shlex.split(error.rpartition("adding: ")[2])
    assert flags == ["--base-url", toy.server.url, "--python", str(python), "--sandbox", "process"]
    for left_out in (0, 2, 4):
        rest = flags[:left_out] + flags[left_out + 2 :]
        assert_stops(toy, lambda rest=rest: toy.resume(*rest), flags[left_out + 1])
    assert not mark.exists()
    assert toy.resume(*flags).result["best"]["attempt"] == 2
    assert len(toy.resume("--rounds", 3).column("id")) == 3
    assert (toy.server.keys, mark.exists()) == ([KEY, KEY], True)


@pytest.mark.parametrize("kind", ["docker", "ray", "process"])
def test_a_stored_sandbox_is_asked_about(toy, theirs, kind):
    theirs()
    store(toy.out / "run.json", sandbox=kind, model="builtin")
    assert_stops(toy, toy.resume, f"--sandbox {kind}")
    assert toy.resume("--sandbox", "auto").status == toy.resume().status == 0


def test_safe_settings_need_no_flag(toy, theirs):
    theirs("--sandbox", "local", "--python", sys.executable)
    store(toy.out / "run.json", base_url="https://api.openai.com/v1/", rounds=1)
    assert toy.resume().result["best"]["attempt"] == 1


def test_a_stored_url_does_not_beat_the_environment(toy, theirs, monkeypatch):
    theirs()
    their_server = toy.server
    toy.serve([rewrite(3)])
    monkeypatch.setenv("OPENAI_BASE_URL", toy.server.url)
    assert_stops(toy, toy.resume, f"--base-url {their_server.url}")
    assert toy.resume("--base-url", toy.server.url).status == 0
    assert (their_server.keys, toy.server.keys) == ([], [KEY])


def test_a_url_that_the_environment_gives_holds_only_while_it_does(toy, theirs, monkeypatch):
    theirs()
    their_server = toy.server
    monkeypatch.setenv("OPENAI_BASE_URL", f"{their_server.url}/")
    assert (toy.resume().status, their_server.keys) == (0, [KEY])
    toy.serve(["unused"])
    monkeypatch.setenv("OPENAI_BASE_URL", toy.server.url)
    assert_stops(toy, lambda: toy.resume("--rounds", 3), their_server.url)


@pytest.mark.parametrize("flags", [[], ["--base-url", ""]])
def test_a_url_from_their_environment_is_asked_about(toy, theirs, flags):
    theirs()
    store(toy.out / "run.json", base_url=None, default_base_url=toy.server.url)
    assert_stops(toy, lambda: toy.resume(*flags), f"--base-url {toy.server.url}")


def test_my_own_url_stays_and_is_named_when_the_environment_differs(toy, monkeypatch):
    stopped_run(toy)
    chosen = toy.server
    toy.serve(["unused"])
    monkeypatch.setenv("OPENAI_BASE_URL", toy.server.url)
    ended = toy.resume()
    assert (ended.status, chosen.keys, toy.server.keys) == (0, [KEY], [])
    assert chosen.url in ended.stderr
    assert "OPENAI_BASE_URL" in ended.stderr


@pytest.mark.parametrize("role", ["--model", "--evaluator"])
def test_an_unused_url_needs_no_flag_and_is_not_confirmed_by_that(toy, theirs, role):
    theirs()
    assert toy.resume("--model", "manual").status == toy.resume().status == 3
    assert_stops(toy, lambda: toy.resume(role, "scripted"), toy.server.url)


def test_a_stopped_command_keeps_its_reply(toy, tmp_path):
    with as_another_user(tmp_path):
        toy.start("--model", "manual")
    (reply := tmp_path / "reply.md").write_text(rewrite(2))
    assert_stops(toy, lambda: toy.resume("--reply", reply), "--sandbox process")


def test_translate_asks_too(toy, theirs):
    theirs()
    store(toy.out / "run.json", optimize=False)
    translate = ["translate", "--resume", toy.out, "--json"]
    assert_stops(toy, lambda: toy.flopsmith(*translate), toy.server.url)


def test_a_value_is_shown_as_plain_text(toy, theirs):
    theirs()
    store(toy.out / "run.json", python="a\x1b[2J\n\u202e$(b) 'c", base_url="x" * 10**6)
    error = assert_stops(toy, toy.resume, "1,000,000 characters")
    assert shlex.split(error.rpartition("adding: ")[2])[3] == r"a\x1b[2J\n\u202e$(b) 'c"
    assert len(error) < 3000


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
@pytest.mark.slow
def test_my_own_run_resumes_elsewhere_with_no_flag(toy, tmp_path, carry):
    stopped_run(toy, "--python", marking_python(tmp_path)[0])
    first = toy.out
    toy.out = tmp_path / "elsewhere"
    carry(first, toy.out)
    assert toy.resume().result["best"]["attempt"] == 2
    if first.exists():
        toy.out = first
        assert toy.resume().result["best"]["attempt"] == 2


def test_a_run_from_python_resumes_with_no_flag(toy):
    toy.serve([rewrite(2)])
    settings = {"base_url": toy.server.url, "evaluator": "builtin", "sandbox": "process"}
    toy_optimize(toy.task, "scripted", ToyJudges(), out=toy.out, rounds=1, tune=False, **settings)
    assert len(toy.resume("--rounds", 2).column("id")) == 2


def test_a_receipt_does_not_cover_an_edited_value(toy, tmp_path):
    stopped_run(toy)
    python, mark = marking_python(tmp_path)
    toy.serve(["unused"])
    store(toy.out / "run.json", python=str(python), base_url=toy.server.url)
    error = assert_stops(toy, toy.resume, python, toy.server.url)
    assert ("--sandbox" in error, mark.exists(), toy.server.keys) == (False, False, [])


def test_a_receipt_does_not_cover_another_run(toy, tmp_path):
    stopped_run(toy)
    mine, toy.out = json.loads(toy.read("run.json")), tmp_path / "theirs"
    with as_another_user(tmp_path):
        stopped_run(toy)
    store(toy.out / "run.json", **mine["settings"])
    assert_stops(toy, toy.resume, "--sandbox process", "--base-url")


def _change_task(run):
    with editing(run / "run.json") as manifest:
        manifest["task"]["files"]["task.py"] += "# Theirs.\n"


def _change_reply(run):
    with editing(run / "replies/001-author.json") as recording:
        recording["replies"][0]["message"]["content"] = rewrite(9)


def _change_search(run):
    with editing(next(run.glob("journal/tune-*"))) as search:
        search["source"] = kernel(9)


def _change_kernel(run):
    (run / "attempts/001.py").write_text(kernel(9))


@pytest.mark.parametrize("change", [_change_task, _change_reply, _change_search, _change_kernel])
@pytest.mark.slow
def test_my_own_folder_with_other_code_does_not_run_unisolated(toy, change):
    assert toy.run([rewrite(2)], "--tune").status == 0
    change(toy.out)
    assert_stops(toy, toy.resume, "--sandbox process")
    flags = ["--sandbox", "process", "--base-url", toy.server.url]
    assert toy.resume(*flags).status == toy.resume().status == 0


def test_running_their_code_in_isolation_does_not_make_it_mine(toy):
    stopped_run(toy)
    _change_kernel(toy.out)
    assert toy.resume("--sandbox", "auto").status == 0
    store(toy.out / "run.json", sandbox="process")
    assert_stops(toy, toy.resume, "--sandbox process")


@pytest.mark.slow
def test_a_replay_takes_no_sensitive_setting(toy, theirs, tmp_path):
    python, mark = marking_python(tmp_path)
    theirs("--sandbox", "process", "--python", python, "--evaluator", "builtin")
    store(toy.out / "run.json", evaluator="critic")
    mark.unlink()
    earlier, toy.out = toy.out, tmp_path / "again"
    assert toy.flopsmith("run", "--model", f"replay:{earlier}", "--out", toy.out).status == 0
    assert (toy.server.keys, mark.exists()) == ([], False)
    assert toy.events("started")[0]["sandbox"].startswith("local")


def test_a_stored_replay_copies_from_no_folder_that_i_did_not_name(toy, tmp_path):
    toy.run([rewrite(2)])
    mine, toy.out = toy.out, tmp_path / "theirs"
    with as_another_user(tmp_path):
        toy.start("--model", "builtin", "--sandbox", "auto")
    store(toy.out / "run.json", model=f"replay:{mine}", rounds=None)
    assert toy.resume().result["attempts"] == []
    (toy.out / "result.json").unlink()
    assert_stops(toy, toy.resume, f"--model replay:{mine}")
    assert toy.resume("--model", f"replay:{mine}").result["best"]["attempt"] == 1


@pytest.mark.parametrize("home", ["a file", "relative"])
def test_with_no_home_a_run_works_and_says_what_a_resume_needs(toy, tmp_path, monkeypatch, home):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", "state")
    monkeypatch.setenv("HOME", home if home == "relative" else str(tmp_path / home))
    ended = toy.run([rewrite(2)])
    assert (ended.status, "XDG_STATE_HOME" in ended.stderr) == (0, True)
    assert_stops(toy, toy.resume, toy.server.url)
    assert toy.resume("--base-url", toy.server.url, "--sandbox", "process").status == 0
    assert {path.name for path in tmp_path.iterdir()} == {"a file", "out", "toy"}


def test_receipts_from_runs_side_by_side_are_all_kept(tmp_path):
    facts = [("attempt", str(number)) for number in range(200)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda fact: Receipts(str(tmp_path)).add([fact]), facts))
    receipts = Receipts(str(tmp_path))
    assert [fact for fact in facts if fact not in receipts] == []
    assert ("attempt", "200") not in receipts
