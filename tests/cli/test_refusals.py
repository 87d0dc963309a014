"""Each mistake gets a short message, its exit code, and one document under --json."""

import errno
import os
import socket
from pathlib import Path

import pytest

from tests.support.model_server import http_error
from tests.support.toy_judge import ToyJudge, kernel, rewrite, write_task


def assert_refused(ended, status, *words):
    assert (ended.status, ended.json["exit_code"]) == (status, status)
    assert "Traceback" not in ended.stderr
    for word in words:
        assert word in ended.json["error"]
        assert word in ended.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--task", "gemm"], ["gemm_fp16", "softmax", "swiglu"]),
        (["--task", "."], ["has no task.py"]),
        (["--rounds", "-1"], ["--rounds"]),
        (["--rounds", "many"], ["--rounds", "--help"]),
        (["--round-trips", "2"], ["--round-trips"]),
        (["--width", "33"], ["--width", "32"]),
        (["--max-dollars", "nan"], ["--max-dollars"]),
        (["--timeout", "0"], ["--timeout"]),
        (["--sandbox", "chroot"], ["--sandbox", "docker"]),
        (["--target", "gfx1"], ["gfx942"]),
        (["--python", "absent"], ["absent"]),
        (["--evaluator", "manual"], ["--evaluator"]),
        (["--model", "m", "--base-url", "localhost:1"], ["http://"]),
        (["--reply", "reply.md"], ["--resume"]),
    ],
)
def test_bad_flags_leave_nothing_behind(toy, tmp_path, flags, words):
    ended = toy.flopsmith("run", "--task", toy.task, "--json", *flags)
    assert_refused(ended, 2, *words)
    assert list(tmp_path.iterdir()) == [toy.task]


def test_there_must_be_something_to_run(toy):
    assert_refused(toy.flopsmith("run", "--json"), 2, "--task", "gemm_fp16")
    assert_refused(toy.resume(), 2, "not a run folder")
    assert_refused(toy.flopsmith("check", "--json"), 2, "--task")


def test_a_tilde_before_no_users_name_is_a_plain_name(toy, tmp_path):
    assert_refused(toy.flopsmith("report", "~no-such", "--json"), 2, "~no-such does not exist")
    assert_refused(toy.flopsmith("check", "--task", "~no-such/x", "--json"), 2, "~no-such/x")
    assert toy.start("--out", "~no-such/x").status == 0
    assert (tmp_path / "~no-such/x/best.py").is_file()


def test_a_folder_that_may_not_be_entered_is_named(toy, monkeypatch):
    def exists(path):  # Root may enter any real one.
        if "locked" in path.parts:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return os.path.lexists(path)

    monkeypatch.setattr(Path, "exists", exists)
    ended = toy.flopsmith("bench", "--task", toy.task, "--out", "locked/x", "--json")
    assert_refused(ended, 4, "locked/x cannot be used: Permission denied")


def test_without_json_an_error_goes_to_stderr_alone(toy):
    ended = toy.flopsmith("run", "--task", "gemm")
    assert (ended.status, ended.stdout, ended.stderr.count("\n")) == (2, "", 1)


def test_after_a_wrong_start_the_same_out_serves_again(toy, tmp_path):
    toy.out.mkdir()
    (toy.out / "notes.txt").write_text("mine")
    wrong = write_task(tmp_path / "wrong", kernel("wrong"))
    assert_refused(toy.start("--task", wrong), 2, "starting kernel", "Mend it")
    assert [path.name for path in toy.out.iterdir()] == ["notes.txt"]
    assert toy.start().status == 0


def test_a_missing_key(toy):
    assert_refused(toy.start("--model", "gpt-4o"), 4, "OPENAI_API_KEY", "--model builtin")
    assert not toy.out.exists()


@pytest.mark.slow
def test_an_unreachable_endpoint(toy):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        ended = toy.start("--model", "scripted", "--base-url", url)
    assert_refused(ended, 4, url, "unreachable", "--resume")
    assert toy.resume(*toy.serve([rewrite(2)]), "--rounds", 1).column("route") == ["good"]


@pytest.mark.parametrize(("status", "words"), [(401, "OPENAI_API_KEY"), (404, "was not found")])
def test_a_rejected_key_or_unknown_model_stops_at_once(toy, status, words):
    assert_refused(toy.run([http_error(status)]), 4, words)
    assert (len(toy.server.requests), toy.events("attempt")) == (1, [])
    assert words in toy.events("error")[0]["message"]


def test_a_passing_fault_costs_no_round(toy):
    busy = http_error(429, headers={"Retry-After": "0"})
    assert toy.run([busy, rewrite(2)], "--rounds", 1).column("route") == ["good"]


def test_a_bug_of_ours_is_not_blamed_on_a_candidate(toy, monkeypatch):
    monkeypatch.setattr(ToyJudge, "check", lambda *_: 1 / 0)
    ended = toy.start()
    assert (ended.status, "ZeroDivisionError" in ended.json["error"]) == (4, True)


def test_text_from_a_model_cannot_steer_the_terminal(toy):
    ended = toy.run([f"[/bold] all \x1b[2Jgone :smile:\n{rewrite(2)}"])
    assert "[/bold] all" in ended.stderr
    assert ":smile:" in ended.stderr
    assert "\x1b" not in ended.stderr
