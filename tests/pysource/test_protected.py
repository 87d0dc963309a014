import pytest

from flopsmith.pysource.protected import violation

BEFORE = "def f(x):\n    return x\n"


@pytest.mark.parametrize("head", ["", "\N{BYTE ORDER MARK}", "# coding: utf-8\n"])
def test_a_candidate_is_read_as_a_runner_compiles_it(head):
    assert violation(BEFORE, head + BEFORE, ["f"]) is None
    assert "signature of `f(x)`" in violation(BEFORE, head + BEFORE.replace("x", "y"), ["f"])
