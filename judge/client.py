"""The judge as the rest of flopsmith sees it: source text in, verdicts out."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Self

from flopsmith.formats.registry import format_of
from flopsmith.formats.task import ORIGINAL, TaskSources
from flopsmith.judge import speed as speeds
from flopsmith.judge.ceilings import stored_ceilings
from flopsmith.judge.coverage import coverage
from flopsmith.judge.interface import KeyedLock
from flopsmith.judge.peers import Peers, shortfall
from flopsmith.judge.pool import Pool
from flopsmith.judge.referees import Referees
from flopsmith.judge.source_checks import precision_warnings, protected_failure, unfit_source
from flopsmith.judge.training import excess_memory, with_steps
from flopsmith.judge.verdict import Speed, Verdict
from flopsmith.profiler.cards import datasheet_ceilings
from flopsmith.profiler.profile import Profile, build_profile
from flopsmith.profiler.roofline import Setup, work_of_the_start
from flopsmith.profiler.units import size_text
from flopsmith.protocol import referee as requests
from flopsmith.protocol.errors import Disturbed, EnvironmentFault, UsageError
from flopsmith.protocol.failures import Failure, Note
from flopsmith.protocol.launches import DryRun
from flopsmith.protocol.machine import Ceilings
from flopsmith.protocol.referee import DEFAULT_TIMEOUT, Evaluation, OpenedTask, QuickTime
from flopsmith.pysource.parsing import is_native
from flopsmith.sandbox.interface import Sandbox

_VARIANT_COMPILE_SECONDS = 20.0
_VARIANT_RUN_SECONDS = 25.0
_BAD_SPILLS = 32
_DIFFERS_FROM_ITSELF = (
    "\nThis file is its own reference, so two calls with the same inputs disagree. Look for "
    "programs that write to one place, a read out of bounds, or autotune configs that differ."
)


class WrongStart(UsageError):
    def __init__(self, task: str, failure: Failure) -> None:
        where = f", line {failure.line}" if failure.line else ""
        super().__init__(
            f"The starting kernel of {task} fails the judge ({failure.kind}{where}): "
            f"{failure.message}\nMend it or the reference: a run needs a correct start."
        )
        self.failure = failure


class SandboxedJudge:
    """The judge of one task, whose referees run in the workers of a `Pool`."""

    def __init__(self, task: TaskSources, referees: Referees, timeout: float) -> None:
        self.task, self._referees, self._timeout = task, referees, timeout
        self.machine, self.card, self.has_gpu = referees.machine, referees.card, referees.on_gpu
        self._own_pool: Pool | None = None
        self._asking, self._peers = KeyedLock(), Peers(referees, timeout)
        self._setup: Setup | None = None
        self._evaluations: dict[tuple[str, str | None], Evaluation] = {}
        self._dry_runs: dict[str, DryRun] = {}
        self._dry_runs_at: dict[int, dict[str, DryRun]] = {}
        """Of one workload alone."""

    @classmethod
    def of(
        cls,
        task: TaskSources,
        pool: Pool,
        target: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> Self:
        """Finds the machine and imports the task. The task is opened on first use."""
        referees = Referees(pool, task, target, timeout)
        try:
            return cls(referees.imported_task(), referees, timeout)
        except BaseException:
            referees.stop()
            raise

    @classmethod
    def alone(
        cls,
        task: TaskSources,
        sandbox: Sandbox,
        target: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> Self:
        """With a pool of its own, which ends when it is closed."""
        with ExitStack() as on_failure:
            judge = cls.of(task, pool := on_failure.enter_context(Pool(sandbox)), target, timeout)
            on_failure.pop_all()
        judge._own_pool = pool
        return judge

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Gives its workers back to the pool, and forgets all verdicts."""
        self._peers.forget()
        self._referees.stop()
        self._evaluations.clear()
        if self._own_pool:
            self._own_pool.close()

    def restart(self) -> None:
        """The next verdict comes from new processes, with new seeds and new hidden shapes."""
        self._peers.forget()
        self._referees.restart()
        self._evaluations.clear()

    @property
    def parallelism(self) -> int:
        return self.machine.parallelism

    @property
    def setup(self) -> Setup:
        """Raises `UsageError` for a bad task, and `WrongStart` in particular."""
        with self._asking.on("setup"):
            self._setup = self._setup or self._set_up()
            return self._setup

    def check(self, source: str, best: str | None = None, thorough: bool = True) -> Verdict:
        """Unless `thorough`, a GPU spends only the plain calls on a kernel that cannot win."""
        best = None if best == self.setup.start_source else best
        evaluation = self._evaluation(source, best if self.has_gpu else None, thorough)
        return self._verdict(source, best, evaluation)

    def check_untimed(self, source: str) -> Evaluation:
        """All the checks of a verdict, and no benchmark."""
        setup = self.setup
        if failure := unfit_source(source):
            return Evaluation(False, failure)
        evaluation = self._evaluate(source, None, thorough=True, timed=False)
        is_an_edit = evaluation.failure is None and evaluation.language != "native"
        failure = protected_failure(self.task, setup, source) if is_an_edit else None
        return Evaluation(False, failure) if failure else evaluation

    def start_peers(self, timed: bool) -> None:
        """Has `torch.compile` begin in the background. If `timed`, `compiled_so_far` will know."""
        timing = requests.Evaluate(self.task.start, None, self._timeout, False, with_peers=True)
        self._peers.start(timing if timed else None)

    def compiled_so_far(self) -> Speed | None:
        """The start against `torch.compile`, if the background has got that far."""
        benchmarks = self._peers.benchmarks
        return speeds.measured_speed(self.setup, benchmarks) if benchmarks else None

    def check_against_peers(
        self, source: str, patience: float, say: Callable[[str], None], tuned: bool = True
    ) -> Verdict:
        """A verdict from processes that have judged no attempt, with `torch.compile` in its
        benchmark. It needs a GPU and a PyTorch reference. `patience` is for its slower settings,
        which begin here only if `tuned`.
        """
        _ = self.setup
        compiles = self._peers.bring_in(patience, say, tuned)
        self._evaluations.clear()
        verdict = self._verdict(source, None, self._evaluate(source, None, True, with_peers=True))
        note = verdict.speed and shortfall(compiles, verdict.speed.over_compiled is not None)
        return verdict.noting(note) if note else verdict

    def missing_compiler(self) -> str | None:
        """What is needed before CUDA or HIP can be built for the card, if anything is."""
        return self._referees.ask(requests.FindMissingCompiler())

    def dry_run(self, source: str) -> DryRun:
        with self._asking.on("dry run", source):
            return self._dry_run_all([source], self._timeout)[0]

    def dry_run_variants(self, sources: Sequence[str], at: int | None = None) -> list[DryRun]:
        return self._dry_run_all(sources, min(self._timeout, _VARIANT_COMPILE_SECONDS), at)

    def profile(self, source: str, counters: bool = False) -> Profile | Failure:
        """`counters` also runs ncu or rocprofv3, which takes some seconds."""
        setup, dry_run = self.setup, self.dry_run(source)
        if not self.has_gpu:
            return dry_run.failure or build_profile(setup, dry_run, None, None)
        best = next((best for known, best in list(self._evaluations) if known == source), None)
        verdict, report = self.check(source, best, thorough=False), None
        if verdict.failure:
            return verdict.failure
        if counters:
            names = sorted({launch.name for launch in dry_run.launches})
            request = requests.ReadCounters(source, names, self._timeout)
            report = self._referees.ask(request, 2 * self._timeout)
        return build_profile(setup, _after_real_calls(dry_run), verdict.speed, report)

    def time_quickly(self, sources: Sequence[str], at: int | None = None) -> list[QuickTime]:
        setup, start = self.setup, self.dry_run(self.setup.start_source)
        if at is not None:
            setup, start = setup.at(at), start.at(at)
        times = [_on_paper(setup, dry_run, start) for dry_run in self.dry_run_variants(sources, at)]
        fit = [s for s, time in zip(sources, times, strict=True) if time.dropped is None]
        if not (self.has_gpu and fit):
            return times
        try:
            request = requests.TimeQuickly(fit, at)
            timed = self._referees.ask(request, _VARIANT_RUN_SECONDS * len(fit))
        except Disturbed:
            timed = [QuickTime(dropped="a variant in its batch took the referee down")] * len(fit)
        measured = dict(zip(fit, timed, strict=True))
        return [measured.get(source, time) for source, time in zip(sources, times, strict=True)]

    def _set_up(self) -> Setup:
        opened = self._referees.open()
        if failure := self._failure_of_the_start(opened):
            raise WrongStart(self.task.name, failure)
        self._dry_runs[self.task.start] = _after_real_calls(opened.dry_run)
        workloads = opened.workloads
        if not opened.has_reference:
            workloads = [
                replace(workload, work=work_of_the_start(workload.work, opened.dry_run.at(index)))
                for index, workload in enumerate(workloads)
            ]
        return Setup(
            task=self.task.name,
            task_source=self.task.files["task.py"],
            start_source=self.task.start,
            workloads=workloads,
            signature=opened.signature,
            tf32=opened.tf32,
            has_reference=opened.has_reference,
            functions=opened.functions,
            library_calls=opened.library_calls,
            preparable=opened.preparable,
            max_memory=self.task.max_memory,
            objective=self.task.objective,
            card=self.card,
            ceilings=self._ceilings() if self.has_gpu else datasheet_ceilings(self.card),
            has_gpu=self.has_gpu,
            torch_version=self.machine.torch,
            triton_version=self.machine.triton,
        )

    def _failure_of_the_start(self, opened: OpenedTask) -> Failure | None:
        failure, on_paper = opened.failure, opened.dry_run.failure
        # On a GPU the real calls decide. Without one, the compiler explains errors best.
        if on_paper and not self.has_gpu and (on_paper.kind == "compile" or not failure):
            if on_paper.kind != "compile" or not opened.functions:
                return on_paper
            remedy = f"\nIf it is not meant for {self.card.target}, give --target."
            return replace(on_paper, message=on_paper.message + remedy)
        is_the_original = self.task.start == self.task.files.get(ORIGINAL)
        if failure and failure.kind == "mismatch" and is_the_original and not opened.has_reference:
            return replace(failure, message=failure.message + _DIFFERS_FROM_ITSELF)
        return failure

    def _evaluation(self, source: str, best: str | None, thorough: bool) -> Evaluation:
        failure = unfit_source(source)
        # A translation is a new file, and only its evaluation shows that it is one.
        if failure is None and not is_native(source):
            failure = protected_failure(self.task, self.setup, source)
        if failure:
            return Evaluation(False, failure)
        with self._asking.on("check", source, best):
            known = self._evaluations.get((source, best))
            if known and not (thorough and any(n.code == "plain_calls_only" for n in known.notes)):
                return known
            self._evaluations[source, best] = found = self._evaluate(source, best, thorough)
            if found.failure is None:
                self._dry_runs[source] = _after_real_calls(found.dry_run)
            return found

    def _evaluate(
        self,
        source: str,
        best: str | None,
        thorough: bool,
        timed: bool = True,
        with_peers: bool = False,
    ) -> Evaluation:
        request = requests.Evaluate(
            source, best, self._timeout, thorough, timed, self.task.objective, with_peers
        )
        try:
            return self._referees.ask(request, 4 * self._timeout)
        except Disturbed as error:
            cause = str(error)[:300]
        # The candidate is blamed only if the same request goes through for the start.
        with suppress(Disturbed):
            if source != self.task.start:
                self._referees.ask(replace(request, source=self.task.start), 4 * self._timeout)
                message = f"it took the judge's other processes down, twice: {cause}"
                return Evaluation(False, Failure.of("took_the_judge_down", message))
        raise EnvironmentFault(
            f"The judge could not finish a verdict, even on the starting kernel: {cause}\n"
            "Check that the GPU has free memory, and run `flopsmith doctor`."
        )

    def _verdict(self, source: str, best: str | None, evaluation: Evaluation) -> Verdict:
        setup, failure = self.setup, evaluation.failure
        if failure is None and evaluation.language != "native":
            failure = protected_failure(self.task, setup, source)
        if failure:
            return Verdict.refusal(failure)
        mine, start = _after_real_calls(evaluation.dry_run), self.dry_run(setup.start_source)
        # A submission has no guard, and so no original to fall back on.
        domain = None if format_of(self.task).submission else evaluation.domain
        verdict = Verdict(
            correct=evaluation.correct,
            accuracy=evaluation.accuracy if evaluation.correct else None,
            language=evaluation.language,
            sanitized=evaluation.sanitized,
            domain=domain if setup.functions else None,
            coverage=[f"{label}: {text}" for label, text in coverage(domain)],
        ).noting(*self.task.notes, *precision_warnings(setup, source, mine), *evaluation.notes)
        verdict = _with_prepared(verdict, mine)
        if self.has_gpu:
            verdict = speeds.with_measured_speed(verdict, setup, evaluation.benchmarks, start, mine)
        else:
            rival = self.dry_run(best) if best else None
            verdict = speeds.with_estimated_speed(verdict, setup, mine, start, rival)
        return with_steps(verdict, setup, evaluation.benchmarks, mine, start)

    def _dry_run_all(
        self, sources: Sequence[str], seconds: float, at: int | None = None
    ) -> list[DryRun]:
        known = self._dry_runs if at is None else self._dry_runs_at.setdefault(at, {})
        found = {s: DryRun(failure=failure) for s in sources if (failure := unfit_source(s))}
        new = [s for s in dict.fromkeys(sources) if s not in found and s not in known]
        if new:
            try:
                request = requests.DryRunKernels(new, seconds, at)
                answers = self._referees.ask(request, seconds * len(new))
            except Disturbed as error:
                answers = [DryRun(failure=Failure.of("took_the_judge_down", str(error)))] * len(new)
            found |= zip(new, answers, strict=True)
            # A time-out may not repeat under another limit.
            known |= {
                source: dry_run
                for source, dry_run in found.items()
                if not (dry_run.failure and dry_run.failure.kind == "timeout")
            }
        return [found.get(source) or known[source] for source in sources]

    def _ceilings(self) -> Ceilings:
        measure = partial(self._referees.ask, requests.MeasureCeilings())
        return stored_ceilings(self.card, self.machine, measure)


