import re
from pathlib import Path

import pytest

from flopsmith.agents.attempt import AttemptOutcome
from flopsmith.agents.evaluator import MAX_TOOL_CALLS, review
from flopsmith.protocol.errors import EnvironmentFault
from tests.support.model_server import calls, cut_off, http_error, prompt_of
from tests.support.scripted_judge import (
    KERNEL,
    ScriptedJudge,
    failed,
    make_attempt,
    make_finding,
    make_profile,
    passed,
)

SOFTMAX = Path(__file__).parents[1] / "cases" / "softmax"
TWEAKED = KERNEL.replace("x * 2.0", "x + x")
TWICE = KERNEL.replace("    return y", "    double[(1,)](y, y, 1, BLOCK=1)\n    return y")
STRIDED = make_profile(make_finding("strided", 3.0), make_finding("spills", 1.5))
ANSWER = "WHAT WORKED: the add.\nCURRENT BOTTLENECK: the load.\nNEXT OPPORTUNITY: widen it."


def reviewed(model=None, judge=None, **fields):
    defaults = {"source": TWEAKED, "parent_source": KERNEL, "verdict": passed(1.15)}
    return review(model, judge or ScriptedJudge(), AttemptOutcome(**defaults | fields))


def headings(result):
    return re.findall(r"^([A-Z ]{3,}):", result.feedback, re.MULTILINE)


def test_the_speedup_picks_the_headings():
    slow, good = (headings(reviewed(verdict=passed(speedup))) for speedup in (1.3, 1.31))
    assert slow == ["WHAT WORKED", "CURRENT BOTTLENECK", "NEXT OPPORTUNITY"]
    assert good == ["WHAT WORKED", "TECHNIQUE USED", "CAN WE PUSH FURTHER"]


@pytest.mark.parametrize("basis", ["estimated", "measured"])
def test_the_first_line_names_the_basis(basis):
    first = reviewed(verdict=passed(2, basis)).feedback.splitlines()[0]
    assert first.startswith(f"Correct: 2.00x over the starting kernel ({basis}")


@pytest.mark.parametrize(
    ("fields", "rating"),
    [
        ({"source": KERNEL.replace("128", "1024")}, "Poor"),
        ({"source": KERNEL.replace("=128", "=128, num_warps=8") + "# fused!\n"}, "Poor"),
        ({"source": "SIZE = 512\n" + KERNEL.replace("128", "SIZE")}, "Poor"),
        (
            {
                "source": KERNEL.replace("128", "8"),
                "parent_profile": STRIDED,
                "profile": make_profile(),
            },
            "Poor",
        ),
        ({}, "Fair"),
        ({"parent_profile": STRIDED, "profile": make_profile(time_us=0)}, "Fair"),
        ({"parent_profile": STRIDED, "profile": make_profile()}, "Good"),
        ({"source": KERNEL.replace("x * 2.0", "tl.dot(x, x)")}, "Good"),
        ({"parent_profile": make_profile(launches=3), "profile": make_profile()}, "Excellent"),
        ({"parent_source": TWICE, "source": KERNEL}, "Excellent"),
    ],
)
def test_the_rating_comes_from_code_and_profile(fields, rating):
    result = reviewed(**fields)
    assert result.rating == rating
    assert f"Rating: {rating}." in result.feedback
    assert ("Parameters only" in result.feedback) is (rating == "Poor")


def test_fewer_passes_are_excellent_and_more_are_advised_against():
    three, two = ((SOFTMAX / name).read_text() for name in ("kernel.py", "accept/online_sum.py"))
    assert reviewed(parent_source=three, source=two).rating == "Excellent"
    assert "3 passes" in reviewed(source=three).feedback


def test_passes_moved_to_another_launch_are_not_saved():
    one, two = ((SOFTMAX / name).read_text() for name in ("kernel.py", "accept/two_kernels.py"))
    profiles = {"parent_profile": make_profile(), "profile": make_profile(launches=2)}
    assert reviewed(parent_source=one, source=two).rating == "Fair"
    assert reviewed(parent_source=one, source=two, **profiles).rating == "Fair"


def test_several_launches_get_advice_to_fuse_with_no_profile():
    result = reviewed(source=TWICE)
    assert result.advised == "unfused"
    assert "fusion, at line 16" in result.feedback


@pytest.mark.parametrize("speedup", [1.1, 2])
def test_advice_is_the_largest_finding_with_its_line_and_gain(speedup):
    result = reviewed(verdict=passed(speedup), profile=STRIDED)
    assert result.advised == "strided"
    for part in (
        "Evidence of strided",
        "Advice on strided",
        "line 9 (`x = tl.load(",
        "3.00x (an estimate)",
    ):
        assert part in result.feedback


def test_advice_is_about_the_best_kernel_when_this_one_lost():
    best = make_profile(make_finding("spills", line=10))
    result = reviewed(verdict=passed(0.5), profile=STRIDED, parent_profile=best, best_profile=best)
    assert "line 10 of the best kernel (`tl.store(y_ptr + offs, x * 2.0" in result.feedback


