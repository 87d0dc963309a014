"""The export of a leaderboard's problem: the one file that the leaderboard takes."""

from flopsmith.export.bundle import Judged
from flopsmith.export.outcome import Export
from flopsmith.formats.task import Submit, TaskSources
from flopsmith.report.result import Result


def submission(
    submit: Submit, task: TaskSources, result: Result, winner: str, was_judged: bool, judged: Judged
) -> tuple[Export, dict[str, bytes]]:
    """The export and its files. The submission holds the very text that was judged."""
    export = Export.of(task, result, winner, was_judged, judged.not_judged)
    about = f"Written by flopsmith. {export.gain}"
    export.submission, text = submit(task, winner, about)
    export.no_module = "a leaderboard takes its submission, and no op"
    if was_judged:
        export.notes += result.best.verdict.warnings
    if not result.device.present:
        export.note(
            "no_gpu", "It has not run on a GPU. Resume the run on one before you submit it."
        )
    return export, {export.submission: text.encode()}