def _with_prepared(verdict: Verdict, mine: DryRun) -> Verdict:
    if not mine.prepared:
        return verdict
    most = max(mine.prepared.values(), key=lambda sizes: sizes.made_bytes)
    text = (
        f"Its `prepare` makes {size_text(most.made_bytes)} from {size_text(most.taken_bytes)} of "
        "weights. That is not timed, and stays in memory beside them."
    )
    verdict = verdict.model_copy(update={"prepared_bytes": most.made_bytes})
    return verdict.noting(Note("prepared_weights", text))


def _after_real_calls(dry_run: DryRun) -> DryRun:
    """A kernel that has run is not refuted by a failure on paper."""
    return DryRun(gap=dry_run.failure.message) if dry_run.failure else dry_run


def _on_paper(setup: Setup, dry_run: DryRun, start: DryRun) -> QuickTime:
    if dry_run.failure:
        return QuickTime(dropped=dry_run.failure.message.partition("\n")[0])
    if doubt := speeds.unwritten_output(setup, dry_run, start):
        return QuickTime(dropped=doubt)
    if excess := excess_memory(setup, dry_run, start):
        return QuickTime(dropped=excess)
    spills, allowed = (
        max((launch.spills for launch in one.launches), default=0) for one in (dry_run, start)
    )
    if spills > max(_BAD_SPILLS, allowed):
        return QuickTime(dropped=f"spills {spills} registers")
    times = speeds.estimated_us(setup, dry_run, start)
    if times is None and not setup.has_gpu:
        return QuickTime(dropped=dry_run.gap or "it launches nothing")
    return QuickTime(sum(times) if times else None)
