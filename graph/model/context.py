"""The acceleration of a model in progress: what its nodes need but a checkpoint cannot hold."""

import hashlib
import json
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

from pydantic import BaseModel

from flopsmith.export.model import ModelExport
from flopsmith.graph.budget import RunBudget
from flopsmith.graph.judges import Judges
from flopsmith.graph.model.judge import ModelJudge
from flopsmith.graph.run_models import Models
from flopsmith.protocol.errors import FlopsmithError
from flopsmith.protocol.step import RegionWinner
from flopsmith.report.result import Spend
from flopsmith.report.scan import Scanned
from flopsmith.store.events import Events, Listener, traced
from flopsmith.store.journal import Journal, Key
from flopsmith.store.model_folder import ModelFolder
from flopsmith.store.replies import StoredReply, all_replies
from flopsmith.store.run_folder import MANIFEST, ownership_of
from flopsmith.store.settings import OF_THE_REGIONS, OF_THE_SCAN


class Rescan(BaseModel):
    times: dict[str, float] = {}
    """By region, with a module applied."""
    problem: str | None = None


class Acceleration:
    """A model's folder, judge and budget. `accelerating` opens and closes it."""

    def __init__(
        self,
        folder: ModelFolder,
        models: Models,
        judge: ModelJudge,
        judges: Judges,
        listener: Listener | None,
    ) -> None:
        self.folder, self.plan, self.models = folder, folder.plan, models
        self.settings, self.judge, self.judges = models.settings, judge, judges
        self.model = str(folder.settings["model"]) if folder.replayed else models.name
        self.events = Events(folder.path, listener)
        self.journal = Journal(folder.files, judge.device, self.settings.timeout)
        self.notes: list[str] = []
        self.replies: dict[str, list[str]] = {}
        """Manual ones, by region, that its run is still to be given."""
        self.faults: dict[str, FlopsmithError] = {}
        """By region, those that end the command only once the other regions are done."""
        self.jobs: int | None = None
        """Runs at a time. By default, as many as fit."""
        self.announced: set[str] = set()
        """The regions whose verdict has been sent as an event."""
        self._budget = RunBudget(self.settings, self.events, self.plan.seconds)
        self._saving, self._scanning = threading.Lock(), threading.Lock()
        self._turns = threading.Semaphore(1)
        self._exports: dict[tuple[tuple[str, str], ...], ModelExport] = {}
        self._fault: FlopsmithError | None = None

    @cached_property
    def scan(self) -> Scanned:
        """Of the app as its user wrote it. Every task and every speedup comes from this one."""
        limits = self.settings.model_dump_json(include=set(OF_THE_SCAN))
        wanted = [*self.settings.region, *self.plan.regions, *self.folder.regions_to_replay()]
        return self._scanned([limits], wanted=wanted)

    def scan_with(self, module: str, time_us: float | None) -> Rescan:
        """One that fails costs only its times, and is not tried again.

        `time_us` is the step's in the best setting, if a verdict has it.
        """
        best = self.scan.best

        def rescan() -> Rescan:
            try:
                regions = self._scan(best=best, module=module, time_us=time_us).regions
            except FlopsmithError as error:
                return Rescan(problem=str(error))
            # The numbers in ids shift when inner modules are no longer called.
            place = attrgetter("name", "where", "signature")
            ids = {place(region): region.id for region in self.scan.regions}
            known = (region for region in regions if place(region) in ids)
            return Rescan(times={ids[place(region)]: region.time_us for region in known})

        key: Key = [str(best), module]
        if spent := self._budget.out_of_time():
            return self.journal.recall("rescan", key, Rescan) or Rescan(problem=spent)
        return self.journal.once("rescan", key, Rescan, rescan)

    def task_files(self, region: str) -> dict[str, str] | None:
        """A scan writes the tasks of its first regions only, so one of the rest takes another."""
        if region in self.scan.tasks:
            return self.scan.tasks[region]
        known = {"best": self.scan.best, "time_us": self.scan.time_us}
        tasks = self._scanned(["task", region], wanted=[region], **known).tasks
        with self._scanning:
            self.judge.give_way()
        return tasks.get(region)

    def export(self, winners: list[RegionWinner]) -> ModelExport:
        """Raises `NoModule`. Each is linked once, as that takes a second."""
        if (key := tuple((winner.name, winner.source) for winner in winners)) not in self._exports:
            self._exports[key] = self.judge.export(self.scan.best, winners)
        return self._exports[key]

    @cached_property
    def terms(self) -> str:
        """A digest of all that could make a finished run go on."""
        stored = self.plan.settings
        of_runs = {name: stored[name] for name in stored.keys() - {*OF_THE_REGIONS}}
        text = json.dumps([of_runs, self.journal.terms], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:20]

    @property
    def seconds(self) -> float:
        return self._budget.seconds

    def paid_for(self) -> dict[str, list[StoredReply]]:
        """By region."""
        runs = self.folder.runs.items()
        return {region: list(all_replies(self.folder.path / place)) for region, place in runs}

    def spend(self) -> Spend:
        self._budget.recount([reply for paid in self.paid_for().values() for reply in paid])
        return self._budget.spend

    def out_of_budget(self) -> str | None:
        self.spend()
        return self._budget.out_of_credit() or self._budget.out_of_time()

    def make_room(self, runs: int) -> int:
        """Settles how many of these runs go side by side."""
        self.judge.give_way()
        jobs = self.jobs or (self.judges.tasks_at_a_time(self.settings) if runs > 1 else 1)
        self._turns = threading.Semaphore(jobs)
        return jobs

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Waits until there is room for a run. None starts after another has failed."""
        with self._turns:
            if self._fault:
                raise self._fault
            try:
                yield
            except FlopsmithError as fault:
                self._fault = fault
                raise

    def note(self, text: str) -> None:
        """Gives notice now, and again in the result."""
        if text not in self.notes:
            self.notes.append(text)
            self.events.notice(text)

    def save(self) -> None:
        with self._saving:
            self.plan.seconds = self.seconds
            self.folder.save()

    def _scanned(self, key: Key, **options: Any) -> Scanned:
        def scan() -> Scanned:
            if self.settings.max_regions or self.settings.region:
                self.judges.start_worker(self.settings)  # The first run's imports torch meanwhile.
            return self._scan(**options)

        return self.journal.once("scan", key, Scanned, scan)

    def _scan(self, **options: Any) -> Scanned:
        scan = partial(self.judge.scan, self.events.working, **options)
        with self._scanning:  # Runs that go side by side may each need a task.
            return traced("sandbox.scan", {"app": self.plan.app.name}, scan)


@contextmanager
def accelerating(
    folder: ModelFolder, judges: Judges, listener: Listener | None = None
) -> Iterator[Acceleration]:
    """Locks the folder, and starts the app's worker. One that fails early leaves nothing."""
    models = Models.of_set(folder)
    begun = (folder.path / place for place in folder.runs.values())
    is_own = folder.is_own and all(
        ownership_of(run).is_own for run in begun if (run / MANIFEST).exists()
    )
    if folder.replayed or not (models.is_builtin and is_own) or _has_replies(folder):
        judges.require_isolation(models.settings)
    with (
        closing(ModelJudge(folder.plan.app, models.settings, judges)) as judge,
        closing(folder.claim(models.stored())),
    ):
        work, isolation = (
            Acceleration(folder, models, judge, judges, listener),
            judges.isolation(models.settings),
        )
        work.events.send(
            "started",
            app=folder.plan.app.name,
            model=work.model,
            device=str(judge.device),
            sandbox=str(isolation),
            gaps=list(isolation.gaps),
        )
        try:
            yield work
        except FlopsmithError:
            folder.discard_if_unused()
            raise


def _has_replies(folder: ModelFolder) -> bool:
    return any(any(all_replies(folder.path / place)) for place in folder.runs.values())
