"""Calls outside the winner's domain run the original. The winner says "fast" here."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from flopsmith.export import bundle, guards
from flopsmith.export.bundle import Judged
from flopsmith.export.guards import plans_for
from flopsmith.export.patch import make_patch
from flopsmith.formats.registry import read_task
from flopsmith.formats.task import Origin, TaskSources
from flopsmith.graph.exporting import export_run
from flopsmith.judge.coverage import coverage
from flopsmith.protocol.domain import Condition, Domain, Factor, SizeLimit
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.export import FunctionGradients, GradientReport
from flopsmith.store.settings import Settings
from flopsmith.worker.modules import import_file
from tests.export.finished_runs import CASES, finished_run, shown, task_in
from tests.support.machine import ROOT, sandbox_kind

X = torch.ones(2, 3)
PARAMETERS = "x, bias=None, window=4, *, mode='sum'"
FUNCTION = f'def f({PARAMETERS}):\n    return "slow"\n'
SPELLINGS = {
    "function": (FUNCTION, FUNCTION),
    "other decorators": (FUNCTION, f"def same(g):\n    return g\n@same\n{FUNCTION}"),
    "autograd": (
        applied := "import torch\nclass F(torch.autograd.Function):\n    @staticmethod\n"
        f'    def forward(ctx, {PARAMETERS}):\n        return "slow"\nf = F.apply\n',
        applied,
    ),
}


def domain_of(function):
    conditions = [
        (0, "dtype", ["float32", "float16"]),
        (0, "rank", [2]),
        (0, "contiguous", [True]),
        (1, "dtype", ["float32"]),
        ("window", "range", [1, 8]),
        ("mode", "value", ["sum", None, 3]),
    ]
    limits = [
        SizeLimit(function, [Factor(0, "sizes", None, -1), Factor("bias", "sizes", -1, None)], 20),
        SizeLimit(function, [Factor(1, "span")], 10),
    ]
    names = {function: ["x", "bias"]}
    return Domain(["ranks"], [Condition(function, *row) for row in conditions], limits, names)


CALLS = [
    ((X,), {}, "fast"),
    ((X.half(), torch.ones(3), 8), {}, "fast"),
    ((X, None, None), {}, "fast"),
    ((X, torch.ones(6)[::2]), {}, "fast"),
    ((X.double(),), {}, "slow"),
    ((X[0],), {}, "slow"),
    ((X.T,), {}, "slow"),
    ((2.0,), {}, "slow"),
    ((X, torch.ones(3).half()), {}, "slow"),
    ((X, None, 9), {}, "slow"),
    ((X, None, 0), {}, "slow"),
    ((X, None, X), {}, "slow"),
    ((torch.ones(7, 3), torch.ones(3)), {}, "slow"),
    ((X[:1], torch.ones(1).expand(11)), {}, "slow"),
    ((X, torch.ones(18)[::6]), {}, "slow"),
    ((), {"x": X, "window": 1, "mode": None}, "fast"),
    ((X,), {"mode": 3}, "fast"),
    ((), {"x": X.double()}, "slow"),
    ((X,), {"bias": X.half()}, "slow"),
    ((X,), {"window": 9}, "slow"),
    ((X,), {"mode": "mean"}, "slow"),
    ((X,), {"mode": X}, "slow"),
]


@pytest.fixture
def patched(tmp_path):
    def patched(start, winner, domain, function="f", is_pytorch=False):
        (file := tmp_path / "ops.py").write_text(start)
        task = TaskSources(name="t", files={}, start=start, origin=Origin.of("function", file))
        report = GradientReport({function: FunctionGradients(is_differentiable=False)})
        report = replace(report, is_pytorch=is_pytorch)
        plan = next(plans_for([function], report, domain))
        file.write_text(make_patch(task, winner, {function}, plan=plan).patched)
        return import_file(file)

    return patched


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_only_a_call_in_the_domain_gets_the_winner(patched, spelling):
    start, winner = SPELLINGS[spelling]
    f = patched(start, winner.replace("slow", "fast"), domain_of("f")).f
    calls = [call for call in CALLS if not (call[1] and spelling == "autograd")]
    assert [f(*args, **kwargs) for args, kwargs, _ in calls] == [due for _, _, due in calls]


@pytest.mark.parametrize("spelling", ["function", "other decorators"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_compiler_traces_the_guard_whole(patched, spelling, dynamic):
    start, winner = (text.replace('"slow"', "x * 0 + 1") for text in SPELLINGS[spelling])
    f = patched(start, winner.replace("+ 1", "+ 2"), domain_of("f")).f
    for args, kwargs, due in (CALLS[at] for at in (1, 3, 4, 9, 12, 14, 16, 20)):
        torch.compiler.reset()
        result = torch.compile(f, fullgraph=True, backend="eager", dynamic=dynamic)(*args, **kwargs)
        assert result.flatten()[0] == (2 if due == "fast" else 1)


def test_a_pytorch_original_keeps_the_tensors_that_are_not_on_a_gpu(patched, monkeypatch):
    start = FUNCTION.replace('"slow"', "x * 0 + 1")
    f = patched(start, start.replace("+ 1", "+ 2"), domain_of("f"), is_pytorch=True).f
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert f(X)[0, 0] == torch.compile(f, fullgraph=True, backend="eager")(X)[0, 0] == 1
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert f(X)[0, 0] == 2


def test_starred_parameters(patched):
    start = 'def f(x, *rest, **options):\n    return "slow"\n'
    f = patched(start, start.replace("slow", "fast"), domain_of("f")).f
    assert [f(X), f(X, X), f(X, X.half()), f(X, window=9)] == ["fast", "fast", "slow", "slow"]


def test_an_empty_domain_adds_no_guard(patched):
    winner = FUNCTION.replace("slow", "fast")
    assert Path(patched(FUNCTION, winner, Domain(["ranks"])).__file__).read_text() == winner


MODULES = """import torch
class Inner(torch.nn.Module):
    def forward(self, x):
        return x * 0 + 1
