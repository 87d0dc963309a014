"""Writes what is kept so far: the module, its test, the result and the page."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from flopsmith.graph.model.choosing import estimated_times
from flopsmith.graph.model.context import Acceleration, Rescan
from flopsmith.graph.model.keeping import Standing
from flopsmith.judge.verdict import Speed
from flopsmith.report.acceleration import ModelResult, RegionTimes
from flopsmith.store.model_folder import write_model_page
from flopsmith.store.run_folder import RESULT


@dataclass(frozen=True)
class TimesAfter:
    """By region, with the kept winners in. A region that lies inside one has none."""

    times: dict[str, float] = field(default_factory=dict)
    measured: Collection[str] = ()
    """The other times are estimates from the winners' runs."""


def rescan(work: Acceleration, standing: Standing) -> TimesAfter:
    scan, found = work.scan, Rescan()
    if standing.export is None:
        return TimesAfter()
    if scan.basis == "measured" and work.settings.rescan:
        verdict = standing.verdict
        speed = verdict.speed if verdict and verdict.setting == str(scan.best) else None
        found = work.scan_with(standing.export.module, speed.time_us if speed else None)
    if found.problem:
        work.note(f"The regions were not timed again: {found.problem}")
    estimates = estimated_times(scan.regions, scan.time_us, standing.kept)[1]
    times = {region: found.times.get(region, time) for region, time in estimates.items()}
    return TimesAfter(times, found.times.keys())


def publish(
    work: Acceleration,
    standing: Standing,
    status: Literal["running", "waiting", "done"],
    stopped: str | None = None,
    after: TimesAfter | None = None,
) -> ModelResult:
    scan, folder, export = work.scan, work.folder, standing.export
    after = after or TimesAfter()
    files = export.files if export else {}
    if export or status == "done":
        for copy in folder.deliver(files):
            work.note(f"A file that you had edited is kept as {copy}.")
    level = 1 if scan.basis == "measured" else None
    unchanged = Speed(
        speedup=1,
        low=level,
        high=level,
        basis=scan.basis,
        time_us=scan.time_us,
        start_us=scan.time_us,
    )
    result = ModelResult(
        run=folder.path.name,
        app=work.plan.app.name,
        model=work.model,
        device=work.judge.device,
        status=status,
        stopped=stopped,
        waiting_for=folder.gather_prompts(standing.waiting),
        setting=str(scan.best),
        settings=scan.settings,
        floor_us=scan.floor_us,
        speed=(standing.verdict and standing.verdict.speed) or unchanged,
        verdict=standing.verdict,
        module=export.name if export else None,
        test=f"test_{export.name}" if export else None,
        regions=list(standing.outcomes.values()),
        times=[
            RegionTimes(
                name=region.name,
                id=region.id,
                calls=region.calls,
                floor_us=region.floor_us,
                before_us=region.time_us,
                after_us=after.times.get(region.id),
                after_basis="measured" if region.id in after.measured else "estimated",
            )
            for region in scan.regions
        ],
        usage=work.spend(),
        seconds=work.seconds,
        notes=[*scan.notes, *work.notes],
    )
    work.save()
    folder.files.store(RESULT, result)
    write_model_page(folder.path)
    return result
