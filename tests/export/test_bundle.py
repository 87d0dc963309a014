"""What goes into an export, given what its worker reports. The worker is scripted here."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from flopsmith.export import bundle
from flopsmith.graph import exporting
from flopsmith.graph.exporting import export_run
from flopsmith.protocol import export as jobs
from flopsmith.protocol.calls import CallSpec, Entries, Workload
from flopsmith.protocol.codec import Malformed, decode, encode
from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.protocol.export import CheckResult, OpCall, OpSchema, ValueSpec
from flopsmith.protocol.failures import Refused
from flopsmith.protocol.machine import Device, Machine
from flopsmith.protocol.recording import CALLS_FILE, StoredCalls, stamp_of
from flopsmith.sandbox.interface import WorkerLost
from tests.export.finished_runs import CASES, H100, NO_CARD, finished_run, shown, task_in

TASK = task_in(CASES / "axpy")
WINNER = TASK.start.replace("x / 2", "x * 0.5")
FAILS = Refused("runtime", "it raised")
CALL = OpCall(("CHECK", 0), ValueSpec("dict"))
OP = OpSchema([], [], ValueSpec("scalar"), outputs=0, can_fall_back=True, calls=[CALL])
REPORT = jobs.OpReport(
    jobs.WinnerTrace(["run"], ["run"], {}),
    module=None,
    has_reference=True,
    tf32=False,
    functions=[jobs.FunctionSchema("run", ops=[OP])],
)
NO_GRADIENTS = jobs.GradientReport({"run": jobs.FunctionGradients(is_differentiable=False)})
PASSES = [CheckResult("values")]


def raised(check):
    return CheckResult(check, "it raised")


def wrong(check):
    return CheckResult(check, "off by one", is_wrong=True)


class ScriptedPool:
    """Judges, pool and worker in one. It has a list of replies by job, and refuses other jobs."""

    def __init__(self, on_gpu=False, **replies):
        gpu = Device("NVIDIA H100", "sm_90", 132, 0, 0, 0) if on_gpu else None
        self.machine = Machine(gpu, [], "2.11.0+cu130", "3.6.0", 1)
        self.replies, self.jobs, self.is_taken = replies, [], False

    def pool(self, settings):
        return self

    def require_isolation(self, settings):
        pass

    def take(self, place):
        self.is_taken = True
        return self

    def put_back(self, connection):
        self.is_taken = False

    def ask(self, job, seconds):
        self.jobs.append(job)
        reply = (self.replies.get(type(job).__name__) or [FAILS]).pop(0)
        if isinstance(reply, Exception):
            raise reply
        return reply


@pytest.fixture(autouse=True)
def _passes_the_judge(monkeypatch):
    monkeypatch.setattr(exporting, "judge_again", lambda *_: bundle.Judged())


@pytest.fixture
def export_with(tmp_path, monkeypatch):
    """The text of the module is only whether it is a `triton_op`."""
    writer = SimpleNamespace(ops=[], source=lambda about, machines, traceable: str(traceable))
    monkeypatch.setattr(bundle, "ModuleWriter", lambda *_: writer)
    monkeypatch.setattr(bundle, "pytest_source", lambda *_: "")

    def export_with(pool, winner=TASK.start, device=NO_CARD):
        run = finished_run(tmp_path / "run", TASK, winner, device)
        return export_run(run, None, {}, print, pool)

    return export_with


def checked(*rounds, on_gpu=True, trace=None):
    traces = [[trace or CheckResult("trace")]]
    return ScriptedPool(on_gpu, DescribeOps=[REPORT], CheckModule=[*rounds], TraceModule=traces)


def is_triton_op(export):
    return Path(export.folder, export.module).read_text() == "True"


@pytest.mark.parametrize("is_faster", [False, True])
def test_there_is_a_patch_only_if_something_was_faster(tmp_path, is_faster):
    run = finished_run(tmp_path / "run", TASK, WINNER)
    result = (run / "result.json").read_text()
    (run / "result.json").write_text(result if is_faster else result.replace(":1.5,", ":1.0,"))
    export = export_run(run, None, {}, print, ScriptedPool())
    assert (run / "export" / "axpy.patch").exists() == is_faster
    assert ("Nothing beat the start" in shown(export)) != is_faster
    assert "cannot_run" in export.codes


@pytest.mark.parametrize("check", ["compiles", "fallback", "cuda_graph"])
def test_any_wrong_number_withholds_the_module(export_with, check):
    export = export_with(checked([wrong(check)], on_gpu=False))
    assert (export.module, export.codes) == (None, ["wrong_as_op"])
    assert "off by one" in export.no_module


@pytest.mark.parametrize("check", ["compiles", "fallback", "cuda_graph"])
def test_a_check_that_only_raises_is_listed(export_with, check):
    export = export_with(checked([raised(check)], on_gpu=False))
    assert is_triton_op(export)
    assert raised(check) in export.checks


@pytest.mark.parametrize("first", [wrong("compiles"), raised("compiles"), raised("opcheck")])
def test_a_triton_op_that_the_compiler_fails_on_becomes_a_custom_op(export_with, first):
    export = export_with(pool := checked([first], PASSES))
    assert [job.source for job in pool.jobs[2:]] == ["True", "False"]
    assert (is_triton_op(export), export.checks, export.codes) == (False, PASSES, ["custom_op"])


def test_so_does_one_that_cannot_be_traced_without_a_gpu(export_with):
    export = export_with(checked(PASSES, on_gpu=False, trace=raised("trace")))
    assert (is_triton_op(export), export.checks, export.codes) == (False, PASSES, ["custom_op"])


@pytest.mark.parametrize(
    "rounds",
    [
        ([wrong("compiles")], [raised("opcheck")]),
        ([raised("compiles")], [wrong("compiles")]),
        ([wrong("compiles"), wrong("gradients")], PASSES),
    ],
    ids=["it must then pass as a custom_op", "there is no third round", "the compiler is not why"],
)
def test_no_op_that_compiled_to_wrong_numbers_is_kept(export_with, rounds):
    export = export_with(checked(*rounds))
    assert (export.module, export.codes) == (None, ["wrong_as_op"])


def test_the_machine_of_both_the_run_and_the_export_is_recorded_once(export_with):
    (machine,) = export_with(checked(PASSES), device=H100).verified
    assert (machine.torch, machine.by) == ("2.11.0", ["run", "export"])


@pytest.mark.parametrize(
    ("device", "on_gpu", "expected"),
    [(NO_CARD, False, True), (H100, True, True), (H100, False, False)],
)
def test_example_calls_from_a_gpu_are_not_interpreted(export_with, device, on_gpu, expected):
    pool = ScriptedPool(on_gpu, DescribeGradients=[NO_GRADIENTS], CheckPatch=[PASSES])
    assert export_with(pool, WINNER, device).patch_checks == PASSES
    assert pool.jobs[-1].with_example_calls == expected


def test_a_patch_whose_check_cannot_run_is_withheld(export_with):
    export = export_with(ScriptedPool(DescribeGradients=[NO_GRADIENTS]), WINNER)
    assert (export.patch, [fault.check for fault in export.patch_faults]) == (None, ["values"])


def test_a_lost_worker_is_the_machines_fault(export_with, tmp_path):
    pool = ScriptedPool(FindStores=[WorkerLost("The worker ended.")])
    with pytest.raises(EnvironmentFault, match="flopsmith doctor"):
        export_with(pool)
    assert not pool.is_taken
    assert not (tmp_path / "run" / "export").exists()


@pytest.mark.parametrize(
    ("is_stored", "guarded"), [(True, ["affine"]), (False, ["Layer", "affine"])]
)
def test_a_task_that_cannot_run_is_known_by_its_stored_calls(tmp_path, is_stored, guarded):
    task = task_in(CASES / "trained")
    spec = CallSpec("affine", (), Entries(), Entries(), None, None, False, ())
    stored = StoredCalls({"f": [Workload(spec, {}, [])]}, stamp_of(task.files["task.py"]))
    task.files |= {CALLS_FILE: json.dumps(encode(stored))} if is_stored else {}
    run = finished_run(tmp_path / "run", task, task.start.replace("x * x", "x**2"))
    assert sorted(export_run(run, None, {}, print, ScriptedPool()).patch_gradients) == guarded


def test_an_op_is_not_sampled_on_rare_values():
    """`opcheck` takes a NaN for an error, and a mask value would widen the tolerance."""
    calls = [replace(CALL, at=("CHECK", index), is_rare=index == 1) for index in range(3)]
    function = jobs.FunctionSchema(
        "f", ops=[replace(OP, calls=calls), replace(OP, calls=calls[:2])]
    )
    assert replace(REPORT, functions=[function]).samples == [("CHECK", 2), ("CHECK", 0)]


@pytest.mark.parametrize(
    ("value", "field", "text"),
    [
        (ValueSpec("dtype"), "dtype", "float16; raise SystemExit"),
        (jobs.ParameterSpec("x", 1, None), "name", "x=exit()"),
        (jobs.FunctionSchema("f"), "name", "lambda"),
        (REPORT, "module", "../../outside"),
        (REPORT.winner, "called", ["f()"]),
        (NO_GRADIENTS.functions["run"], "renamed_weights", {"w": "w; exit()"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_name_from_a_runner_cannot_be_code(value, field, text):
    assert decode(type(value), encode(value)) == value
    with pytest.raises(Malformed):
        decode(type(value), encode(value) | {field: text})