class Outer(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.parts = torch.nn.Sequential(torch.nn.Linear(3, width), Inner())
    def forward(self, x):
        return self.parts(x)
"""


@pytest.mark.parametrize("compiled", [False, True])
def test_a_changed_submodule_runs_only_below_a_call_in_the_domain(patched, compiled):
    limit = SizeLimit("Outer", [Factor("self.parts.0.weight", "sizes", None, -1)], 4)
    domain = Domain([], [Condition("Outer", 0, "rank", [2])], [limit])
    module = patched(MODULES, MODULES.replace("+ 1", "+ 2"), domain, "Outer")

    def result(model, x):
        torch.compiler.reset()
        with torch.no_grad():
            run = torch.compile(model, fullgraph=True, backend="eager") if compiled else model
            return run(x).flatten()[0].item()

    calls = [(module.Outer(4), X), (module.Outer(4), X[0]), (module.Outer(5), X)]
    assert [result(*call) for call in (*calls, (module.Inner(), X))] == [2, 1, 1, 1]


def test_a_raw_kernel_is_chosen_at_its_launch(patched):
    start = "class jit:\n    def __init__(self, f):\n        self.f = f\n"
    start += f"    def __getitem__(self, grid):\n        return self.f\n@jit\n{FUNCTION}"
    f = patched(start, start.replace("slow", "fast"), domain_of("f")).f
    assert [f[(1,)](*args, **kwargs) for args, kwargs, _ in CALLS] == [due for *_, due in CALLS]


def test_the_words_name_every_condition_and_limit():
    (checked, _), (label, text) = coverage(domain_of("f"))
    assert (checked, label) == ("Checked", "Other calls run the original")
    for part in ("`x`", "float16", "`bias`", "over 8", "'sum'", "bias.shape[-1]", "over 10"):
        assert part in text
    assert coverage(Domain()) == []


CLAMP = task_in(CASES / "clamp")
FASTER_CLAMP = CLAMP.start.replace("x_ptr += ", "x_ptr = x_ptr + ")


def of_the_clamp():
    function = "clamp_"
    conditions = [Condition(function, 0, "dtype", ["float32"])]
    return Domain([], conditions, [SizeLimit(function, [Factor(0, "span")], 2_000_000_000)])


@pytest.mark.slow
def test_the_export_checks_and_says_what_goes_to_the_original(exported):
    export = exported(CLAMP, FASTER_CLAMP, Judged(of_the_clamp()))
    outside = [check.problem for check in export.patch_checks if check.check == "outside"]
    assert (bool(export.patch), outside) == (True, [None, None])
    assert "Other calls run the original: if" in shown(export)
    assert [check for check in export.checks if check.problem] == []
    assert "<= 2_000_000_000" in Path(export.folder, export.module).read_text()


@pytest.mark.slow
def test_the_op_does_not_run_the_winner_outside_the_domain(exported):
    nothing = replace(of_the_clamp(), conditions=[Condition("clamp_", 0, "rank", [9])])
    export = exported(CLAMP, FASTER_CLAMP, Judged(nothing))
    assert "wrong_as_op" in export.codes  # Its own check finds that the winner did not run.


@pytest.mark.slow
def test_a_patch_that_lets_other_calls_through_is_withheld(exported, monkeypatch):
    monkeypatch.setattr(guards, "domain_tests", lambda *_: ["True"])
    monkeypatch.setattr(bundle.Bundle, "_add_module", lambda *_: None)
    export = exported(CLAMP, FASTER_CLAMP, Judged(of_the_clamp()))
    assert (export.patch, [check.check for check in export.patch_faults]) == (None, ["outside"])


@pytest.mark.slow
def test_a_stored_winner_that_todays_judge_refuses_is_not_exported(judges, tmp_path):
    case = ROOT / "tests/own_code/int64_offsets"
    task = read_task(f"{case / 'ops.py'}:fn", case / "try_it.py")
    judge = judges.open(task, Settings.of({"sandbox": sandbox_kind()}))
    judge.close()
    run = finished_run(tmp_path / "run", judge.task, (case / "wrong.py").read_text())
    with pytest.raises(UsageError, match="offset_overflow"):
        export_run(run, None, {"sandbox": sandbox_kind()}, print, judges)
    assert not (run / "export").exists()


@pytest.mark.slow
def test_a_shape_that_the_original_cannot_take_is_not_called_or_recorded(judges, tmp_path):
    start = "def f(x):\n    assert len(x) % 2 == 0\n    return x * 2\n"
    task_source = """import torch
reference, LIBRARY_CALLS = "original.py", True
BENCH, CHECK = [{"n": 64}], [{"n": 3}, {"n": 8}]
def make_inputs(n):
    return {"function": "f", "args": {"x": torch.randn(n)}}
"""
    task = TaskSources(name="f", files={"task.py": task_source, "original.py": start}, start=start)
    run = finished_run(tmp_path / "run", task, start)
    export = export_run(run, None, {"sandbox": sandbox_kind()}, print, judges)
    text = Path(export.folder, export.module).read_text()
    assert ("torch.float32, (8,)" in text, "torch.float32, (3,)" in text) == (True, False)
