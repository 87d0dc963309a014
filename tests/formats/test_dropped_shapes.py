"""Stored tasks whose original cannot take some shapes or inputs here, with the real judge."""

import pytest

from flopsmith.judge.client import WrongStart
from flopsmith.protocol.errors import UsageError
from tests.formats.judges import judge_of, own_verdict
from tests.formats.samples import DOUBLE, described_folder, edited

pytestmark = pytest.mark.slow

WRONG = edited(DOUBLE, "2 * tl.load", "3 * tl.load")
RIGHT = edited(DOUBLE, "2 * tl.load", "4 * 0.5 * tl.load")
FAULTS = {
    "raises": "raise ValueError('not here')",
    "writes out of bounds": "_double[(1,)](x, y, n + 3)",
    "crashes": "x.is_meta or __import__('os').abort()",
    "is not finite": "return torch.empty_like(x)",
    "is empty": "return y[:0]",
    "disagrees with itself": "return y.fill_(__import__('secrets').randbits(20))",
}


def failing(source, when, how=FAULTS["raises"]):
    return edited(source, "    return y", f"    if {when}:\n        {how}\n    return y")


def dropped(verdict):
    assert verdict.correct, verdict.failure
    assert "dropped_shape" in verdict.codes
    return " ".join(verdict.unchecked)


@pytest.mark.parametrize("how", FAULTS.values(), ids=FAULTS)
def test_a_check_shape_that_fails_is_dropped_and_the_others_still_count(tmp_path, how):
    with judge_of(described_folder(tmp_path, failing(DOUBLE, "n == 77", how))) as judge:
        assert "Calls at n=77:" in dropped(own_verdict(judge))
        assert "Calls at n=77:" in dropped(judge.check(RIGHT))
        assert judge.check(WRONG).failure.kind == "mismatch"


def test_the_last_check_shape_is_never_dropped(tmp_path):
    judge = judge_of(described_folder(tmp_path, failing(DOUBLE, "n != 400")))
    with judge, pytest.raises(UsageError, match="original fails at n=300: ValueError"):
        own_verdict(judge)


def test_a_start_that_is_not_the_original_must_take_every_check_shape(tmp_path):
    judge = judge_of(described_folder(tmp_path, DOUBLE, start=failing(DOUBLE, "n == 77")))
    with judge, pytest.raises(WrongStart, match="n=77"):
        own_verdict(judge)


def test_the_timed_shape_stands_in_if_a_pytorch_original_takes_no_other(tmp_path):
    eager = "def double(x):\n    assert len(x) == 400\n    return 2 * x\n"
    with judge_of(described_folder(tmp_path, eager, "LIBRARY_CALLS = True")) as judge:
        any_strides = edited(DOUBLE, "](x, y, n)", "](x.contiguous(), y, n)")
        assert "Calls at n=300:" in dropped(judge.check(any_strides))
        assert "At n=400" in judge.check(WRONG).failure.message


def test_an_original_that_fails_only_in_an_evaluation_loses_that_shape(tmp_path):
    # Each of its processes takes its first calls at that shape, which open the task.
    tiring = failing(DOUBLE, "n == 77 and not x.is_meta and next(CALLS) > 3")
    tiring += "CALLS = __import__('itertools').count(1)\n"
    with judge_of(described_folder(tmp_path, tiring)) as judge:
        assert judge.setup
        assert "Calls at n=77:" in dropped(judge.check(RIGHT))
        assert judge.check(WRONG).failure.kind == "mismatch"


def test_a_draw_that_the_original_fails_is_replaced_and_excuses_no_candidate(tmp_path):
    fussy = failing(DOUBLE, "n == 77 and not x.is_meta and next(CALLS) == 4")
    fussy += "CALLS = __import__('itertools').count(1)\n"
    with judge_of(described_folder(tmp_path, fussy)) as judge:
        said = dropped(judge.check(RIGHT))
    assert "A draw of inputs at n=77" in said
    assert "Calls at n=77" not in said
    with judge_of(tmp_path) as judge:
        assert "At n=77" in judge.check(failing(DOUBLE, "n == 77", "y[:1] = 0")).failure.message


def test_a_call_that_the_start_fails_too_is_not_held_against_a_candidate(tmp_path):
    # Its result at that shape depends on its process, once that has made the calls of the opening.
    drifting = failing(DOUBLE, "n == 77 and not x.is_meta and next(CALLS) > 3", "y.fill_(OWN)")
    drifting += "import itertools, secrets\nCALLS, OWN = itertools.count(1), secrets.randbits(20)\n"
    with judge_of(described_folder(tmp_path, drifting)) as judge:
        assert "disagrees with itself" in dropped(judge.check(RIGHT))
    with judge_of(tmp_path) as judge:
        assert "Calls at n=77:" in dropped(own_verdict(judge))


def test_a_shape_at_which_the_original_launches_nothing_needs_no_launch(tmp_path):
    lazy = edited(DOUBLE, "    _double[", "    if n == 77:\n        return x + x\n    _double[")
    with judge_of(described_folder(tmp_path, lazy)) as judge:
        assert own_verdict(judge).correct
        assert judge.check(edited(lazy, "2 * tl.load", "4 * 0.5 * tl.load")).correct
        assert judge.check(edited(lazy, "n == 77", "n <= 300")).failure.code == "no_launch"
