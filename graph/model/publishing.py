"""Writes what is kept so far: the module, its test, the result and the page."""

from typing import Literal

from flopsmith.graph.model.choosing import estimated_times, share_inside
from flopsmith.graph.model.context import Acceleration, Rescan
from flopsmith.graph.model.keeping import Standing
from flopsmith.judge.verdict import Speed
from flopsmith.report.acceleration import ModelResult, RegionTimes
from flopsmith.store.model_folder import write_model_page
from flopsmith.store.run_folder import RESULT


def rescan(work: Acceleration, standing: Standing) -> dict[str, float]:
    """The regions' times with the kept winners in. Empty if none is kept."""
    scan = work.scan
    if standing.export is None:
        return {}
    if scan.basis == "measured":
        found = Rescan(problem="--no-rescan is given")
        if work.settings.rescan:
            verdict = standing.verdict
            speed = verdict.speed if verdict and verdict.setting == str(scan.best) else None
            found = work.scan_with(standing.export.module, speed.time_us if speed else None)
        if found.problem is None:
            outside = (one.id for one in scan.regions if share_inside(one, standing.kept) < 1)
            return {region: found.times[region] for region in outside if region in found.times}
        work.note(f"The regions' times after are estimates from their runs: {found.problem}")
    return estimated_times(scan.regions, scan.time_us, standing.kept)[1]


def publish(
    work: Acceleration,
    standing: Standing,
    status: Literal["running", "waiting", "done"],
    stopped: str | None = None,
    after: dict[str, float] | None = None,
) -> ModelResult:
    scan, folder, export = work.scan, work.folder, standing.export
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
                after_us=(after or {}).get(region.id),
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
