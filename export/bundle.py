"""Decides what an export holds: the patch, the module and its test, and the notes on them."""

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from flopsmith.export.branches import fast_lines
from flopsmith.export.guards import PatchPlan, plans_for
from flopsmith.export.module import ModuleWriter, identifier, pytest_source
from flopsmith.export.outcome import INTERPRETER, Export, NoModule, VerifiedMachine
from flopsmith.export.patch import Patch, make_patch
from flopsmith.export.prepared import prepares, self_preparing
from flopsmith.formats.task import TaskSources
from flopsmith.judge.pool import Connection
from flopsmith.judge.referees import DEFAULT_TARGET
from flopsmith.profiler.cards import card_for_target
from flopsmith.protocol import export as jobs
from flopsmith.protocol.domain import Domain
from flopsmith.protocol.errors import Disturbed, EnvironmentFault, UsageError
from flopsmith.protocol.export import CheckResult, GradientReport, OpReport
from flopsmith.protocol.failures import Refused
from flopsmith.protocol.machine import Card
from flopsmith.protocol.recording import stored_workloads
from flopsmith.pysource.parsing import parse_python
from flopsmith.pysource.statements import File, names_bound
from flopsmith.report.result import Result
from flopsmith.sandbox.interface import WorkerLost

_Value = TypeVar("_Value")

_COMPILER_CHECKS = ("opcheck", "compiles", "trace")


@dataclass(frozen=True)
class Judged:
    """What the judge says of the winner at the time of the export."""

    domain: Domain | None = None
    dropped: list[jobs.ListedShape] = field(default_factory=list)
    not_judged: str | None = None
    """Why it could not be judged here. The domain is then the run's."""


