"""Reads a finished run, and writes its export."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from flopsmith.export.bundle import Bundle
from flopsmith.export.outcome import Export, require_folder, write_export
from flopsmith.files import decode, expanded
from flopsmith.graph.cast import involves_model_code
from flopsmith.judge.pool import Pool
from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.pysource.statements import File, names_bound
from flopsmith.report.result import Result
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.sandbox.interface import Place, Sandbox
from flopsmith.store.folder import (
    BEST,
    RESULT,
    damaged,
    load,
    provenance_of,
    read_manifest,
    require_plain_run,
    writing,
)
from flopsmith.store.paths import require_plain
from flopsmith.store.settings import Settings
from flopsmith.store.winner import is_as_judged

_SECONDS = 600.0


def export_run(
    run: Path,
    out: Path | None,
    given: dict[str, Any],
    working: Callable[[str], None],
    pool: Pool | None = None,
) -> Export:
    """Exports `run` into `out`. `given` may hold the flags `sandbox`, `python` and `timeout`.

    Without a `pool`, it starts and ends a worker of its own.
    """
    run = expanded(run).absolute()
    require_plain_run(run)
    require_plain([] if out else [run / "export"])
    out = expanded(out).absolute() if out else run / "export"
    settings = Settings.of(
        {**given, "timeout": _SECONDS} if given.get("timeout") is None else given
    )
    task, result, winner = read_manifest(run).task, _finished(run), _read_winner(run / BEST)
    was_judged = is_as_judged(run, task.start, winner.encode())
    require_folder(out)
    sandbox = pool.sandbox if pool else choose_sandbox(settings.sandbox, settings.python)
    _require_isolation(sandbox, run, result, winner)
    with nullcontext(pool) if pool else Pool(sandbox) as workers:
        connection = workers.take(Place())
        try:
            bundle = Bundle(task, result, winner, was_judged, connection, settings.timeout)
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


def _require_isolation(sandbox: Sandbox, run: Path, result: Result, winner: str) -> None:
    if not sandbox.isolation.admits_model_code and (
        involves_model_code(result.model, run) or not provenance_of(run).has_written(BEST, winner)
    ):
        raise EnvironmentFault(
            "This machine can isolate nothing, and the export runs code that a model or someone "
            "else may have written. Use --sandbox docker, or --sandbox process if you trust it."
        )
