"""What users build on. Names may be added here; none may go or change."""

import dataclasses
import inspect
import re
import typing

import pytest
import typer
from pydantic import BaseModel

import flopsmith
from flopsmith.cli.app import COMMANDS
from flopsmith.export.outcome import Export
from flopsmith.judge.doctor import Diagnostic, MachineReport
from flopsmith.judge.verdict import Verdict
from flopsmith.profiler.bottlenecks.finding import Bottleneck
from flopsmith.profiler.profile import Profile
from flopsmith.protocol.failures import FailureKind
from flopsmith.report.acceleration import ModelResult
from flopsmith.report.result import BenchTable, Result
from flopsmith.report.scan import ScanSummary
from flopsmith.store.settings import Settings
from tests.support import machine
from tests.support.model_server import http_error
from tests.support.toy_judge import rewrite

_WHERE = "--target --sandbox --python --timeout"
_TASK = f"--task --example --shape --mode --json {_WHERE}"
_AGENTS = (
    "--model --base-url --evaluator --rounds --patience --max-minutes --max-tokens --max-dollars "
    "--out --resume --reasoning-effort --max-output-tokens"
)
_SEARCH = "--width --tune --no-tune --effort"
FLAGS = {
    "run": f"{_TASK} {_AGENTS} {_SEARCH} --reply --translate --no-translate --hint --kernel"
    " --max-memory --objective --torch-compile",
    "check": f"{_TASK} --kernel --max-memory --objective",
    "profile": f"{_TASK} --kernel",
    "translate": f"{_TASK} {_AGENTS} --kernel --reply --hint",
    "bench": f"--task --suite --json --jobs --replies --objective {_WHERE} {_AGENTS} {_SEARCH}"
    " --setting --setting-seconds --max-regions --rescan --no-rescan",
    "accelerate": f"app --json --jobs --reply --replies {_WHERE} {_AGENTS} {_SEARCH} --hint"
    " --kernel --mode --objective --max-memory --translate --no-translate --torch-compile --setting"
    " --setting-seconds --max-regions --region --rescan --no-rescan",
    "scan": "app --out --region --setting --setting-seconds --target --sandbox --python --json",
    "export": "run --out --sandbox --python --timeout --json",
    "report": "run --json",
    "init": f"folder --out {_TASK}",
    "doctor": "--sandbox --python --model --base-url --reasoning-effort --max-output-tokens --json",
    "mcp": _WHERE,
}
FIELDS = {
    Verdict: """correct failure.kind failure.message failure.line speed.basis speed.speedup
        speed.low speed.high speed.time_us speed.start_us speed.over_best.speedup speed.torch_us
        speed.over_torch.speedup speed.compiled_us speed.over_compiled.speedup speed.host_us
        speed.library_share accuracy.max_units accuracy.l2_units accuracy.calls language sanitized
        speed.workloads.shape speed.workloads.mode speed.workloads.start_us speed.workloads.time_us
        speed.workloads.speedup speed.workloads.low speed.workloads.high warnings unchecked""",
    Result: """format run task model status stopped notes waiting_for starts_from_eager
        device.name device.target device.present device.torch device.triton best.file best.attempt
        best.tuning best.verdict.correct translation.file translation.attempt
        translation.verdict.correct attempts.id attempts.agent attempts.parent attempts.round
        attempts.repairs attempts.route attempts.summary attempts.feedback attempts.rating
        attempts.advised attempts.promoted attempts.file attempts.verdict.correct
        usage.input_tokens usage.output_tokens usage.dollars""",
    Profile: """kernels.name kernels.registers kernels.spills kernels.shared_bytes kernels.occupancy
        launches bytes_moved bytes_needed bound basis time_us floor_us at_floor findings.evidence
        findings.bottleneck findings.technique findings.advice findings.gain findings.line""",
    Export: """improved speed.speedup patch patched_file module test no_module functions ops
        gradients verified.device checks.check checks.problem notes files""",
    ScanSummary: "regions.name regions.calls regions.time_us regions.floor_us regions.task",
    ModelResult: """format app model device.name status stopped waiting_for setting speed.speedup
        speed.low speed.high speed.basis speed.time_us speed.start_us module test regions.name
        regions.id regions.kept regions.run regions.reason times.before_us times.after_us usage""",
    BenchTable: """format model geomean median waiting_for rows.task rows.error rows.speed.speedup
        rows.over_peer rows.floor_us rows.rounds rows.usage rows.seconds""",
    Settings: """model evaluator base_url rounds width patience max_minutes max_tokens max_dollars
        tune effort translate target sandbox python timeout out example shape hint kernel mode
        max_memory""",
}
EVENTS = {
    "started": "task model device sandbox gaps attempts",
    "working": "text",
    "notice": "text",
    "baseline": "verdict",
    "spent": "usage",
    "tuned": "search summary trials cut_short",
    "attempt": "attempt evaluator_fallback",
    "promoted": "attempt",
    "finished": "stopped best speedup basis",
    "error": "message",
}


