import asyncio
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.model_server import prompt_of
from tests.support.toy_judge import ToyJudge, kernel, rewrite, toy_graph


def technique_of(prompt):
    found = re.search("yours should use this one: (.*)", prompt)
    return found and found[1]


def by_technique(first, second, later):
    """The toy profile's two findings are the first round's techniques."""

    def answer(request):
        prompt = prompt_of(request)
        if "# Tried so far" in prompt:
            return later
        return first if "strided" in technique_of(prompt) else second

    return answer


@pytest.mark.parametrize("width", [4, 32])
@pytest.mark.slow
def test_all_calls_of_a_round_are_under_way_at_once_with_different_techniques(toy, width):
    together = threading.Barrier(width, timeout=60)
    ended = toy.run(lambda _: rewrite(2 + together.wait()), "--width", width, "--rounds", 1)
    assert not together.broken
    assert ended.column("id") == list(range(1, width + 1))
    assert len(set(filter(None, map(technique_of, toy.prompts)))) == width
    assert ended.column("promoted").count(True) == 1
    assert toy.read("best.py") == kernel(width + 1)


@pytest.mark.slow
def test_asyncio_does_not_cap_the_width_either(toy):
    together = threading.Barrier(12, timeout=20)
    toy.serve(lambda _: rewrite(2 + together.wait()))
    flags = {"base_url": toy.server.url, "sandbox": "process", "evaluator": "builtin"}
    graph = toy_graph("scripted", width=12, rounds=1, tune=False, **flags)

    async def on_a_small_machine():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
        return await graph.ainvoke({"task": str(toy.task)})

    assert len(asyncio.run(on_a_small_machine())["result"]["attempts"]) == 12


def test_a_kernel_is_judged_while_its_sibling_still_waits_for_the_model(toy, monkeypatch):
    judged = threading.Event()
    monkeypatch.setattr(ToyJudge, "note", lambda _, __, code: code == kernel(2) and judged.set())

    def answer(request):
        if "strided" in technique_of(prompt_of(request)):
            return rewrite(2)
        return rewrite(3 if judged.wait(60) else "wrong")

    assert toy.run(answer, "--width", 2, "--rounds", 1).column("route") == ["good", "good"]


def test_the_next_round_builds_on_the_winner_and_hears_its_feedback(toy):
    script = by_technique(rewrite(2), rewrite("wrong"), rewrite(3))
    ended = toy.run(script, "--width", 2, "--rounds", 2)
    assert (ended.column("parent"), ended.column("round")) == ([0, 0, 1, 1], [1, 1, 2, 2])
    assert all(ended.column("feedback")[0] in prompt for prompt in toy.prompts[2:])
    assert toy.work.count(("check", kernel(3))) == 1


def test_without_a_gain_a_failure_is_repaired_beside_a_new_idea(toy):
    script = by_technique(rewrite(0.5), rewrite("wrong"), rewrite(3))
    ended = toy.run(script, "--width", 2, "--rounds", 2)
    assert (ended.column("parent")[2:], ended.column("repairs")[2:]) == ([2, 0], [1, 0])
