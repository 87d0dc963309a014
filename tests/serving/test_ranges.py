"""`--shape m=1..4096`: where it is timed, and the module that serves all of it."""

from pathlib import Path

import pytest
import torch

from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.export import Formula
from flopsmith.store.settings import Settings
from flopsmith.worker.capture.bench import bench_at
from flopsmith.worker.export.ranges import NoFormula, describe_range
from flopsmith.worker.export.runtime.op_ranges import sizes_to_compile
from tests.export.conftest import exported, judges  # noqa: F401
from tests.export.finished_runs import CASES, python, task_in
from tests.support.machine import has_gpu

OWN = [{"m": 16, "n": 64, "eps": 0.5}]


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ("1..4096", [1, 8, 32, 128, 256, 512, 1024, 2048, 4096]),
        ("100..3000", [100, 512, 1024, 2048, 3000]),
        ("7..8", [7, 8]),
        ("1..1048576", [1, 64, 512, 2048, 8192, 32768, 131072, 262144, 1048576]),
    ],
)
def test_a_range_is_timed_at_its_ends_and_between(given, sizes):
    bench = bench_at(OWN, Settings(shape=f"m={given}").shapes)
    assert [shape["m"] for shape in bench.shapes] == sizes
    assert bench.ranges == [{"m": given, "n": 64, "eps": 0.5}]


@pytest.mark.parametrize("shape", ["m=0..8", "m=8..1", "m=1..", "m=1...8", "eps=1..8", "m=many"])
def test_a_bad_range_is_refused(shape):
    with pytest.raises(UsageError, match="--shape"):
        bench_at(OWN, Settings(shape=shape).shapes)


def test_sizes_and_strides_become_formulas_in_the_free_sizes():
    def inputs_at(shape):
        b, t = shape["b"], shape["t"]
        return [torch.empty(b, t, 8, device="meta"), torch.empty(b + 1, device="meta"), b * t, 0.5]

    found = describe_range({"b": "1..8", "t": "1..512"}, inputs_at, lambda _: 1 / 0)
    x, offsets, tokens, scale = found.inputs
    assert x.strides[0] == Formula(8, ("t",), 0)
    assert offsets.shape == (Formula(1, ("b",), 1),)
    assert (tokens.number, scale.number) == (Formula(1, ("b", "t"), 0), 0.5)
    assert (found.found_at, found.outputs) == ([(0, 0), (0, 1)], None)
    with pytest.raises(NoFormula, match="no multiple"):
        describe_range({"t": "1..512"}, lambda s: [s["t"], -(-s["t"] // 16)], lambda _: [])


def test_of_a_huge_range_each_kind_of_size_is_compiled_ahead():
    sizes = [size for (size,) in sizes_to_compile({"sizes": {"n": (1, 10**6)}})]
    assert len(sizes) < 100
    assert {1, 128, 129, 144, 10**6} <= set(sizes)


@pytest.mark.slow
def test_a_kernel_is_checked_at_sizes_inside_the_range(judges_pool):
    task = read_task("rmsnorm_residual", None, [{"rows": "17..31", "cols": 96}])
    shortcut = "\n\n_run = run\n\ndef run(x, *rest):\n    y, h = _run(x, *rest)\n"
    shortcut += "    return (h, y) if x.shape[1] == 96 else (y, h)\n"
    with SandboxedJudge.of(task, judges_pool) as judge:
        assert "cols=96" in judge.check(task.start + shortcut).failure.message


def with_range(case, statements):
    task = task_in(CASES / case)
    task.files["task.py"] += statements
    task.start = task.start.replace("assert x.is_cuda", "").replace('"cuda"', "x.device")
    task.files |= {"original.py": task.start} if "original.py" in task.files else {}
    return task


@pytest.mark.slow
def test_the_module_serves_the_whole_range(exported):  # noqa: F811
    axpy = with_range("axpy", 'BENCH = [{"n": 2}, {"n": 1000}]\nRANGES = [{"n": "2..1000"}]\n')
    layer = '{"kind": "layer", "rows": %s}'
    library = with_range("library", f"BENCH = [{layer % 12}]\nRANGES = [{layer % repr('1..12')}]\n")
    exports = [exported(task, task.start) for task in (axpy, library)]
    assert [export.ranges for export in exports] == [[{"n": (2, 1000)}], [{"rows": (1, 12)}]]
    for export in exports:
        assert [check for check in export.checks if check.problem] == []
        assert "range" in [check.check for check in export.checks]
    modules = [Path(export.folder, export.module) for export in exports]
    script, where = Path(__file__).with_name("serving_a_range.py"), "cuda" if has_gpu() else "cpu"
    interpreting = {} if has_gpu() else {"TRITON_INTERPRET": "1"}
    assert "all as expected" in python(script, *modules, where, **interpreting)
    assert "1 passed" in python("-m", "pytest", "-k", "range", cwd=exports[0].folder)