@pytest.mark.parametrize(
    ("failures", "speedup", "advised"),
    [
        (0, 1.0, "spills"),
        (1, 1.0, "spills"),
        (0, 1.2, "strided"),
        (1, 1.2, "strided"),
        (3, 1.2, "spills"),
    ],
)
def test_advice_that_did_not_pay_is_not_repeated(failures, speedup, advised):
    attempts = [make_attempt(1, passed(), advised="strided")]
    attempts += [make_attempt(2 + n, failed("mismatch", "off")) for n in range(failures)]
    assert reviewed(verdict=passed(speedup), profile=STRIDED, attempts=attempts).advised == advised


@pytest.mark.parametrize("winner", [2, 3])
def test_a_losing_sibling_does_not_retire_advice(winner):
    attempts = [make_attempt(1, passed(), advised="strided")]
    attempts += [
        make_attempt(n, passed(), round=2, promoted=n == winner, advised="strided") for n in (2, 3)
    ]
    assert reviewed(verdict=passed(1.2), profile=STRIDED, attempts=attempts).advised == "strided"


def test_with_no_findings_the_floor_bounds_the_gain_and_the_ideas_vary():
    first = reviewed(profile=make_profile()).feedback
    second = reviewed(profile=make_profile(), attempts=[make_attempt(1, passed())]).feedback
    assert "at most 4.00x (an estimate" in first
    assert len({re.search("Next technique: [^.]+", text)[0] for text in (first, second)}) == 2


@pytest.mark.parametrize(
    ("step", "different", "following"),
    [(1.09, True, False), (1.1, False, False), (1.2, False, True)],
)
def test_the_step_rules(step, different, following):
    text = reviewed(step=step).feedback
    assert ("different approach" in text, "worth following" in text) == (different, following)


def test_a_kernel_at_the_floor_gets_no_advice_and_no_model_call(serve):
    server, model = serve(ANSWER)
    profile = make_profile(make_finding("spills"), at_floor=True, basis="measured")
    result = reviewed(model, step=1.0, profile=profile)
    assert "is at the floor" in result.feedback
    assert not re.search("Next technique|different approach|spills", result.feedback)
    assert (result.advised, server.requests) == (None, [])


@pytest.mark.parametrize(
    "answer",
    [
        ANSWER,
        re.sub(r"(?m)^([A-Z ]+): ", r"## **\1**\n", ANSWER),
        f"<think>WHY: hm</think>{ANSWER}",
    ],
)
def test_a_model_explains_on_top_of_the_facts(serve, answer):
    server, model = serve(answer)
    result, by_rule = reviewed(model, profile=STRIDED), reviewed(profile=STRIDED)
    assert by_rule.feedback in prompt_of(server.requests[0])
    assert result.feedback.splitlines()[0] == by_rule.feedback.splitlines()[0]
    assert result.feedback.endswith("3.00x (an estimate).\nwiden it.")
    assert (headings(result), result.rating, result.advised) == (
        headings(by_rule),
        "Fair",
        "strided",
    )


@pytest.mark.parametrize(
    "claim",
    [
        "a 9.9x win",
        "9.9 times faster",
        "a speedup of 9.9",
        "only 9.9 us",
        "2-9.9x",
        "Rating: Excellent",
    ],
)
def test_a_models_own_figures_do_not_stand(serve, claim):
    _, model = serve(f"{ANSWER} It reached 1.15x in 64x64 tiles: {claim}.")
    text = reviewed(model).feedback
    assert "It reached 1.15x in 64x64 tiles" in text
    assert "[unverified]" in text
    assert not re.search(r"9\.9|Excellent", text)


@pytest.mark.parametrize(
    ("reply", "requests"),
    [
        ("Looks great!", 1),
        ("\n".join(reversed(ANSWER.splitlines())), 1),
        (ANSWER.removesuffix("widen it."), 1),
        (f"{ANSWER}\nCAN WE PUSH FURTHER: yes", 1),
        pytest.param(ANSWER + "x" * 10_000, 1, id="oversized"),
        (cut_off(ANSWER), 1),
        (calls(("profile", {})), MAX_TOOL_CALLS + 1),
        (http_error(503), 6),
    ],
)
def test_the_rules_stand_when_the_answer_is_unusable(serve, reply, requests):
    server, model = serve(reply)
    result = reviewed(model)
    assert result.feedback == reviewed().feedback
    assert result.fallback
    assert len(server.requests) == requests


def test_the_rules_stand_when_the_endpoint_fails_after_a_tool_call(serve):
    judge = ScriptedJudge()
    result = reviewed(serve(calls(("profile", {})), http_error(503))[1], judge)
    assert (judge.profiled, result.feedback) == ([TWEAKED], reviewed().feedback)


def test_a_rejected_key_is_not_hidden(serve):
    with pytest.raises(EnvironmentFault):
        reviewed(serve(http_error(401))[1])


def test_a_models_diagnosis_keeps_the_line(serve):
    _, model = serve("ROOT CAUSE: a typo.\nSPECIFIC FIX: retype it.\nWHY: haste.")
    text = reviewed(model, verdict=failed("compile", "boom", 10)).feedback
    assert "line 10: `tl.store(y_ptr + offs, x + x, mask=offs < n)`\na typo." in text
