"""`--model command:CMD`: a program reads the prompt, and prints the reply."""

import os
import select
import shlex
import subprocess
import sys

import pytest
from langchain_core.messages import HumanMessage

from flopsmith.agents.models import open_model
from flopsmith.protocol.errors import EnvironmentFault
from tests.graph.foreign import as_another_user, assert_stops, store
from tests.support.machine import ROOT
from tests.support.provider_servers import KEYS
from tests.support.toy_judge import kernel, rewrite

HELLO = [HumanMessage("hello")]
ONE_ROUND = ("--rounds", 1, "--evaluator", "builtin")


@pytest.fixture
def program(tmp_path):
    """Makes a shell script in a folder with a space in its name, and gives its model's name."""

    def make(script):
        path = tmp_path / "my tools" / "agent"
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return f"command:{shlex.quote(str(path))}"

    return make


@pytest.fixture
def agent(program, tmp_path):
    """Notes its prompt, arguments and environment in `seen`, and doubles the speed."""
    (tmp_path / "answer").write_text(rewrite(2))
    seen, answer = (shlex.quote(str(tmp_path / name)) for name in ("seen", "answer"))
    return program(f'{{ cat; printf "[%s]" "$@"; env; }} > {seen}; echo thinking >&2; cat {answer}')


@pytest.fixture
def lifeline(tmp_path):
    """A pipe's path, and a function that reads it. It ends when all who write to it have died."""
    os.mkfifo(path := tmp_path / "lifeline")
    pipe = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def read():
        assert select.select([pipe], [], [], 60)[0]
        return os.read(pipe, 100)

    yield shlex.quote(str(path)), read
    os.close(pipe)


def test_a_run_is_completed_and_the_program_gets_no_key(toy, agent, tmp_path, monkeypatch):
    for name, key in (KEYS | {"LANGSMITH_API_KEY": "made-up-too", "AGENT_LOGIN": "mine"}).items():
        monkeypatch.setenv(name, key)
    ended = toy.start("--model", f"{agent} -p 'two words' '$(id)'", *ONE_ROUND)
    assert (ended.result["usage"]["dollars"], toy.read("best.py")) == (None, kernel(2))
    seen = (tmp_path / "seen").read_text()
    assert toy.read("start.py").strip() in seen
    assert "<<<<<<< SEARCH" in seen
    assert "apply_diff" not in seen
    assert "[-p][two words][$(id)]" in seen
    assert ("AGENT_LOGIN=mine" in seen, "made-up" in seen) == (True, False)
    assert len(toy.resume("--rounds", 2).column("id")) == 2


def test_colours_line_ends_and_a_byte_order_mark_are_removed(program):
    name = program(r"printf '\357\273\277\033[32mcaf\303\251\033[0m\r\nb\n'")
    assert open_model(name).ask([HumanMessage("never read " * 10**5)]).text == "café\nb\n"


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("echo half; echo 'Please log in' >&2; exit 3", r"exited with 3 \(Please log in\)"),
        ("echo 'Usage limit reached'; exit 1", r"exited with 1 \(Usage limit reached\)"),
        (f"echo {KEYS['GEMINI_API_KEY']} >&2; exit 1", r"\(\[key\]\)"),
        ("kill -9 $$", "died of signal 9"),
        ("echo", "printed no reply"),
        ("head -c 5000000 /dev/zero; sleep 600", "printed over 4,000,000 bytes"),
    ],
)
def test_a_failure_names_its_cause(program, monkeypatch, script, words):
    monkeypatch.setenv("GEMINI_API_KEY", KEYS["GEMINI_API_KEY"])
    with pytest.raises(EnvironmentFault, match=words):
        open_model(program(script)).ask(HELLO)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("", "names no program"),
        ("no-such-agent -p", "no-such-agent is not an executable"),
        ("cat 'open", "No closing quotation"),
        ("cat | cat", "sh -c"),
        (f"cat --key {KEYS['OPENAI_API_KEY']}", "holds a key"),
    ],
)
def test_a_bad_command_is_refused_before_a_run_begins(toy, monkeypatch, command, words):
    monkeypatch.setenv("OPENAI_API_KEY", KEYS["OPENAI_API_KEY"])
    ended = toy.start("--model", f"command:{command}")
    assert (ended.status, words in ended.json["error"], toy.out.exists()) == (2, True, False)
    assert KEYS["OPENAI_API_KEY"] not in ended.stderr


