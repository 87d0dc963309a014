"""A run in progress: what its nodes need but a checkpoint cannot hold."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from flopsmith.agents.attempt import Agent, Attempt
from flopsmith.formats.task import TaskSources, recorded_calls
from flopsmith.graph.budget import RunBudget
from flopsmith.graph.judges import Judges
from flopsmith.graph.run_models import Models
from flopsmith.judge.interface import TaskJudge
from flopsmith.judge.verdict import Verdict
from flopsmith.profiler.profile import Profile
from flopsmith.protocol.errors import FlopsmithError
from flopsmith.protocol.sandbox import Isolation
from flopsmith.report.result import RunDevice
from flopsmith.store import trust
from flopsmith.store.events import Events, Listener, traced
from flopsmith.store.journal import Journal, JournalledJudge, Key
from flopsmith.store.page import PageWriter
from flopsmith.store.replies import all_replies, involves_model_code
from flopsmith.store.run_folder import ATTEMPTS, BEST, RunFolder, damaged, given_kernel
from flopsmith.tuner.by_workload import tune_workloads
from flopsmith.tuner.tune import Effort, Tuning, replaces

_SCALE_OF_EFFORT = {"quick": 0.5, "normal": 1, "thorough": 3}


@dataclass(frozen=True)
class JudgedKernel:
    """An attempt's kernel, or as number 0 the starting one, tuned if that has paid."""

    id: int
    source: str
    verdict: Verdict
    tuning: str | None = None
    """What a search that was no part of an attempt changed in it."""


class Run:
    """A run's folder, judge, models and attempts. `new_run` and `stored_run` open and close it."""

    def __init__(
        self, models: Models, folder: RunFolder, judge: TaskJudge, listener: Listener | None
    ) -> None:
        self.models, self.settings, self.folder = models, models.settings, folder
        self.manifest, self.task_judge, self.device = folder.manifest, judge, RunDevice.of(judge)
        self.hints, self.given_kernel = self.settings.hints, given_kernel(folder.path)
        self.events = Events(folder.path, listener)
        self.budget = RunBudget(self.settings, self.events, self.manifest.seconds)
        self.page = PageWriter(folder.path, self.events.notice)
        self.journal = Journal(folder, self.device, self.settings.timeout)
        # Counters take seconds to read, and only a model that is still to answer can use them.
        reads_counters = not (models.is_builtin or models.replayed)
        self.judge = JournalledJudge(self.journal, judge, reads_counters)
        self._attempts = {attempt.id: attempt for attempt in folder.load_all(ATTEMPTS, Attempt)}
        self._lock = threading.Lock()

    def all_attempts(self) -> list[Attempt]:
        with self._lock:
            return [self._attempts[number] for number in sorted(self._attempts)]

    def attempts(self, agent: Agent = "optimizer", before: int | None = None) -> list[Attempt]:
        """One agent's, in order. `before` is a round."""
        own = (attempt for attempt in self.all_attempts() if attempt.agent == agent)
        return [attempt for attempt in own if before is None or attempt.round < before]

    def attempt(self, number: int) -> Attempt:
        if number not in self._attempts:
            raise damaged(self.folder.path / f"{ATTEMPTS}/{number:03}.json", "it is missing")
        return self._attempts[number]

    def record(self, attempt: Attempt) -> None:
        self.folder.store(f"{ATTEMPTS}/{attempt.id:03}.json", attempt)
        with self._lock:
            self._attempts[attempt.id] = attempt

    def start(self) -> JudgedKernel:
        """The starting kernel as it was given. Every speedup is over this one."""
        return JudgedKernel(0, self.manifest.task.start, self.judge.check(self.manifest.task.start))

    def kernel(self, number: int) -> JudgedKernel:
        if number == 0:
            return self._tuned_start() or self.start()
        attempt = self.attempt(number)
        assert attempt.file
        return JudgedKernel(number, self.folder.read(attempt.file), attempt.verdict)

    def best(self, before: int | None = None) -> JudgedKernel:
        """The optimizer's best kernel: now, or before the given round."""
        promoted = (attempt.id for attempt in self.attempts(before=before) if attempt.promoted)
        return self.kernel(max(promoted, default=0))

    def judge_for(self, agent: Agent, round_: int | None = None) -> JournalledJudge:
        """The judge of an agent's round, which times each kernel against the one to beat."""
        if agent == "translator":  # By then `best.py` is the confirmed winner.
            return self.judge.for_translations_of(self.folder.read(BEST))
        return self.judge.against(self.best(round_).source)

    def promote(self, round_: int) -> Attempt | None:
        """Makes the round's fastest kernel the best, if it beats the last. Returns it if new."""
        siblings = [attempt for attempt in self.attempts() if attempt.round == round_]
        winners = [attempt for attempt in siblings if attempt.verdict.beats_best]
        winner = max(winners, key=lambda attempt: attempt.verdict.gain, default=None)
        for attempt in siblings:
            if attempt.promoted != (attempt is winner):
                self.record(attempt.model_copy(update={"promoted": attempt is winner}))
        return winner if winner and not winner.promoted else None

    def profile(self, kernel: JudgedKernel) -> Profile | None:
        """None for a kernel that is not known to be correct, or that cannot be profiled."""
        if not kernel.verdict.correct:
            return None
        # The first prompt does not wait for counters, and only the best kernel is built on.
        profile = self.judge.profile(kernel.source, kernel.id != 0 and kernel.verdict.beats_best)
        if not isinstance(profile, Profile):
            return None
        trials = search.trials if (search := self.last_search(kernel.source)) else []
        if sum(trial.basis == "measured" and not trial.dropped for trial in trials) > 1:
            # A search begins with large tiles, and its times outrank the estimate.
            profile.findings = [one for one in profile.findings if one.bottleneck != "small_tiles"]
        return profile

    def search(self, source: str, effort: Effort, best: str) -> Tuning:
        """Searches a kernel's parameters, unless that has been done or the time is spent."""

        def search() -> Tuning:
            earlier = self.last_search(source)
            tuning = tune_workloads(
                self.judge.against(best),
                source,
                effort,
                lambda text: self.events.working(f"tuner: {text}"),
                scale=_SCALE_OF_EFFORT[self.settings.effort],
                known=earlier.trials if earlier else (),
            )
            if tuning.source:
                self.journal.once("origin", [tuning.source], Tuning, lambda: tuning)
            found = tuning.model_dump(mode="json", exclude={"source"})
            self.events.send("tuned", search=effort, **found)
            if tuning.cut_short and effort == "thorough":
                text = f"The parameter search ran out of time after {len(tuning.trials)} configs."
                remedy = " --effort thorough gives it longer."
                self.events.notice(text + remedy * (self.settings.effort != "thorough"))
            return tuning

        if spent := self.budget.out_of_time():
            return self.earlier_search(source, effort) or Tuning(summary=spent)
        inputs, key = {"kernel": source, "effort": effort}, self._search_key(source, effort)
        return self.journal.once("tune", key, Tuning, lambda: traced("tuner", inputs, search))

    def earlier_search(self, source: str, effort: Effort) -> Tuning | None:
        return self.journal.recall("tune", self._search_key(source, effort), Tuning)

    def last_search(self, source: str) -> Tuning | None:
        """A search that began with this kernel, or else the one that ended in it."""
        return (
            self.earlier_search(source, "thorough")
            or self.earlier_search(source, "brief")
            or self.journal.recall("origin", [source], Tuning)
        )

    def _search_key(self, source: str, effort: Effort) -> Key:
        # Rounds are built on a brief search, so only a thorough one is redone at a new --effort.
        return [source, effort, *([self.settings.effort] if effort == "thorough" else [])]

    def _tuned_start(self) -> JudgedKernel | None:
        start = self.manifest.task.start
        tuning = self.earlier_search(start, "brief")
        if tuning is None or tuning.source is None:
            return None
        tuned = JudgedKernel(0, tuning.source, self.judge.check(tuning.source), tuning.summary)
        return tuned if replaces(tuned.verdict, start) else None


