"""Runs that end abruptly: by `kill -9`, and on a full disk."""

import json
import random
import re
import signal
import time
from collections import Counter

import pytest

from tests.support import toy_process
from tests.support.model_server import Reply, calls, prompt_of
from tests.support.toy_judge import rewrite
from tests.support.toy_runs import is_for_evaluator

pytestmark = pytest.mark.slow

_KILLS = 20
_FLAGS = ("--sandbox", "process", "--width", 2, "--rounds", 4, "--evaluator", "critic")
_PHASES = {
    "start": "starting kernel|^started",
    "optimizer": "asking",
    "tuner": "tuner:",
    "judge": "judging",
    "evaluator": "feedback",
    "settle": "^attempt$|^promoted",
    "confirm": "fresh process",
}


def answer(request):
    """The same for the same request, whenever it comes."""
    if is_for_evaluator(request):
        return Reply("no headings", delay=0.03)
    prompt = prompt_of(request)
    if request["messages"][-1]["role"] == "tool":
        return Reply("Done with it", delay=0.03)
    done = len(re.findall(r"^#\d+ ", prompt, re.MULTILINE))
    is_first = "use this one: cure for strided" in prompt or "Repair it" in prompt
    speed = "wrong" if (done, is_first) == (2, True) else 0.5 if done == 2 else 2 + done + is_first
    edit = rewrite(speed, "likes BLOCK 256")
    return calls(("apply_diff", {"diff": edit}), ("check", {}), delay=0.03)


def steps(folder):
    """One text for each event in the log so far."""
    log = folder / "log.jsonl"
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [event.get("text", event["event"]) for event in map(json.loads, lines)]


def stored_requests(folder):
    """Their numbers at the server."""
    texts = " ".join(path.read_text() for path in folder.glob("replies/*.json"))
    return {int(number) for number in re.findall(r"chatcmpl-(\d+)", texts)}


def stamps(folder):
    """An answer that is worked out again is written again."""
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("journal/*.json")}


def kill_in(process, folder, seen, phase, luck):
    """A few random milliseconds after the log shows a step of the phase, or the end."""
    pattern = re.compile(f"({_PHASES[phase]})|^finished")
    while not (found := next(filter(None, map(pattern.search, steps(folder)[seen:])), None)):
        assert process.is_alive()
        time.sleep(0.002)
    time.sleep(luck.uniform(0, 0.025))
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    return phase if found[1] else None


def test_twenty_kills_lose_nothing(toy, tmp_path):
    undisturbed = toy.run(answer, *_FLAGS, "--tune").result
    best, calls_needed = toy.read("best.py"), len(toy.server.requests)
    kernels = {path.read_text() for path in toy.out.rglob("*.py")}
    assert {attempt["route"] for attempt in undisturbed["attempts"]} == {"failed", "slow", "good"}

    luck, out = random.Random(5), tmp_path / "elsewhere" / "out"
    a_round = ["optimizer", "tuner", "judge", "evaluator", "settle"]
    phases = ["start", "start", "optimizer", *a_round * 3, "optimizer", "confirm"]
    assert len(phases) == _KILLS
    command = ["run", "--task", toy.task, "--out", out, *toy.serve(answer), *_FLAGS]
    paid_for, verdicts, hit = [], {}, set()
    for phase in phases:
        seen = len(steps(out))
        hit.add(kill_in(toy_process.start(tmp_path, *command), out, seen, phase, luck))
        command = ["run", "--resume", out]
        if (out / "result.json").exists():
            json.loads((out / "result.json").read_text())
            assert (out / "best.py").read_text() in kernels
        assert stamps(out).items() >= verdicts.items()
        verdicts = stamps(out)
        paid_for.append((stored_requests(out), len(toy.server.requests)))

    assert hit >= _PHASES.keys()
    toy.out = out
    assert (toy.resume().result, toy.read("best.py")) == (undisturbed, best)
    assert stamps(out).items() >= verdicts.items()
    prompts = toy.prompts
    for numbers, asked in paid_for:
        assert not {prompts[number] for number in numbers} & set(prompts[asked:])
    # Only what is under way at the kill is done again: at most one thing a branch.
    assert len(stored_requests(out)) == calls_needed <= len(prompts) <= calls_needed + 2 * _KILLS
    work = Counter((tmp_path / "work").read_text().splitlines())
    assert sum(n - 1 for line, n in work.items() if not line.startswith("screen")) <= 2 * _KILLS
    assert not list(out.rglob(".*"))


@pytest.mark.parametrize("limit", [600, 6_000, 200_000])
def test_a_full_disk_is_a_clear_fault_and_the_run_goes_on_after_it(toy, tmp_path, limit):
    command = ["run", "--task", toy.task, "--out", toy.out, *toy.serve(answer), *_FLAGS]
    process = toy_process.start(tmp_path, *command, "--no-tune", file_size_limit=limit)
    process.join()
    output = (tmp_path / "output").read_text()
    assert (process.exitcode, "Traceback" in output) == (4, False)
    assert "make room" in output.lower()
    assert toy.out.exists() == ("Go on with" in output) == (limit == 200_000)
    ended = toy.resume() if toy.out.exists() else toy.flopsmith(*command, "--no-tune", "--json")
    assert len(ended.result["attempts"]) == 8