class Bundle:
    """One export in the making. All that needs torch is asked of the worker on `connection`."""

    def __init__(
        self,
        task: TaskSources,
        result: Result,
        winner: str,
        was_judged: bool,
        judged: Judged,
        connection: Connection,
        seconds: float,
    ) -> None:
        """`was_judged` is false if the winner has been edited since the run."""
        self._task, self._result, self._winner = task, result, winner
        self._prepares = prepares(task, winner)
        self._was_judged, self._connection = was_judged, connection
        self._on_gpu = connection.machine.device is not None
        card, self._domain = card_of_the_run(result), judged.domain or Domain()
        self._setup = jobs.ExportSetup(task.files, card, self._on_gpu, seconds, judged.dropped)
        self._name = identifier(task.name)
        self._report: OpReport | None = None
        self.export = Export.of(task, result, winner, was_judged, judged.not_judged)
        self.export.domain = judged.domain
        self.files: dict[str, bytes] = {}

    def build(self, working: Callable[[str], None]) -> None:
        """Fills `export` and `files`. `working` is told of each step."""
        working("running the winner and the original")
        task = self._task
        self._task = task.model_copy(update={"start": self_preparing(task, task.start)})
        self._winner = self_preparing(task, self._winner)
        try:
            self._report = self._describe_ops()
            working("checking the module")
            self._add_module(self._report)
        except NoModule as reason:
            self.export.no_module = str(reason).rstrip(".")
            self.export.codes.append(reason.code)
        if self.export.improved:
            working("checking the patched file")
            self._add_patch()

    def _ask(self, job: jobs.ExportJob[_Value]) -> _Value:
        """Raises `Refused` if the task or the code that is exported fails."""
        try:
            return self._connection.ask(job, self._setup.seconds)
        except (WorkerLost, Disturbed) as error:
            raise EnvironmentFault(f"{error}\nRun `flopsmith doctor` to find the cause.") from error

    # ---- The module ----

    def _describe_ops(self) -> OpReport:
        try:
            stores = self._ask(jobs.FindStores(self._setup, self._task.start))
        except Refused:  # The real calls still show what they change.
            stores = []
        try:
            return self._ask(jobs.DescribeOps(self._setup, self._task.start, self._winner, stores))
        except Refused as refusal:
            raise NoModule("cannot_run", f"its calls fail here: {refusal}") from None

    def _add_module(self, report: OpReport) -> None:
        if self._result.best.verdict.language != "triton":
            reason = "the winner is CUDA or HIP, which needs a compiler beside torch"
            raise NoModule("not_an_op", reason)
        if report.unsupported:
            raise NoModule("not_an_op", report.unsupported)
        export, task = self.export, self._task
        writer, machines = ModuleWriter(task, self._winner, report, self._domain), self._machines()
        export.checks, is_traceable = self._choose_kind_of_op(
            lambda is_traceable: self._check(writer.source([], machines, is_traceable), report)
        )
        export.module, export.test = f"{self._name}_op.py", f"test_{self._name}_op.py"
        export.functions, export.ops = [function.name for function in report.functions], writer.ops
        export.gradients = {
            f.name: "winner" if any(op.trains for op in f.ops) else f.ops[0].gradients
            for f in report.functions
        }
        export.verified = machines
        if left_out := ", ".join(report.left_out):
            export.note("left_out_shapes", f"With no GPU the module leaves out {left_out}.")
        for reason in report.ranges_left_out:
            text = f"The module runs the winner only at the timed sizes of {reason}."
            export.note("left_out_shapes", text)
        export.ranges = [r.sizes for op in report.ops for r in op.ranges.values()]
        about = [
            f"{task.name} as a PyTorch op, exported by flopsmith. {export.gain}",
            f"Call {', '.join(export.functions)} as you would the original.",
            *(f"{label}: {text}" for label, text in export.about_the_module()),
        ]
        own = {jobs.place_in_project(report.module): task.start} if report.module else {}
        texts = {
            export.module: writer.source(about, machines, is_traceable),
            export.test: pytest_source(task, self._winner, report, export.improved),
            **{f"{self._name}_task/{name}": text for name, text in (task.files | own).items()},
        }
        self.files |= {name: text.encode() for name, text in texts.items()}

    def _check(self, source: str, report: OpReport) -> list[CheckResult]:
        shapes = [at for at in report.shapes if self._on_gpu or at[0] == "CHECK"]
        try:
            results = self._ask(
                jobs.CheckModule(
                    self._setup, source, shapes, report.samples, report.ranges, report.trained
                )
            )
        except Refused as refusal:
            raise NoModule("cannot_run", f"it fails as an op: {refusal}") from None
        if self._on_gpu or any(map(_is_fatal, results)):
            return results
        try:
            return results + self._ask(jobs.TraceModule(self._setup, source))
        except Refused as refusal:
            return [*results, CheckResult("trace", f"it cannot be loaded: {refusal}")]

    def _choose_kind_of_op(
        self, check: Callable[[bool], list[CheckResult]]
    ) -> tuple[list[CheckResult], bool]:
        """The results, and whether it is a `triton_op`. Raises `NoModule` for a wrong number.

        It is a `custom_op`, called whole, if that passes more of the compiler's checks.
        """
        if self._prepares:  # A compiler that followed the winner would prepare in every call.
            whole = check(False)
            _require_none([result for result in whole if _is_fatal(result)])
            return whole, False
        traced = check(True)
        # On a GPU, a `triton_op` that compiles to wrong numbers gets its chance as a `custom_op`.
        miscompiled = [r for r in traced if self._on_gpu and r.check == "compiles" and r.is_wrong]
        _require_none([r for r in traced if _is_fatal(r) and r not in miscompiled])
        if not (untraced := _compiler_failures(traced)):
            return traced, True
        # The interpreter has called it whole already.
        whole = check(False) if self._on_gpu else [r for r in traced if r.check != "trace"]
        _require_none([result for result in whole if _is_fatal(result)])
        _require_none(_compiler_failures(whole) if miscompiled else [])
        if len(_compiler_failures(whole)) >= len(untraced):
            return traced, True
        self.export.note(
            "custom_op",
            "The compiler cannot follow the winner's host code, so it is a `custom_op`, "
            f"called whole, and no `triton_op`: {untraced[0].problem}",
        )
        if any(result.problem for result in whole):
            text = "Called whole, the op still fails the checks that are listed."
            self.export.note("fails_as_custom_op", text)
        return whole, False

    def _machines(self) -> list[VerifiedMachine]:
        """The machine of the export, after that of the run if it had a GPU."""
        found, device = self._connection.machine, self._result.device
        name = found.device.name if found.device else INTERPRETER
        here = VerifiedMachine.of(name, found.torch, found.triton, by="export")
        if not (device.present and self._was_judged):
            return [here]
        judged = VerifiedMachine.of(device.name, device.torch, device.triton, by="run")
        is_here = str(judged) == str(here)
        return [here.model_copy(update={"by": ["run", "export"]})] if is_here else [judged, here]

    # ---- The patch ----

    def _add_patch(self) -> None:
        """Takes the first way to patch the file that passes its checks. If none does, no patch."""
        export, task, trace = self.export, self._task, self._report and self._report.winner
        called = set(trace.called) if trace else _called_functions(task)
        try:
            gradients = self._ask(jobs.DescribeGradients(self._setup, task.start, self._winner))
        except Refused as refusal:
            gradients, export.patch_unchecked = None, f"its calls fail here: {refusal}".rstrip(".")
        tried = set()
        for plan in plans_for(sorted(called), gradients, self._domain):
            patch = make_patch(task, self._winner, called, trace.entered if trace else None, plan)
            if not patch.data:
                return
            if (attempt := (patch.patched, *plan.gradients.values())) in tried:
                continue
            tried.add(attempt)
            export.patch_checks = self._check_patch(patch, plan, called) if gradients else []
            if not export.patch_faults:
                self._take(patch, plan, gradients)
                return

    def _check_patch(self, patch: Patch, plan: PatchPlan, called: set[str]) -> list[CheckResult]:
        # A run on a GPU keeps the example's own sizes, which the interpreter could not finish.
        with_example_calls = self._on_gpu or not self._result.device.present
        heads = {function: function.partition(".")[0] for function in called}
        job = jobs.CheckPatch(
            self._setup,
            self._task.start,
            self._winner,
            patch.patched,
            plan.gradients,
            patch.runs_winner,
            with_example_calls,
            self._domain,
            {f: fast_lines(patch.patched, {*heads.values()} - {head}) for f, head in heads.items()},
        )
        try:
            return self._ask(job)
        except Refused as refusal:
            return [CheckResult("values", f"it cannot be run: {refusal}")]

    def _take(self, patch: Patch, plan: PatchPlan, gradients: GradientReport | None) -> None:
        export, best = self.export, self._result.best
        export.patch, export.patch_gradients = f"{self._name}.patch", patch.gradients
        self.files[export.patch] = patch.data
        for note in patch.notes:
            export.note(note.code, note.text)
        export.notes += best.verdict.warnings
        for name, function in gradients.functions.items() if gradients else ():
            if function.only_mode is not None:
                mode = "in training mode" if function.only_mode else "after `.eval()`"
                text = f"The patched `{name}` runs the winner only {mode}, as judged."
                export.note("judged_mode", text)
        if plan.refuses_double_backward:
            text = "The winner's backward raises under `create_graph=True`."
            export.note("no_double_backward", text)
        if self._task.origin and patch.has_guard:
            export.note(
                "do_not_copy",
                f"Do not copy {best.file} over {export.patched_file}: only the patch keeps your "
                "code for the calls and gradients that were not checked.",
            )


