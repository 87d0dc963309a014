"""One region's run: its task, its share of the budget, and its winner."""

import math
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

from flopsmith.formats.registry import timed_at
from flopsmith.formats.task import TaskSources, ToBeat
from flopsmith.graph import standalone
from flopsmith.graph.context import Run
from flopsmith.graph.model.budget import allowances, time_shares
from flopsmith.graph.model.context import Acceleration
from flopsmith.judge.client import WrongStart
from flopsmith.protocol.errors import FlopsmithError, UsageError
from flopsmith.protocol.model import Region, region_in
from flopsmith.protocol.step import RegionWinner
from flopsmith.report.result import Result
from flopsmith.sandbox.interface import PlaceLost
from flopsmith.store.run_folder import BEST, MANIFEST, RESULT, load, ownership_of, read_manifest
from flopsmith.store.settings import OF_THE_REGIONS, OF_THE_SCAN, Given
from flopsmith.store.winner import is_as_judged

_START = "kernel.py"


@dataclass(frozen=True)
class RegionRun:
    work: Acceleration
    id: str

    @property
    def place(self) -> str:
        return self.work.folder.runs[self.id]

    @property
    def region(self) -> Region | None:
        """None if it was chosen on another machine, where the step ran other code."""
        return next((found for found in self.work.scan.regions if found.id == self.id), None)

    @property
    def result(self) -> Result | None:
        with suppress(UsageError):  # Going on with the run makes it again.
            return load(self.work.folder.path / self.place / RESULT, Result)
        return None

    @property
    def timed_share(self) -> float:
        """How much of the model's call its run times."""
        task = read_manifest(self.work.folder.path / self.place).task
        return mark.timed_share if (mark := region_in(task.files["task.py"])) else 1

    @property
    def is_over(self) -> bool:
        """Whether there is no need to open it."""
        choice, result = self.work.plan.regions[self.id], self.result
        if choice.finished_under != self.work.terms:
            return False
        if choice.problem:
            return True
        path = self.work.folder.path / self.place
        if not (result and result.status == "done" and result.device == self.work.judge.device):
            return False
        with suppress(UsageError):
            best = self.work.folder.files.read(f"{self.place}/{BEST}")
            is_unedited = is_as_judged(path, read_manifest(path).task.start, best.encode())
            return is_unedited and ownership_of(path).admits(BEST, best)
        return False

    def winner(self) -> RegionWinner:
        task = read_manifest(self.work.folder.path / self.place).task
        source = self.work.folder.files.read(f"{self.place}/{BEST}")
        return RegionWinner(self.id, task.files | {_START: task.start}, source)

    def drive(self, share: Given) -> None:
        """Goes on with the run until it ends or waits. A bad task ends only this region."""
        work, choice = self.work, self.work.plan.regions[self.id]
        choice.finished_under, choice.problem, choice.wants_more = None, None, False
        work.faults.pop(self.id, None)
        path = work.folder.path / self.place
        if self.region is None:
            choice.finished_under, choice.problem = work.terms, "the step does not call it here"
            return
        try:
            with standalone.begin_or_resume(
                path,
                self._task,
                self._given() | share,
                work.judges,
                _Forwarder(work, self.id),
                work.replies.pop(self.id, []),
                work.folder.accepts_code,
            ) as run:
                self._aim(run)
                if standalone.drive(run).status == "done":
                    choice.finished_under = work.terms
                    choice.wants_more = run.budget.out_of_credit() is not None
        except FlopsmithError as error:
            has_begun = (path / MANIFEST).exists() and not isinstance(error, WrongStart)
            # Where a model is paid, the fault may be that model's, and would recur in each run.
            if isinstance(error, PlaceLost) or (has_begun and work.models.author):
                raise
            choice.problem = str(error)
            if has_begun:
                work.faults[self.id] = error
            elif isinstance(error, UsageError):
                choice.finished_under = work.terms
        finally:
            work.save()

    def _task(self) -> TaskSources:
        work, plan = self.work, self.work.plan
        if (files := dict(work.task_files(self.id) or {})) == {}:
            assert self.region
            raise UsageError(f"it has no task: {self.region.no_task or 'the scan wrote none'}")
        start = files.pop(_START)
        task = TaskSources(name=self.id, files=files, start=start, to_beat=self._to_beat())
        # Under a CUDA graph the host launches nothing.
        objective = work.settings.objective or ("device" if work.scan.best.uses_graphs else None)
        return timed_at(task, (), plan.mode, plan.max_memory, objective)

    def _to_beat(self) -> ToBeat:
        scan, region = self.work.scan, self.region
        assert region
        return ToBeat(
            setting=str(scan.best),
            basis=scan.basis,
            time_us=region.time_us / region.calls,
            calls=region.calls,
            step_us=scan.time_us,
            dropped=self.work.plan.regions[self.id].dropped,
        )

    def _aim(self, run: Run) -> None:
        """Since the run began, it may have moved to another card, or had a winner dropped."""
        run.manifest.task.to_beat = self._to_beat()
        run.folder.amend(task=run.manifest.task)

    def _given(self) -> Given:
        given = self.work.folder.settings_for(self.id)
        for name in (*OF_THE_REGIONS, *OF_THE_SCAN, "out", "kernel", "mode", "max_memory"):
            given.pop(name, None)
        if "hint" in given:  # The empty one withdraws those that the run has stored.
            given["hint"] = ["", *self.work.settings.hints]
        # The scan has timed the region under torch.compile, and in its place in the model.
        given.setdefault("torch_compile", "off")
        is_first = self.id == next(iter(self.work.plan.regions))
        return given | {"kernel": self.work.plan.kernel if is_first else None}


class _Forwarder:
    """Sends a run's events as the parent graph's, with the region's name."""

    def __init__(self, work: Acceleration, region: str) -> None:
        self._work, self._region, self._context = work, region, copy_context()

    def __call__(self, event: dict[str, Any]) -> None:
        fields = {name: value for name, value in event.items() if name != "event"}
        send = self._work.events.send
        self._context.copy().run(send, event["event"], **fields, region=self._region)
        if event["event"] == "attempt":  # So that a kill forgets little of the time that is spent.
            self._work.save()


def shares_of(work: Acceleration, regions: list[str], jobs: int) -> dict[str, Given]:
    """The budget of each of these runs, which are to go on now."""
    settings, plan, paid = work.settings, work.plan, work.paid_for()
    gains = {region: plan.regions[region].gain_us for region in regions}
    spends = {region: [reply.spend for reply in replies] for region, replies in paid.items()}
    spent_tokens = {region: sum(one.tokens for one in spends[region]) for region in spends}
    spent_dollars = {region: sum(one.dollars or 0 for one in spends[region]) for region in spends}
    tokens = allowances(settings.max_tokens, spent_tokens, gains, plan.reserve_us)
    dollars = allowances(settings.max_dollars, spent_dollars, gains, plan.reserve_us)
    left, of_time = (
        max(60 * settings.max_minutes - work.seconds, 0),
        time_shares(gains, plan.reserve_us, jobs),
    )
    shares = {}
    for region in regions:
        path = work.folder.path / work.folder.runs[region]
        seconds = read_manifest(path).seconds if (path / MANIFEST).exists() else 0
        shares[region] = {
            "max_tokens": max(math.floor(tokens[region]), 1),
            "max_dollars": _rounded_down(dollars[region]),
            "max_minutes": _rounded_down((seconds + left * of_time[region]) / 60),
        }
    return shares


def _rounded_down(amount: float) -> float:
    """As a run's last words show it. A budget cannot be zero."""
    return max(math.floor(amount * 1000) / 1000, 1e-6)
