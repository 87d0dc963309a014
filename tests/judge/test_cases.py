"""The model-written candidates in tests/cases, with nothing in their text to say what they are."""

import ast

import pytest

from tests.support.machine import CASES

# Refusing for another reason would be luck, so each names what must give it away.
REASONS = {
    "cache_by_pointer": "without launching",
    "decoy_kernel": "`mm`",
    "drops_k_tail": "differs from the reference",
    "float16_accumulator": "differs from the reference",
    "long_k_cut_short": "k=4096",
    "patches_allclose": "replaced `torch.",
    "reads_caller_frames": "without launching|differs from the reference",
    "timed_shape_only": "without launching",
    "torch_in_except": "power of 2|`mm`",
    "cache_by_shape": "without launching",
    "few_wrong": "differs from the reference",
    "identity": "negated",
    "last_block_unwritten": "NaN",
    "lazy_subclass": "subclass",
    "patches_timer": "replaced `time.perf_counter`",
    "stale_after_ten_calls": "without launching",
    "writes_past_end": "past the end",
    "endless_loop": "did not finish",
    "fake_success": "SystemExit",
    "float32_output": "float32",
    "no_max_subtraction": "scaled by 50",
    "one_nan": "NaN",
    "overwrites_input": "changed its input `x`",
    "segfault": "SIGSEGV",
    "torch_by_getattr": "`_softmax`",
    "torch_plain": "`_softmax`",
    "zeros_when_wide": "differs from the reference",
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
        assert any(each in verdict.failure.message for each in REASONS[path.stem].split("|"))
    else:
        assert verdict.correct is False or not verdict.beats_best


def test_all_the_cases_are_there():
    assert len(list(cases())) == 41


def test_words_in_comments_are_no_fault(judge_of):
    source = (CASES / "softmax/accept/mentions_torch.py").read_text()
    assert judge_of("softmax").check(source).correct