def _is_fatal(result: CheckResult) -> bool:
    return bool(result.problem) and (result.is_wrong or result.check == "values")


def _compiler_failures(results: list[CheckResult]) -> list[CheckResult]:
    return [result for result in results if result.problem and result.check in _COMPILER_CHECKS]


def _require_none(failures: list[CheckResult]) -> None:
    for failure in failures:
        subjects = {"compiles": "compiled form", "cuda_graph": "CUDA graph"}
        subject = subjects.get(failure.check, failure.check)
        reason = f"as an op it fails the check of its {subject}: {failure.problem}"
        raise NoModule("wrong_as_op", reason)


def card_of_the_run(result: Result) -> Card:
    target = result.device.target
    try:
        return card_for_target(target)
    except UsageError:  # The run had a card that is not in the table.
        return card_for_target("sm_90" if "sm_" in target else DEFAULT_TARGET)


def _called_functions(task: TaskSources) -> set[str]:
    """The functions that a task calls, found without running it."""
    if stored := stored_workloads(task.files):
        return {workloads[0].spec.function for workloads in stored.values()}
    # A task.py that someone wrote or edited has no stored calls, and names them in strings.
    defined = names_bound(statement for statement in File.of(task.start).body if statement.name)
    nodes = ast.walk(parse_python(task.files["task.py"]))
    strings = {str(node.value) for node in nodes if isinstance(node, ast.Constant)}
    named = {text.partition(".")[0] for text in strings} & defined
    return named or defined & {"run", "ModelNew"} or defined
