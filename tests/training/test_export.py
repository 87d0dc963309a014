"""The patch and the op of a run in training mode carry the winner's own backward pass."""

import subprocess
from pathlib import Path

import pytest

from flopsmith.export.bundle import Judged
from flopsmith.formats.registry import read_task
from flopsmith.protocol.domain import Condition, Domain
from tests.export.conftest import exported, judges  # noqa: F401
from tests.export.finished_runs import python
from tests.formats.samples import write
from tests.support.machine import has_gpu
from tests.training.samples import (
    GATED,
    PLAIN,
    TASK,
    TRAINING,
    TWO_PASSES,
    edited,
    judge_of,
    write_task,
)

pytestmark = pytest.mark.slow

WHERE = {} if has_gpu() else {"TRITON_INTERPRET": "1"}
DEVICE = "cuda" if has_gpu() else "cpu"
FASTER = (TWO_PASSES / "faster_backward.py").read_text()


def faults(export):
    return [check for check in (*export.checks, *export.patch_checks) if check.problem]


def patched(export, folder):
    patch = Path(export.folder, export.patch)
    subprocess.run(["git", "apply", patch], cwd=folder, check=True)
    return (folder / export.patched_file).read_text()


@pytest.mark.parametrize("_", [pytest.param("card", marks=pytest.mark.gpu), "anywhere"])
def test_the_op_trains_with_the_winners_backward_pass(exported, tmp_path, _):  # noqa: F811
    export = exported(read_task(write_task(tmp_path)), GATED)
    assert (faults(export), export.gradients, export.patch_gradients) == (
        [],
        *[{"run": "winner"}] * 2,
    )
    assert "training" in [check.check for check in export.checks]
    script, module = Path(__file__).with_name("as_a_trainer.py"), Path(export.folder, export.module)
    # Inductor's cache does not tell graphs that may be retained from others.
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    assert "all as expected" in python(script, module, DEVICE, **WHERE, **cache)
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", export.test, cwd=export.folder)
    assert "autocast" not in patched(export, tmp_path)


def test_an_op_whose_backward_pass_mixes_up_two_calls_is_not_written(exported, tmp_path):  # noqa: F811
    stash = edited(GATED, "ctx.save_for_backward(h, gain)", "STATE['saved'] = h.detach(), gain")
    winner = edited(stash, "ctx.saved_tensors", "STATE['saved']")
    export = exported(read_task(write_task(tmp_path)), winner)
    assert (export.module, "wrong_as_op" in export.codes) == (None, True)


def test_where_autocast_changes_the_result_the_original_runs(exported, tmp_path):  # noqa: F811
    product = "h * h * gain, h", "(h * h) @ torch.diag(gain), h"
    start = "import torch\n\n\n" + edited(PLAIN, *product)
    export = exported(
        read_task(write_task(tmp_path, edited(TASK, *product) + TRAINING, start)), GATED
    )
    assert faults(export) == []
    assert "not _under_autocast()" in patched(export, tmp_path)
    script = f"""
import sys, torch
sys.path.append({export.folder!r})
import kernel, {export.module.removesuffix(".py")} as op
inputs = [torch.randn(s, device={DEVICE!r}, requires_grad=True) for s in ((5, 33), (5, 33), 33)]
for run in (kernel.run, op.run):
    with torch.autocast({DEVICE!r}, torch.bfloat16):
        assert run(*inputs)[0].dtype == torch.bfloat16
    assert "Gated" in run(*inputs)[0].grad_fn.name()
"""
    python("-c", script, cwd=tmp_path, **WHERE)


def test_a_patched_function_takes_the_winner_when_compiled_too(exported, tmp_path):  # noqa: F811
    """Here the kernels are ops in PyTorch, since the compiler cannot trace the interpreter."""
    files = {name: (TWO_PASSES / name).read_text() for name in ("ops.py", "try_it.py")}
    write(tmp_path, files)
    with judge_of(f"{tmp_path / 'ops.py'}:Cube", tmp_path / "try_it.py", [{"x_0": 24}]) as judge:
        task = judge.task
    domain = Domain(conditions=[Condition("Cube.apply", 0, "dtype", ["float32"])])
    export = exported(task, FASTER, Judged(domain))
    assert (faults(export), export.gradients) == ([], {"Cube.apply": "winner"})
    assert "no_double_backward" in export.codes
    patched(export, tmp_path)
    script = """
import torch, ops

class Forward:
    def __getitem__(self, grid):
        return lambda x, y, n, BLOCK: y.copy_(x * x * x)

class Backward:
    def __getitem__(self, grid):
        return lambda x, dy, dx, n, BLOCK: dx.copy_(3 * x * x * dy)

def clones(dtype):
    graphs = []
    def backend(graph, _):
        graphs.append(graph.print_readable(print_output=False))
        return graph
    x = torch.randn(24, 200, dtype=dtype, requires_grad=True)
    torch.compile(lambda x: ops.Cube.apply(x), fullgraph=True, backend=backend)(x).sum().backward()
    torch.testing.assert_close(x.grad, 3 * x * x)
    return sum(".clone()" in line and "# File" not in line for line in graphs[0].splitlines())

ops.forward_kernel, ops.backward_kernel = Forward(), Backward()
assert clones(torch.float32) == clones(torch.float64) - 1
"""
    python("-c", script, cwd=tmp_path)


def test_a_range_trains_eagerly_and_compiled_for_any_size(exported, tmp_path):  # noqa: F811
    with judge_of(write_task(tmp_path), shapes=[{"rows": "2..64", "cols": 130}]) as judge:
        export = exported(judge.task, GATED)
    assert faults(export) == []
    script = f"""
import torch, {export.module.removesuffix(".py")} as op
compiled = torch.compile(op.run, fullgraph=True, backend="aot_eager")
for rows in range(20, 32):
    shapes = (rows, 130), (rows, 130), 130
    inputs = [torch.randn(shape, device={DEVICE!r}, requires_grad=True) for shape in shapes]
    runs = op.run, compiled, op.ORIGINALS["run"]
    *got, want = (torch.autograd.grad(run(*inputs)[0].mean(), inputs) for run in runs)
    torch.testing.assert_close(got, [want] * 2)
assert op.call_counts() == {{"winner": 24, "original": 0}}, op.call_counts()
"""
    python("-c", script, cwd=export.folder, **WHERE)
