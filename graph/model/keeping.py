"""Puts winners into the model one at a time, and keeps those that make the step faster."""

from dataclasses import dataclass, field
from itertools import groupby

from flopsmith.export.model import ModelExport
from flopsmith.export.outcome import NoModule
from flopsmith.graph.model.choosing import estimated_times, share_inside
from flopsmith.graph.model.context import Acceleration
from flopsmith.graph.model.region_run import RegionRun
from flopsmith.judge.step import StepVerdict
from flopsmith.protocol.errors import FlopsmithError
from flopsmith.protocol.step import StepEstimate
from flopsmith.report.acceleration import RegionOutcome
from flopsmith.store.events import traced


@dataclass
class Standing:
    """What is kept so far, and what became of each chosen region."""

    outcomes: dict[str, RegionOutcome]
    export: ModelExport | None = None
    verdict: StepVerdict | None = None
    """On the step with `export` applied."""
    waiting: list[str] = field(default_factory=list)

    @property
    def kept(self) -> dict[str, float]:
        """By region, the time of a call of its winner."""
        return {name: one.time_us or 0 for name, one in self.outcomes.items() if one.kept}


def keep_or_drop(work: Acceleration) -> Standing:
    """Goes through the winners of all batches that are over, by stored verdicts if it can."""
    runs = {region: RegionRun(work, region) for region in work.plan.regions}
    standing = Standing({region: _outcome(run) for region, run in runs.items()})
    unfinished = [
        name for name, run in runs.items() if not (run.is_over or work.plan.regions[name].problem)
    ]
    standing.waiting = unfinished
    for _, members in groupby(runs, lambda region: work.plan.regions[region].batch):
        if set(batch := list(members)) & set(unfinished):
            break
        # Inner regions go first, so that one around them has to beat them all together.
        winners = [runs[region] for region in batch if standing.outcomes[region].reason is None]
        for run in sorted(winners, key=lambda run: _count_inside(run, winners)):
            _try(work, standing, run)
    return standing


def _outcome(run: RegionRun) -> RegionOutcome:
    choice, result, region = run.work.plan.regions[run.id], run.result, run.region
    outcome = RegionOutcome(name=choice.name, id=run.id, reason=choice.problem)
    outcome.to_beat_us = region.time_us / region.calls if region else None
    if result is None:
        return outcome
    outcome.run = run.place
    outcome.rounds = max((attempt.round for attempt in result.attempts), default=0)
    if (speed := result.best.verdict.speed) and not result.best.is_start:
        outcome.warnings = result.best.verdict.warnings
        # It has a wall time unless the step is a CUDA graph, as the time to beat has.
        time_us = (speed.wall or speed).time_us / max(len(speed.workloads), 1)
        outcome.timed_share = run.timed_share
        outcome.time_us = time_us / outcome.timed_share
    elif result.best.verdict.correct is None and not choice.problem:
        outcome.reason = "it is too large to check with no GPU, so resume or replay this on one"
    elif result.status == "done" and not choice.problem:
        all_fail = result.attempts and all(one.verdict.failure for one in result.attempts)
        found = "no correct kernel" if all_fail else "nothing faster than eager PyTorch"
        outcome.reason = f"its run found {found}, and {result.stopped}"
    return outcome


def _count_inside(outer: RegionRun, others: list[RegionRun]) -> int:
    return sum(outer.id in other.region.inside for other in others if other.region)


def _try(work: Acceleration, standing: Standing, run: RegionRun) -> None:
    outcome, regions = standing.outcomes[run.id], {one.id: one for one in work.scan.regions}
    hidden = [name for name in standing.kept if share_inside(regions[name], [run.id]) == 1]
    times = {name: time for name, time in standing.kept.items() if name not in hidden}
    times[run.id] = outcome.time_us or 0
    if share_inside(regions[run.id], standing.kept) == 1:
        outcome.reason = "all its calls lie inside a region that is kept"
        return
    try:
        if fault := work.faults.get(run.id):
            raise fault
        export = work.export([RegionRun(work, name).winner() for name in times])
        outcome.verdict = _verdict(work, standing, run.id, export.module, times)
        outcome.reason = outcome.verdict.objection(run.id)
    except NoModule as refusal:
        outcome.reason = f"its winner cannot be applied: {refusal}"
    except FlopsmithError as error:  # The other winners still get their verdicts.
        work.faults[run.id], outcome.reason = error, f"the step could not be judged: {error}"
        return
    work.plan.regions[run.id].dropped = outcome.reason
    if outcome.reason is None:
        outcome.kept, standing.export, standing.verdict = True, export, outcome.verdict
        for name in hidden:
            standing.outcomes[name].kept = False
            standing.outcomes[name].reason = f"the step is faster with {run.id}, which contains it"
    if run.id not in work.announced:
        work.announced.add(run.id)
        speed = outcome.verdict and outcome.verdict.speed
        news = {"kept": outcome.kept, "reason": outcome.reason, "speedup": speed and speed.speedup}
        work.events.send("judged", region=run.id, **news)


def _verdict(
    work: Acceleration, standing: Standing, region: str, module: str, times: dict[str, float]
) -> StepVerdict:
    scan, best = work.scan, standing.export.module if standing.export else None

    def step_us(winners: dict[str, float]) -> float:
        return estimated_times(scan.regions, scan.time_us, winners)[0]

    def judge() -> StepVerdict:
        work.events.working(f"checking and timing the whole step with {region}")
        best_us = step_us(standing.kept) if best else None
        peak_bytes = max((tried.peak_bytes or 0 for tried in scan.settings), default=0)
        estimate = StepEstimate(scan.time_us, step_us(times), best_us, peak_bytes)
        return work.judge.check(scan.best, module, best, estimate)

    # A step that ran out of time to compile gets another verdict once it is given longer.
    key = [str(scan.best), module, best, f"{work.settings.setting_seconds:g} s"]
    return work.journal.once(
        "step", key, StepVerdict, lambda: traced("sandbox.step", {"region": region}, judge)
    )