def paths_in(kind):
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        for name, field in (kind.model_fields | kind.model_computed_fields).items():
            yield name
            yield from (f"{name}.{path}" for path in paths_in(getattr(field, "annotation", None)))
    if dataclasses.is_dataclass(kind):
        yield from (field.name for field in dataclasses.fields(kind))
    for inner in typing.get_args(kind):
        yield from paths_in(inner)


def test_the_package_keeps_its_names():
    names = {"EnvironmentFault", "FlopsmithError", "UsageError", "build_graph", "check", "optimize"}
    assert names <= set(flopsmith.__all__) <= set(vars(flopsmith))


def test_the_functions_keep_their_parameters():
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return ", ".join(str(parameter.replace(annotation=parameter.empty)) for parameter in found)

    functions = [flopsmith.build_graph, flopsmith.optimize, flopsmith.check, flopsmith.export]
    assert {function.__name__: parameters(function) for function in functions} == {
        "build_graph": "model=None, **settings",
        "optimize": "task, model=None, **settings",
        "check": "task, kernel=None, **settings",
        "export": "run, out=None, **settings",
    }
    errors = [flopsmith.UsageError, flopsmith.EnvironmentFault]
    assert [error.exit_code for error in errors if issubclass(error, flopsmith.FlopsmithError)] == [
        2,
        4,
    ]


@pytest.mark.parametrize("name", FLAGS)
def test_each_command_keeps_its_flags(name):
    app = typer.Typer(add_completion=False)
    app.command()(next(function for function in COMMANDS if function.__name__ == name))
    parameters = typer.main.get_command(app).params
    offered = {
        flag for parameter in parameters for flag in (*parameter.opts, *parameter.secondary_opts)
    }
    assert offered == set(FLAGS[name].split())


@pytest.mark.parametrize("kind", FIELDS, ids=lambda kind: kind.__name__)
def test_the_json_keeps_its_fields(kind):
    assert set(FIELDS[kind].split()) - set(paths_in(kind)) == set()


def test_nodes_keep_the_names_that_checkpoints_store():
    names = """baseline optimize tune judge diagnose find_bottleneck push_further settle polish
        confirm translate deliver"""
    assert set(names.split()) <= set(flopsmith.build_graph("builtin").nodes)


def test_doctor_keeps_its_json(toy, monkeypatch):
    found = MachineReport(findings=[Diagnostic(name="torch", status="ok", found="2.13")])
    monkeypatch.setattr("flopsmith.judge.doctor.check_machine", lambda *_: found)
    report = toy.flopsmith("doctor", "--json").result
    assert report["can_run"] is True
    assert {"name", "status", "found", "remedy"} <= set(report["findings"][0])


def test_init_and_report_keep_their_json(toy):
    assert {"folder", "files", "notes"} <= set(toy.flopsmith("init", "mine", "--json").result)
    assert toy.start("--model", "builtin").status == 0
    assert "report" in toy.flopsmith("report", toy.out, "--json").result


def test_events_keep_their_names_and_fields(toy):
    replies = [http_error(401, "bad key"), rewrite(2)]
    assert toy.run(replies, "--rounds", 1, "--tune", "--effort", "quick").status == 4
    assert toy.resume().status == 0
    for name, fields in EVENTS.items():
        assert toy.events(name), name
        assert {"level", "timestamp", *fields.split()} <= set(toy.events(name)[0])


def test_the_docs_list_the_same_events():
    page = (machine.ROOT / "docs/runs.md").read_text(encoding="utf-8")
    table = page.partition("### Events")[2].partition("\n#")[0]
    first_cells = "".join(re.findall(r"^\|[^|]*", table, re.M))
    assert set(re.findall(r"`(\w+)`", first_cells)) == set(EVENTS)


def test_settings_that_would_be_ignored_are_refused():
    with pytest.raises(flopsmith.UsageError, match="no setting 'rounds'"):
        flopsmith.check("softmax", rounds=3)
    with pytest.raises(flopsmith.UsageError, match="no setting 'optimize'"):
        flopsmith.build_graph("builtin", optimize=False)


@pytest.mark.slow
def test_the_version_is_shown():
    assert machine.flopsmith("--version").stdout == f"flopsmith {flopsmith.__version__}\n"


def test_bottlenecks_keep_the_names_that_runs_store():
    names = """unfused passes strided narrow_loads spills idle_matrix_unit small_tiles small_grid
        launch_overhead low_occupancy unpipelined atomics arithmetic"""
    assert set(names.split()) <= set(typing.get_args(Bottleneck))


def test_failures_keep_their_kinds():
    assert (
        " ".join(typing.get_args(FailureKind))
        == "edit syntax compile runtime timeout mismatch rule"
    )