@contextmanager
def new_run(
    task: TaskSources,
    models: Models,
    judges: Judges,
    make_folder: Callable[[TaskSources], RunFolder],
    listener: Listener | None = None,
) -> Iterator[Run]:
    """Imports the task, and goes on with the same judge. A run that fails early leaves nothing."""
    models.require_replies_for(task)
    if not models.is_builtin:
        judges.require_isolation(models.settings)
    with (
        closing(judges.open(task, models.settings)) as judge,
        closing(make_folder(judge.task)) as folder,
    ):
        try:
            run = Run(models, folder, judge, listener)
            with _in_progress(run, judges.isolation(models.settings)):
                yield run
        except FlopsmithError:
            folder.discard_if_unused()
            raise


@contextmanager
def stored_run(
    folder: RunFolder, models: Models, judges: Judges, listener: Listener | None = None
) -> Iterator[Run]:
    """Goes on with the run in a folder that the caller holds open."""
    if involves_model_code(models.name, folder.path) or not folder.ownership.is_own:
        judges.require_isolation(models.settings)
    with closing(judges.open(folder.manifest.task, models.settings)) as judge:
        run = Run(models, folder, judge, listener)
        with _in_progress(run, judges.isolation(models.settings)):
            yield run


@contextmanager
def _in_progress(run: Run, isolation: Isolation) -> Iterator[None]:
    """Stores the settings, announces the run, and at the end brings its page up to date."""
    folder, stored = run.folder, run.models.stored()
    # Only now are new settings known to work, so a mistyped flag does not stay with the run.
    trust.note_choices(folder.ownership.receipts, stored, run.models.unchosen)
    folder.amend(settings=stored)
    folder.sweep()
    run.events.send(
        "started",
        task=run.manifest.task.name,
        model=run.models.name,
        device=str(run.device),
        sandbox=str(isolation),
        gaps=list(isolation.gaps),
        calls=recorded_calls(run.manifest.task),
        attempts=len(run.all_attempts()),
    )
    if run.hints and (run.models.is_builtin or run.models.replayed):
        run.events.notice(f"No model reads the hints, because --model is {run.models.name}.")
    for text in run.models.notices():
        run.events.notice(text)
    if (fault := folder.ownership.receipts.fault) and trust.needs_receipts(stored):
        run.events.notice(
            f"{fault}, so a resume will ask you to confirm this run's settings. "
            "Set XDG_STATE_HOME to a folder that you can write."
        )
    run.budget.charge(*all_replies(folder.path))
    try:
        yield
    finally:
        run.page.flush()
