"""Reads a finished run, and writes its export."""

from collections.abc import Callable
from contextlib import closing, nullcontext
from pathlib import Path

from flopsmith.export.bundle import Bundle
from flopsmith.export.outcome import Export, require_folder, write_export
from flopsmith.export.submission import submission
from flopsmith.files import decode, expanded
from flopsmith.formats.registry import format_of
from flopsmith.graph.judges import Judges
from flopsmith.graph.rejudging import judge_again
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.model import region_in
from flopsmith.pysource.statements import File, names_bound
from flopsmith.report.result import Result
from flopsmith.sandbox.interface import Place
from flopsmith.store.replies import involves_model_code
from flopsmith.store.run_folder import (
    BEST,
    RESULT,
    damaged,
    load,
    ownership_of,
    read_manifest,
    require_plain,
    require_plain_run,
    writing,
)
from flopsmith.store.settings import Given, Settings
from flopsmith.store.winner import is_as_judged

_SECONDS = 600.0


def export_run(
    run: Path,
    out: Path | None,
    given: Given,
    working: Callable[[str], None],
    judges: Judges | None = None,
) -> Export:
    """Exports `run` into `out`. `given` may hold the flags `sandbox`, `python` and `timeout`.

    Without `judges`, it starts and ends a worker of its own.
    """
    run = expanded(run).absolute()
    require_plain_run(run)
    require_plain([] if out else [run / "export"])
    out = expanded(out).absolute() if out else run / "export"
    settings = Settings.of(
        {**given, "timeout": _SECONDS} if given.get("timeout") is None else given
    )
    task, result, winner = read_manifest(run).task, _finished(run), _read_winner(run / BEST)
    if region_in(task.files.get("task.py", "")):
        raise UsageError(
            f"{run} is the run of a model's region, whose `run` no code of yours calls. To put "
            f"kernels into the model, use `flopsmith accelerate APP --region {task.name}`."
        )
    was_judged = is_as_judged(run, task.start, winner.encode())
    require_folder(out)
    with nullcontext(judges) if judges else closing(Judges()) as judges:
        is_own = ownership_of(run).has_written(BEST, winner)
        if involves_model_code(result.model, run) or not is_own:
            judges.require_isolation(settings)
        working("judging the winner again")
        judged = judge_again(task, result, winner, was_judged, settings, judges)
        if submit := format_of(task).submission:
            export, files = submission(submit, task, result, winner, was_judged, judged)
            with writing(out):
                return write_export(out, export, files)
        workers = judges.pool(settings)
        connection = workers.take(Place())
        try:
            bundle = Bundle(task, result, winner, was_judged, judged, connection, settings.timeout)
            bundle.build(working)
        finally:
            workers.put_back(connection)
    with writing(out):
        return write_export(out, bundle.export, bundle.files)


def _finished(run: Path) -> Result:
    result = load(run / RESULT, Result)
    if result is None or result.status != "done":
        raise UsageError(
            f"{run} is not finished, so its winner has not been confirmed. Finish it with "
            "`flopsmith run --resume`."
        )
    return result


def _read_winner(path: Path) -> str:
    try:
        source = decode(path.read_bytes()).normalized
        compile(source, path.name, "exec", dont_inherit=True)
    except (OSError, ValueError, SyntaxError) as error:
        raise damaged(path, error) from error
    if not names_bound(File.of(source).body):
        raise damaged(path, "it defines nothing")
    return source
