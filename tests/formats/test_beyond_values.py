"""Rounded outputs, Python numbers, narrow products and upstream gradients, with the real judge."""

from pathlib import Path

import pytest

from tests.formats.judges import judge_of
from tests.formats.samples import edited, write

CASES = Path(__file__).parents[1] / "own_code"
pytestmark = pytest.mark.slow


def judge_of_case(case, function):
    return judge_of(f"{CASES / case}/ops.py:{function}", CASES / case / "try_it.py")


def test_a_quantiser_may_multiply_by_a_reciprocal_and_may_not_truncate():
    honest = (CASES / "quant_zero_row/honest.py").read_text()
    with judge_of_case("quant_zero_row", "quantize") as judge:
        assert judge.check(honest).correct
        assert judge.check(edited(honest, "tl.floor(y + 0.5)", "y")).failure.code == "mismatch"


def test_a_wrong_python_float_is_refused():
    with judge_of_case("python_number", "fn") as judge:
        assert (
            judge.check((CASES / "python_number/wrong.py").read_text()).failure.code == "mismatch"
        )


def test_fp16_products_in_an_fp32_model_are_refused():
    with judge_of(CASES / "fp16_downcast/ops.py") as judge:
        verdict = judge.check((CASES / "fp16_downcast/wrong.py").read_text())
    assert verdict.failure.code == "narrow_product"


def test_a_backward_may_write_to_the_upstream_gradient_only_if_the_originals_does(tmp_path):
    case = CASES / "inplace_backward"
    in_place = (case / "wrong.py").read_text()
    with judge_of_case(case.name, "Gate") as judge:
        assert judge.check(in_place).failure.code == "changed_input"
    write(tmp_path, {"ops.py": in_place, "try_it.py": (case / "try_it.py").read_text()})
    with judge_of(f"{tmp_path}/ops.py:Gate", tmp_path / "try_it.py") as judge:
        assert judge.check(in_place.replace("256", "512")).correct
