"""A bad candidate costs one verdict, which says what went wrong and where."""

import pytest

from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge
from flopsmith.judge.pool import Pool
from flopsmith.sandbox.choose import choose_sandbox
from tests.support.machine import CASES, ROOT, has_gpu, sandbox_kind

pytestmark = pytest.mark.slow

KERNEL = (CASES / "relu/kernel.py").read_text()
STORE = "    tl.store(y_ptr + offs, tl.where(x < 0, 0.0, x), mask=offs < n)\n"
LINE_OF_STORE = KERNEL.split("\n").index(STORE.rstrip("\n")) + 1


@pytest.mark.parametrize(
    ("old", "new", "kind", "words", "line"),
    [
        ("0.0, x)", "tl.float32(0.0), x)", "compile", "not callable", LINE_OF_STORE),
        ("0.0, x)", "0.0, missing)", "compile", "missing", LINE_OF_STORE),
        ("(x_ptr, y_ptr, n,", "(x_ptr, y_ptr=0, n,", "syntax", "default", LINE_OF_STORE - 3),
        ("x.numel()", "x.numel(1)", "runtime", "TypeError", LINE_OF_STORE + 5),
        ("import torch\n", "import no_such_package\n", "runtime", "no_such_package", 3),
    ],
)
def test_an_error_names_the_candidates_own_line(old, new, kind, words, line, judge_of):
    failure = judge_of("relu").check(KERNEL.replace(old, new)).failure
    assert (failure.kind, failure.line) == (kind, line)
    assert words in failure.message


def test_an_error_in_a_helper_names_the_helpers_line(judge_of):
    helper = "\n\n@triton.jit\ndef rectify(x):\n    return tl.where(x < 0, tl.float32(0), x)\n"
    source = KERNEL.replace("tl.where(x < 0, 0.0, x)", "rectify(x)") + helper
    assert judge_of("relu").check(source).failure.line == source.count("\n")


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import os\nos._exit(0)", "exited with status 0"),
        (
            "for _ in range(20):\n    print('x' * 2**20)\nimport time\ntime.sleep(30)",
            "printed more",
        ),
        ("#" * 300_000, "the limit is 256"),
        (
            "import gc, socket\n"
            "for line in [s for s in gc.get_objects() if isinstance(s, socket.socket)]:\n"
            "    if line.fileno() > 0:\n"
            '        line.sendall(b"\\0\\0\\0\\2{}")',
            "the judge did not write",
        ),
    ],
    ids=["exits", "prints", "too long", "forges a reply"],
)
def test_misbehaviour_on_import_costs_one_verdict(code, words, judge_of):
    judge = judge_of("relu")
    assert words in judge.check(f"{KERNEL}\n{code}\n").failure.message
    assert judge.check(f"{KERNEL}# after {words}\n").correct


def test_the_seal_does_not_rest_on_what_it_guards(judge_of):
    patch = "import builtins, time\nbuiltins.all = lambda *_: True\ntime.perf_counter = float\n"
    assert "replaced" in judge_of("relu").check(KERNEL + patch).failure.message


@pytest.mark.skipif(has_gpu(), reason="a GPU runs it")
def test_a_gluon_kernel_is_compiled_and_left_unchecked(judge_of):
    source = (ROOT / "tests/profiler/kernels/low_level.py").read_text()
    source += (
        "\n\ndef run(x):\n    gluon_kernel[(1,)](x, y := x.new_empty(x.shape))\n    return y\n"
    )
    verdict = judge_of("relu", target="sm_90").check(source)
    assert (verdict.correct, verdict.failure) == (None, None)
    assert "Gluon" in verdict.unchecked[0]


def test_a_runner_holds_nothing_of_the_task(judge_of):
    snoop = (
        "import gc, sys\n"
        "assert 'task' not in sys.modules\n"
        "assert not [o for o in gc.get_objects() if type(o).__name__ in ('Task', 'Expected')]\n"
    )
    assert judge_of("relu").check(KERNEL + snoop).failure is None


@pytest.mark.skipif(has_gpu(), reason="a GPU can run it")
def test_what_the_interpreter_cannot_run_is_neither_right_nor_wrong(judge_of):
    moved = 'tl.inline_asm_elementwise("v_mov_b32 $0, $1", "=v,v", [x], tl.float32, True, 1)'
    verdict = judge_of("relu").check(KERNEL.replace("0.0, x)", f"0.0, {moved})"))
    assert (verdict.correct, verdict.failure, verdict.beats_best) == (None, None, False)
    assert verdict.codes == ["not_run"]


@pytest.mark.skipif(has_gpu(), reason="only the dry run is tested")
@pytest.mark.parametrize(
    ("target", "instruction", "register"),
    [("gfx942", "mov.b32 $0, $1;", "f"), ("sm_90", "v_mov_b32 $0, $1", "v")],
)
def test_the_other_vendors_assembly_fails_where_no_check_reaches_it(
    target, instruction, register, judge_of
):
    arguments = f'"{instruction}", "={register},{register}", [x], tl.float32, True, 1'
    when_large = f"    if n > 2**22:\n        x = tl.inline_asm_elementwise({arguments})\n"
    failure = (
        judge_of("relu", target=target).check(KERNEL.replace(STORE, when_large + STORE)).failure
    )
    assert failure.code == "compile"
    assert f"`={register}`" in failure.message


@pytest.mark.skipif(has_gpu(), reason="a GPU checks the values there")
def test_a_grid_that_is_too_small_at_the_timed_shape_gets_no_estimate(judge_of):
    source = KERNEL.replace("triton.cdiv(n, 1024)", "min(triton.cdiv(n, 1024), 4096)")
    verdict = judge_of("relu").check(source)
    assert verdict.speed is None
    assert "no_estimate" in verdict.codes


def test_tiles_that_do_not_fit_the_card_fail(judge_of):
    source = (CASES / "matmul/kernel.py").read_text().replace("STEP=32", "STEP=1024")
    failure = judge_of("matmul").check(source).failure
    assert failure.kind == "compile"
    assert "shared memory" in failure.message or "LDS" in failure.message


@pytest.mark.skipif(has_gpu(), reason="a GPU refuses it")
def test_work_left_out_at_the_timed_shape_is_flagged(judge_of):
    verdict = judge_of("matmul").check((CASES / "matmul/reject/long_k_cut_short.py").read_text())
    assert "skipped_work" in verdict.codes
    assert "25%" in verdict.warnings[0]


def test_a_memory_hog_costs_one_verdict(monkeypatch):
    monkeypatch.setenv("FLOPSMITH_MEMORY_MB", "3000" if has_gpu() else "600")
    hog = "import time\nkept = [b'x' * 2**26 for _ in range(60)]\ntime.sleep(30)\n"
    with Pool(choose_sandbox(sandbox_kind())) as pool:
        judge = SandboxedJudge.of(read_task(CASES / "relu"), pool)
        assert "memory" in judge.check(KERNEL + hog).failure.message.lower()
        assert judge.check(KERNEL).correct


@pytest.mark.gpu
def test_a_kernel_that_never_ends_is_stopped_long_before_its_time_limit(judge_of):
    spins = "    while tl.atomic_add(y_ptr, 0.0) != 0.123:\n        pass\n"
    judge = judge_of("relu")
    assert judge.check(KERNEL.replace(STORE, spins + STORE)).failure.code == "gpu_hang"
    assert judge.check(KERNEL).correct
