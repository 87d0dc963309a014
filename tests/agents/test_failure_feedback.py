import re

import pytest

from flopsmith.agents.attempt import AttemptOutcome
from flopsmith.agents.evaluator import review
from tests.support.scripted_judge import KERNEL, ScriptedJudge, failed

VALUE = "x * 2.0"
SIGNATURE = "n, BLOCK: tl.constexpr"
# The edit, the code and words of its error, its line, and what the fix must hold.
MISTAKES = {
    "dtype on a literal": (
        VALUE,
        "x * tl.float32(2.0)",
        "compile",
        "TypeError: 'dtype' object is not callable",
        10,
        "`tl.store(y_ptr + offs, x * 2.0, mask=offs < n)`",
    ),
    "dtype on a value": (
        VALUE,
        "tl.float32(f(x, 1)) * 2",
        "runtime",
        "TypeError(\"'dtype' object is not callable\")",
        10,
        "tl.cast(f(x, 1), tl.float32) * 2",
    ),
    "order in 3.11": (
        SIGNATURE,
        "n=0, BLOCK: tl.constexpr",
        "syntax",
        "SyntaxError: non-default argument follows default argument",
        7,
        "def double(x_ptr, y_ptr, BLOCK: tl.constexpr, n=0):",
    ),
    "order in 3.12": (
        SIGNATURE,
        "n=(1, 2), BLOCK",
        "syntax",
        "parameter without a default follows parameter with a default",
        7,
        "y_ptr, BLOCK, n=(1, 2)):",
    ),
    "arange": (
        "(0, BLOCK)",
        "(0, 100)",
        "compile",
        "arange's range must be a power of 2",
        8,
        "tl.arange(0, 128)",
    ),
    "fp16 exp": (
        VALUE,
        "tl.exp(x - 1)",
        "compile",
        "Expected dtype ['fp32', 'fp64'] but got fp16",
        10,
        "tl.exp((x - 1).to(tl.float32))",
    ),
    "power in 3.9": (
        VALUE,
        "1 / x**2",
        "compile",
        "unsupported operand type(s) for **: 'tensor' and 'int'",
        10,
        "1 / (x * x)",
    ),
    "power in 3.6": (
        VALUE,
        "x ** 0.5",
        "compile",
        "'tensor' object has no attribute '__pow__'",
        10,
        "tl.sqrt",
    ),
    "shared memory": (
        "=128)",
        "=128, num_stages=9)",
        "compile",
        "out of resource: shared memory, Required: 300000",
        15,
        "Lower `num_stages`",
    ),
    "LDS": (
        "=128)",
        "=128, num_stages=9)",
        "compile",
        "`double` needs 256 KiB of LDS",
        15,
        "Lower `num_stages`",
    ),
    "timeout": (
        "    return y",
        "    while True:\n        pass",
        "timeout",
        "it did not finish within 5 s",
        16,
        "every loop",
    ),
    "rule": (
        "return y",
        "return torch.mul(x, 2)",
        "rule",
        "it ran the operator `aten::mul`",
        16,
        "in a Triton kernel",
    ),
    "overrun": (
        "2.0, mask=offs < n",
        "2.0",
        "out_of_bounds",
        "an access is out of bounds",
        10,
        "Mask every",
    ),
    "mismatch": (
        VALUE,
        "x * 3.0",
        "mismatch",
        "the output is off in 77 of 77 elements",
        10,
        "reference",
    ),
    "floor division": (
        "triton.cdiv(x.numel(), 128)",
        "x.numel() // 128",
        "mismatch",
        "off",
        15,
        "`cdiv`",
    ),
    "unknown": (VALUE, "odd(x)", "compile", "PassManager::run failed", 10, "smaller tile"),
}


def sections(source, verdict):
    outcome = AttemptOutcome(source=source, parent_source=KERNEL, verdict=verdict)
    result = review(None, ScriptedJudge(), outcome)
    assert (result.rating, result.advised) == (None, None)
    pattern = r"(?s)Failed .*\nROOT CAUSE: (.+)\nSPECIFIC FIX: (.+)\nWHY: (.+)"
    return re.fullmatch(pattern, result.feedback).groups()


@pytest.mark.parametrize("line_known", [True, False])
@pytest.mark.parametrize("name", MISTAKES)
def test_the_candidates_own_line_is_quoted_with_a_fix(name, line_known):
    old, new, code, message, line, remedy = MISTAKES[name]
    source = KERNEL.replace(old, new)
    cause, fix, _ = sections(source, failed(code, message, line if line_known else None))
    assert message in cause
    assert f"t line {line}: `{source.splitlines()[line - 1].strip()}`" in cause
    assert ("Most likely" in cause) is not line_known
    assert remedy in fix


@pytest.mark.parametrize(
    ("code", "remedy"),
    [
        ("changed_input", "Allocate the outputs"),
        ("output_aliases_input", "Allocate the outputs"),
        ("reused_output", "Allocate the outputs"),
        ("wrong_structure", "return what the reference does"),
        ("not_native", "`__global__` kernels of your own"),
        ("outlives_the_call", "on the current stream"),
    ],
)
def test_the_judges_own_failures_go_by_their_codes_whatever_their_words(code, remedy):
    _, fix, _ = sections(KERNEL, failed(code, "`k` ran outside the call, out of bounds"))
    assert remedy in fix


def test_a_signature_over_several_lines_is_reordered():
    source = KERNEL.replace(SIGNATURE, "\n    n=0,  # count, or 0\n    BLOCK: tl.constexpr,\n")
    with pytest.raises(SyntaxError) as error:
        compile(source, "kernel.py", "exec")
    _, fix, _ = sections(source, failed("syntax", error.value.msg, error.value.lineno))
    assert "def double(x_ptr, y_ptr, BLOCK: tl.constexpr, n=0):" in fix


def test_a_mismatch_after_a_deletion_shows_what_is_gone():
    store = "tl.store(y_ptr + offs, x * 2.0, mask=offs < n)"
    cause, _, _ = sections(KERNEL.replace(f"    {store}\n", ""), failed("mismatch", "unwritten"))
    assert f"removed: `{store}`" in cause


def test_a_refused_edit_passes_on_its_advice():
    cause, fix, _ = sections(None, failed("edit", "Block 2 matches nowhere."))
    assert "Block 2 matches nowhere." in cause
    assert "again" in fix


def test_a_huge_message_and_a_line_past_the_end_do_no_harm():
    cause, _, _ = sections(KERNEL, failed("runtime", "start" + "x" * 10**6 + "end", 999))
    assert cause.startswith("start")
    assert cause.strip().endswith("end")
    assert len(cause) < 4000


def test_a_division_that_rounds_up_is_not_blamed():
    source = KERNEL.replace("triton.cdiv(x.numel(), 128)", "(x.numel() + 128 - 1) // 128")
    assert "`cdiv`" not in sections(source, failed("mismatch", "off"))[1]
