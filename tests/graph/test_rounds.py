"""What follows what: parents, repairs, the best kernel, the end, and the confirmation."""

import subprocess

import pytest

from tests.support.model_server import block, calls, cut_off
from tests.support.toy_judge import START, ToyJudge, kernel, rewrite, write_task
from tests.support.toy_runs import is_for_evaluator


def test_the_line_between_slow_and_good_is_at_1_3(toy):
    ended = toy.run([rewrite("wrong"), rewrite(1.3), rewrite(1.31)])
    assert ended.column("route") == ["failed", "slow", "good"]


def test_the_best_is_kept_and_built_on(toy):
    ended = toy.run([rewrite(1.1), rewrite(2), rewrite(1.5), rewrite(2.01), rewrite("wrong")])
    assert ended.column("parent") == [0, 1, 2, 2, 2]
    assert ended.column("promoted") == [True, True, False, False, False]
    assert (ended.result["best"]["attempt"], toy.read("best.py")) == (2, kernel(2))
    assert kernel(2) in toy.prompts[3]
    for feedback, next_prompt in zip(ended.column("feedback"), toy.prompts[1:], strict=False):
        assert feedback in next_prompt


def test_repairs_start_from_the_failure_and_are_bounded(toy):
    ended = toy.run([rewrite(2), *(rewrite("wrong", f"try {n}") for n in range(5))])
    assert ended.column("parent") == [0, 1, 2, 3, 1, 5]
    assert ended.column("repairs") == [0, 0, 1, 2, 0, 1]
    assert "# try 1" in toy.prompts[3]
    assert "# try" not in toy.prompts[4]


@pytest.mark.parametrize(("speed", "parents"), [(1.5, [0, 1, 2, 1]), (0.9, [0, 1, 1, 1])])
def test_another_design_that_is_within_reach_gets_one_more_round(toy, speed, parents):
    design = [f"another design, line {line}" for line in range(20)]
    ended = toy.run([rewrite(2), rewrite(speed, *design), rewrite(0.8, *design), rewrite(1.1)])
    assert ended.column("parent") == parents
    assert ("has not beaten the best kernel" in toy.prompts[2]) == (speed > 1)
    assert ("next attempt starts from that one" in toy.prompts[2]) == (speed < 1)
    assert ended.result["best"]["attempt"] == 1


def test_a_refused_edit_has_no_file_and_is_tried_again_on_its_parent(toy):
    ended = toy.run([rewrite(2), block("nowhere", "x"), cut_off(rewrite(9)), rewrite(3)])
    assert ended.column("file") == ["attempts/001.py", None, None, "attempts/004.py"]
    assert ended.column("parent") == [0, 1, 1, 1]
    assert [v["failure"]["kind"] for v in ended.column("verdict")[1:3]] == ["edit", "edit"]


def test_a_repair_that_only_restores_the_best_is_no_gain(toy):
    assert toy.run([rewrite(2), rewrite("wrong"), rewrite(2)]).column("promoted")[1:] == [False] * 2


@pytest.mark.parametrize(("speed", "rounds"), [(0.9, 2), ("wrong", 4)])
def test_it_stops_when_rounds_stop_paying(toy, speed, rounds):
    replies = [rewrite(2), *(rewrite(speed, f"try {n}") for n in range(9))]
    result = toy.run(replies, "--patience", 2).result
    assert len(result["attempts"]) == 1 + rounds
    assert result["stopped"] == f"{rounds} rounds in a row brought no gain"


def test_it_stops_at_a_measured_floor(toy, monkeypatch):
    monkeypatch.setattr(ToyJudge, "has_gpu", True)
    monkeypatch.setattr(ToyJudge, "at_floor", True)
    result = toy.run([rewrite(2), rewrite(3)]).result
    assert (len(result["attempts"]), "floor" in result["stopped"]) == (1, True)


def test_no_rounds_report_the_start(toy):
    result = toy.run([rewrite(2)], "--rounds", 0).result
    assert (result["attempts"], result["best"]["attempt"], toy.server.requests) == ([], 0, [])
    assert (toy.read("best.py"), toy.read("best.diff")) == (START, "")


def test_the_reported_speed_is_that_of_the_fresh_process(toy):
    result = toy.run([rewrite(2, "afresh: 1.7")]).result
    assert result["attempts"][0]["verdict"]["speed"]["speedup"] == 2
    assert result["best"]["verdict"]["speed"]["speedup"] == 1.7


