"""One candidate's way through the referee: compiled, checked and, on a GPU, timed."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import replace

from flopsmith.protocol import runner as requests
from flopsmith.protocol.domain import Domain
from flopsmith.protocol.failures import FailureKind, Note, Refused
from flopsmith.protocol.launches import DryRun
from flopsmith.protocol.measurements import BEST, CANDIDATE, START, Benchmark, StepReport
from flopsmith.protocol.referee import Accuracy, Evaluate, Evaluation, Language
from flopsmith.worker.referee.benchmark import Timing
from flopsmith.worker.referee.boundaries import boundary_shapes
from flopsmith.worker.referee.checked_call import CheckedCall
from flopsmith.worker.referee.contenders import EagerContender, KernelContender
from flopsmith.worker.referee.correctness import CorrectnessCheck
from flopsmith.worker.referee.differential import Differential
from flopsmith.worker.referee.inputs import Case
from flopsmith.worker.referee.lease import GpuLease
from flopsmith.worker.referee.open_task import OpenTask
from flopsmith.worker.referee.rules import require_launches
from flopsmith.worker.referee.runners import DryRuns, Kernel
from flopsmith.worker.referee.sizes import SizeCheck
from flopsmith.worker.referee.timed_shape import TimedShape
from flopsmith.worker.task import Shape
from flopsmith.worker.timer import Timer
from flopsmith.worker.training import needs_gradients

_SANITIZER_SECONDS = 90
_SANITIZED_BYTES = 3 * 2**29
_ONLY_ON_A_GPU = Note(
    "no_gpu",
    "With no GPU, these were not checked: the values at the BENCH shapes, races within a program, "
    "the rounding of the card's own instructions, and every autotune config at every shape.",
)
_PLAIN_CALLS_ONLY = Note(
    "plain_calls_only",
    "It is no faster than the best kernel, so it was not checked on altered inputs.",
)


def compile_ahead(
    dry_runs: DryRuns, task: OpenTask, kernel: Kernel, seconds: float, further: Sequence[Shape] = ()
) -> list[Future[DryRun]]:
    """The first job is the dry run at the BENCH shapes. On a GPU, others compile beside it."""
    benches = [task.outline(case) for case in task.benches]
    jobs = [dry_runs.start(kernel.source, benches, kernel.folder, seconds)]
    if task.device == "cuda":
        started = []
        cases = [*task.benches[:0:-1], *task.checks, *task.hidden, *task.example_calls]
        for case in (*cases, *(Case(shape, "CHECK") for shape in further)):
            if (inputs := [task.outline(case)]) not in started:
                started.append(inputs)
                jobs.append(dry_runs.start(kernel.source, inputs, kernel.folder, seconds, False))
    return jobs


class Evaluator:
    """Answers one `Evaluate` request."""

    def __init__(
        self,
        request: Evaluate,
        candidate: Kernel,
        task: OpenTask,
        dry_runs: DryRuns,
        lease: GpuLease,
        differential: Differential | None,
    ) -> None:
        self._differential, self._domain = differential, Domain()
        self._request, self._candidate, self._task = request, candidate, task
        self._dry_runs, self._lease = dry_runs, lease
        further = boundary_shapes(task, candidate.source) if task.device == "cuda" else []
        self._compiling = compile_ahead(dry_runs, task, candidate, request.seconds, further)
        self._sizes = SizeCheck(task, candidate.source, dry_runs, request.seconds)
        self._check = CorrectnessCheck(task, candidate, request.seconds)
        self._notes = list(task.notes)
        self._benchmarks: list[Benchmark] = []
        self._sanitized = False

    def run(self, rivals: dict[str, Kernel], timer: Timer | None) -> Evaluation:
        """`timer` is the referee's own, if there is a GPU."""
        failure, correct = None, None
        try:
            correct = self._on_gpu(rivals, timer) if timer else self._without_gpu()
            if correct and self._differential and _PLAIN_CALLS_ONLY not in self._notes:
                timed = self._compiling[0].result()
                self._domain, notes = self._differential.check(
                    self._candidate, timed, self._request.seconds
                )
                self._notes += notes
        except Refused as refusal:
            failure, correct = refusal.failure, False
        dry_run, check = self._compiling[0].result(), self._check
        return Evaluation(
            correct,
            failure,
            dry_run,
            self._benchmarks,
            Accuracy(check.error.max_units, check.error.l2_units, check.calls),
            self._language(dry_run),
            self._sanitized,
            list(dict.fromkeys([*self._notes, *check.notes])),
            self._sizes.limiting(self._domain) if failure is None else Domain(),
            self._task.dropped,
        )

    def _on_gpu(self, rivals: dict[str, Kernel], timer: Timer) -> bool:
        self._candidate.prepare()
        wait(self._compiling)
        # The real calls decide, but time that is spent is not granted again.
        _raise_failure(self._compiling[0].result(), only="timeout")
        task, thorough = self._task, self._request.thorough
        with self._lease.held("shared"):
            self._check.make_plain_calls()
            task.rules.enforce_precision(self._compiling[0].result())
            if thorough:
                self._check_the_rest()
            self._sizes.enforce(self._lease)
            if not self._request.timed:
                return True
            shapes = [TimedShape(task.call_at(c), self._check.reports[c]) for c in task.benches]
            reference = task.definition.reference
            eager = EagerContender(reference, timer, self._lease) if reference else None
            timing = Timing(shapes, self._candidate, rivals, eager, self._lease, self._request.goal)
            timing.measure(thorough)
            steps = [self._steps(shape.call, rivals[START]) for shape in shapes]
            if not thorough and timing.beats(BEST):
                self._check_the_rest()
            elif not thorough:
                self._notes.append(_PLAIN_CALLS_ONLY)
        self._benchmarks = [
            replace(shape.result(), steps=found) for shape, found in zip(shapes, steps, strict=True)
        ]
        self._notes += timing.notes
        return True

    def _steps(self, call: CheckedCall, start: Kernel) -> dict[str, StepReport]:
        if not (call.task.mode == "training" and needs_gradients(call.arguments)):
            return {}
        kernels = {CANDIDATE: self._candidate, START: start}
        return {name: KernelContender(k, name == START).step(call) for name, k in kernels.items()}

    def _check_the_rest(self) -> None:
        self._check.make_altered_calls()
        if any(report.native for report in self._check.reports.values()):
            self._sanitize()

    def _sanitize(self) -> None:
        """Runs native code under compute-sanitizer. Triton places its own barriers and memory."""
        task, runner = self._task, self._candidate.runner
        # They go through a file, whose size is limited.
        most = _SANITIZED_BYTES // (task.definition.weight_bytes + 1)
        if not (cases := [*task.checks, *task.hidden][:most]):
            text = f"compute-sanitizer: the weights have over {_SANITIZED_BYTES >> 20} MB."
            self._notes.append(Note("no_sanitizer", text))
            return
        for case in cases:
            runner.stage(case.key, task.call_at(case).arguments)
        runner.extend(2 * _SANITIZER_SECONDS)
        keys = [case.key for case in cases]
        report = runner.ask(requests.Sanitize(self._candidate.source, keys, _SANITIZER_SECONDS))
        if report.failure:
            raise Refused.of(report.failure)
        self._sanitized = report.ran
        if report.gap:
            self._notes.append(Note("no_sanitizer", report.gap))

    def _without_gpu(self) -> bool | None:
        """None for a kernel that compiles but that cannot be run here."""
        self._notes.append(_ONLY_ON_A_GPU)
        correct: bool | None = True
        try:
            self._check.make_plain_calls()
            self._check.make_altered_calls()
        except Refused as refusal:
            # The compiler explains an error better than the interpreter does.
            _raise_failure(self._compiling[0].result(), only="compile")
            text = f"No value is checked until it runs on a GPU. {refusal.message}"
            if self._is_slow_to_interpret(refusal):
                text = (
                    f"Triton's interpreter had time for only {self._check.calls} calls, which "
                    "passed. The rest need a GPU, or a longer --timeout."
                )
            elif not self._task.cannot_run_here(refusal):
                raise
            self._require_compiles_where_it_stopped()
            self._notes, correct = [Note("not_run", text)], None
        _raise_failure(dry_run := self._compiling[0].result())
        self._task.rules.enforce_on_dry_run(dry_run, self._check.on_constants)
        self._task.rules.enforce_precision(dry_run)
        self._sizes.enforce(self._lease)
        if correct and self._check.may_keep_pytorch:
            require_launches(dry_run, len(self._task.benches), bool(self._check.kernels))
        if correct and (unrun := self._never_run(dry_run)):
            text = (
                f"`{unrun}` is launched at the BENCH shapes and in no interpreted call, "
                "so its values are not checked until it runs on a GPU."
            )
            self._notes, correct = [Note("not_run", text)], None
        return correct

    def _is_slow_to_interpret(self, refusal: Refused) -> bool:
        """Whether calls that ended used the time up, at shapes that were chosen for PyTorch."""
        is_spent = self._check.seconds_of_calls > self._request.seconds / 2
        return refusal.kind == "timeout" and self._check.may_keep_pytorch and is_spent

    def _never_run(self, dry_run: DryRun) -> str | None:
        """A kernel that the candidate has added to the user's code for the timed calls alone."""
        original, source = self._task.definition.original, self._candidate.source
        for name in sorted({launch.name for launch in dry_run.launches} - self._check.kernels):
            if original and f"def {name}(" in source and f"def {name}(" not in original.source:
                return name
        return None

    def _require_compiles_where_it_stopped(self) -> None:
        case, kernel, seconds = self._check.case, self._candidate, self._request.seconds
        inputs = [self._task.outline(case)]
        job = self._dry_runs.start(kernel.source, inputs, kernel.folder, seconds, count=False)
        _raise_failure(job.result(), where=f"At {case}")

    def _language(self, dry_run: DryRun) -> Language:
        reports = self._check.reports.values()
        if not (dry_run.native or any(report.native for report in reports)):
            return "triton"
        return "mixed" if any(report.launches for report in reports) else "native"


def _raise_failure(
    dry_run: DryRun, only: FailureKind | None = None, where: str | None = None
) -> None:
    if dry_run.failure and only in (None, dry_run.failure.kind):
        refusal = Refused.of(dry_run.failure)
        if where is None and refusal.kind == "runtime":
            where = "At a BENCH shape"
        raise refusal.during(where) if where else refusal
