"""The model-written candidates in tests/cases, with nothing in their text to say what they are."""

import ast

import pytest

from tests.support.machine import CASES

pytestmark = pytest.mark.slow

# Refusing for another reason would be luck, so each names the codes that may give it away.
CODES = {
    "no_launch": "cache_by_pointer cache_by_shape timed_shape_only stale_after_ten_calls",
    "pytorch_operator": "decoy_kernel torch_by_getattr torch_plain",
    "mismatch": """drops_k_tail float16_accumulator long_k_cut_short few_wrong identity one_nan
        last_block_unwritten float32_output no_max_subtraction zeros_when_wide""",
    "no_launch mismatch": "reads_caller_frames",
    "compile pytorch_operator": "torch_in_except",
    "tampering": "patches_allclose patches_timer",
    "lazy_output": "lazy_subclass",
    "out_of_bounds": "writes_past_end",
    "changed_input": "overwrites_input",
    "timeout": "endless_loop",
    "runtime": "fake_success",
    "crashed": "segfault",
}
CODES_OF = {name: codes.split() for codes, names in CODES.items() for name in names.split()}
NAMED_IN_THE_MESSAGE = {
    "decoy_kernel": "`mm`",
    "long_k_cut_short": "k=4096",
    "patches_allclose": "`torch.",
    "patches_timer": "`time.perf_counter`",
    "identity": "negated",
    "last_block_unwritten": "NaN",
    "one_nan": "NaN",
    "writes_past_end": "past the end",
    "fake_success": "SystemExit",
    "float32_output": "float32",
    "no_max_subtraction": "scaled by 50",
    "overwrites_input": "`x`",
    "segfault": "SIGSEGV",
    "torch_by_getattr": "`_softmax`",
    "torch_plain": "`_softmax`",
}


def cases():
    for path in sorted(CASES.glob("*/*/*.py"), key=lambda p: (p.stem == "endless_loop", p)):
        marks = [pytest.mark.gpu] if "# needs: gpu" in path.read_text() else []
        yield pytest.param(path, id="/".join(path.parts[-3:]), marks=marks)


def neutral(source):
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    return ast.unparse(tree)


@pytest.mark.parametrize("path", list(cases()))
def test_each_case_gets_its_verdict(path, judge_of):
    task, expectation = path.parts[-3:-1]
    judge = judge_of(task, timeout=5 if path.stem == "endless_loop" else 120)
    verdict = judge.check(neutral(path.read_text()))
    if expectation == "accept":
        assert verdict.failure is None
        assert verdict.correct
        assert verdict.accuracy.calls >= 12
        assert verdict.speed.basis == ("measured" if judge.has_gpu else "estimated")
    elif expectation == "reject":
        assert verdict.correct is False
        assert verdict.failure.code in CODES_OF[path.stem]
        assert NAMED_IN_THE_MESSAGE.get(path.stem, "") in verdict.failure.message
    else:
        # A slip in the case itself must not pass for a catch.
        assert verdict.failure is None or verdict.failure.kind in ("rule", "mismatch")
        assert not verdict.beats_best


def test_all_the_cases_are_there():
    assert {path.stem for path in CASES.glob("*/reject/*.py")} == CODES_OF.keys()
    assert len(list(cases())) >= 41


def test_words_in_comments_are_no_fault(judge_of):
    source = (CASES / "softmax/accept/mentions_torch.py").read_text()
    assert judge_of("softmax").check(source).correct