@pytest.mark.parametrize(("afresh", "why"), [("wrong", "values are off"), (1.015, "the noise")])
@pytest.mark.parametrize(("runner_up", "best"), [(1.5, 2), (0.9, 0)])
def test_a_winner_that_does_not_hold_gives_way(toy, monkeypatch, afresh, why, runner_up, best):
    monkeypatch.setattr(ToyJudge, "has_gpu", True)
    result = toy.run([rewrite(3, f"afresh: {afresh}"), rewrite(runner_up)]).result
    assert result["best"]["attempt"] == best
    assert toy.read("best.py") == (kernel(runner_up) if best else START)
    (note,) = result["notes"]
    assert note.startswith("Attempt 1 was set aside")
    assert why in note


def test_tool_calls_make_one_attempt_and_one_verdict(toy):
    replies = [calls(("apply_diff", {"diff": rewrite(2)}), ("check", {})), calls(("profile", {}))]
    result = toy.run([*replies, "Made it twice as fast"], "--rounds", 1).result
    assert [(a["route"], a["summary"]) for a in result["attempts"]] == [
        ("good", "Made it twice as fast")
    ]
    assert "2.00x" in toy.prompts[1]
    assert [what for what, source in toy.work if source != START] == ["check", "profile", "confirm"]
    assert (result["usage"]["input_tokens"], result["usage"]["output_tokens"]) == (300, 30)


def test_the_evaluator_explains_but_does_not_decide(toy):
    answer = "WHAT WORKED: Luck.\nCURRENT BOTTLENECK: The gremlin.\nNEXT OPPORTUNITY: Evict it."
    flags = ["--evaluator", "critic", "--rounds", 1]
    result = toy.run(lambda ask: answer if is_for_evaluator(ask) else rewrite(1.1), *flags).result
    assert [request["model"] for request in toy.server.requests] == ["scripted", "critic"]
    assert "The gremlin." in result["attempts"][0]["feedback"]
    assert (result["attempts"][0]["route"], result["usage"]["input_tokens"]) == ("slow", 200)


def test_a_models_kernel_is_tuned_before_it_is_judged(toy):
    ended = toy.run([rewrite(1.2, "likes BLOCK 256"), rewrite("wrong")], "--tune")
    assert "BLOCK=256" in toy.read("attempts/001.py")
    assert "[tuned: BLOCK 128 -> 256]" in ended.column("summary")[0]
    assert ended.column("verdict")[0]["speed"]["speedup"] == pytest.approx(1.2)
    assert [event["search"] for event in toy.events("tuned")] == ["brief", "brief", "thorough"]


def test_the_closing_search_improves_the_winner_and_is_no_attempt(toy):
    toy.run([rewrite(2, "likes BLOCK 512")])
    assert not any(what == "screen" for what, _ in toy.work)
    result = toy.resume("--tune").result
    assert (len(result["attempts"]), result["best"]["tuning"]) == (1, "BLOCK 128 -> 512")
    assert toy.work[-1] == ("confirm", toy.read("best.py"))
    assert "BLOCK=512" in toy.read("best.py")


@pytest.mark.parametrize(("start", "attempts"), [(START, 0), (kernel(1, "likes BLOCK 512"), 1)])
def test_builtin_searches_once(toy, tmp_path, start, attempts):
    toy.task = write_task(tmp_path / "other", start)
    assert toy.start("--tune", "--rounds", 0).result["attempts"] == []
    result = toy.resume("--rounds", 5, "--width", 3).result
    assert (result["model"], len(result["attempts"])) == ("builtin", attempts)
    assert toy.resume().result == result
    assert len(toy.events("tuned")) == 1


@pytest.mark.parametrize("start", [START, START.rstrip(), START + "# \x0c page \u2028 line\n"])
@pytest.mark.slow
def test_the_diff_turns_the_start_into_the_best(toy, tmp_path, start):
    toy.task = write_task(tmp_path / "other", start)
    toy.run([rewrite(2).replace("BLOCK=128", "BLOCK=64")])
    subprocess.run(["git", "apply", toy.out / "best.diff"], cwd=toy.task, check=True)
    assert (toy.task / "kernel.py").read_text() == toy.read("best.py") != start
