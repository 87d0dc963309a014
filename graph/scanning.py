"""A scan: the best PyTorch setting for an app's step, its regions, and the folder that has them."""

from collections.abc import Callable, Sequence
from pathlib import Path

from flopsmith.files import write_atomically
from flopsmith.formats.app import read_app
from flopsmith.graph.judges import Judges
from flopsmith.judge.model import AppJudge
from flopsmith.profiler.roofline import rates_of
from flopsmith.protocol import model as requests
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.model import BUILD_SECONDS, MOST_TASKS, TASK_SECONDS, Setting
from flopsmith.report.result import RunDevice
from flopsmith.report.scan import Scanned as Scanned
from flopsmith.report.scan import ScanSummary
from flopsmith.store.run_folder import writing
from flopsmith.store.run_set import new_place
from flopsmith.store.settings import Settings

SCAN = "scan.json"
_MOST_PARTS = 32
"""Of a scan's parts that each have a time limit of their own."""
_Say = Callable[[str], None]


def scan_app(
    judge: AppJudge,
    settings: Settings,
    say: _Say,
    *,
    best: Setting | None = None,
    time_us: float | None = None,
    module: str | None = None,
    wanted: Sequence[str] = (),
) -> Scanned:
    """With `best`, no other setting is tried, and with its `time_us` no CUDA graph is made.

    With the text of an apply `module`, it writes no tasks.
    `wanted` are the ids or names of regions that get a task however low they rank.
    """
    setup, seconds = judge.setup, settings.setting_seconds
    rates = rates_of(judge.card, judge.ceilings())
    if judge.has_gpu and best is None:
        say(f"trying PyTorch's settings, each for up to {seconds:g} s")
    else:
        say("finding the regions of a step")
    limits = settings.compilers, seconds, best, time_us
    request = requests.ScanApp(setup, rates, *limits, tuple(wanted), module)
    report = judge.ask(
        request, _MOST_PARTS * (seconds + BUILD_SECONDS) + 2 * MOST_TASKS * TASK_SECONDS
    )
    tasks = {
        id: {name: setup.app.files[name] if text is None else text for name, text in files.items()}
        for id, files in report.tasks.items()
    }
    return Scanned(app=setup.app.name, device=RunDevice.of(judge), tasks=tasks, **vars(report.scan))


def scan_to_folder(
    app: str | Path, regions: Sequence[str], settings: Settings, judges: Judges, say: _Say
) -> ScanSummary:
    """Writes `scan.json` and the tasks to `settings.out`, or to a new folder in runs/."""
    sources = read_app(app)
    folder = new_place(settings.out, f"{sources.name}-scan", resumes=False)
    say(f"starting a sandbox for {sources.name}")
    with AppJudge(sources, judges.pool(settings), settings.target) as judge:
        scanned = scan_app(judge, settings, say, wanted=regions)
    summary = ScanSummary(**dict(scanned), folder=str(folder))
    known = {name for region in summary.regions for name in (region.id, region.name)}
    summary.notes += [f"No region is named {name}." for name in regions if name not in known]
    files = {
        f"tasks/{id}/{name}": text
        for id, task in scanned.tasks.items()
        for name, text in task.items()
    }
    with writing(folder):
        for name, text in (files | {SCAN: summary.model_dump_json(indent=2)}).items():
            if ".." in Path(name).parts:
                raise UsageError(f"The app's process named a file outside the folder: {name}.")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / name, text)
    return summary