def test_a_timeout_ends_the_program_and_its_children(program, lifeline, monkeypatch):
    pipe, read = lifeline
    monkeypatch.setenv("FLOPSMITH_MODEL_TIMEOUT", "0.5")
    name = program(f"exec 3> {pipe}; sleep 600 & while :; do echo .; sleep 0.05; done")
    with pytest.raises(EnvironmentFault, match=r"timed out after 0\.5 s"):
        open_model(name).ask(HELLO)
    assert read() == b""


def test_a_child_that_stays_behind_neither_delays_the_reply_nor_survives(program, lifeline):
    pipe, read = lifeline
    assert open_model(program(f"exec 3> {pipe}; sleep 600 & echo hi")).ask(HELLO).text == "hi\n"
    assert read() == b""


@pytest.mark.slow
def test_the_program_dies_with_flopsmith(program, lifeline):
    pipe, read = lifeline
    name = program(f"exec 3> {pipe}; echo up >&3; sleep 600 & wait")
    code = f"from flopsmith.agents.models import open_model; open_model({name!r}).ask([])"
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as host:
        try:
            assert read() == b"up\n"
        finally:
            host.kill()
    assert read() == b""


def test_the_time_budget_ends_a_call(toy, program):
    result = toy.start("--model", program("sleep 600"), "--max-minutes", 0.01).result
    assert (result["attempts"], result["stopped"]) == ([], "the budget of 0.01 minutes is spent")


@pytest.mark.parametrize("role", ["model", "evaluator"])
@pytest.mark.parametrize("is_own_run", [False, True])
def test_a_stored_command_runs_only_if_this_user_chose_it(toy, agent, tmp_path, role, is_own_run):
    toy.serve([rewrite(1.5), rewrite(3)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_BASE_URL", toy.server.url)
        with pytest.MonkeyPatch.context() if is_own_run else as_another_user(tmp_path):
            assert toy.start("--model", "m", "--sandbox", "auto", *ONE_ROUND).status == 0
        store(toy.out / "run.json", rounds=2, **{role: agent})
        error = assert_stops(toy, toy.resume, f"--{role} {shlex.quote(agent)}", "all your rights")
        assert not (tmp_path / "seen").exists()
        assert toy.resume(*shlex.split(error.rpartition("adding: ")[2])).status == 0
        assert ((tmp_path / "seen").exists(), toy.resume().status) == (True, 0)


def test_a_benchmarks_stored_command_is_asked_about(toy, agent, tmp_path):
    with as_another_user(tmp_path):
        flags = ("--task", toy.task, "--out", toy.out, "--no-tune", *ONE_ROUND)
        assert toy.flopsmith("bench", "--model", agent, *flags).status == 0
    (tmp_path / "seen").unlink()
    more = ("bench", "--resume", toy.out, "--rounds", 2, "--json")
    assert_stops(toy, lambda: toy.flopsmith(*more), shlex.quote(agent))
    assert not (tmp_path / "seen").exists()
    assert toy.flopsmith(*more, "--model", agent).status == 0
    assert (tmp_path / "seen").exists()


def test_a_relative_path_is_confirmed_for_one_directory(toy, tmp_path, monkeypatch):
    (tmp_path / "agent.sh").write_text(f"cat <<'END'\n{rewrite(2)}\nEND\n")
    assert toy.start("--model", "command:sh agent.sh", *ONE_ROUND).status == 0
    assert toy.resume().status == 0
    (toy.out / "agent.sh").write_text("touch it-ran")
    monkeypatch.chdir(toy.out)
    assert_stops(toy, lambda: toy.resume("--rounds", 2), "command:sh agent.sh")


def test_a_replay_runs_no_command(toy, agent, tmp_path):
    assert toy.start("--model", agent, "--rounds", 1).status == 0
    (tmp_path / "seen").unlink()
    replay = ("--model", f"replay:{toy.out}", "--out", tmp_path / "again", "--json")
    assert toy.flopsmith("run", *replay).result["best"]["attempt"] == 1
    assert not (tmp_path / "seen").exists()
