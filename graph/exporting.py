"""Reads a finished run, and writes its export."""

from collections.abc import Callable
from pathlib import Path

from flopsmith.export.bundle import Bundle
from flopsmith.export.destination import require_folder, write_export
from flopsmith.export.diff import diff
from flopsmith.export.examiner import Examiner
from flopsmith.export.facts import NoModule
from flopsmith.export.outcome import Export
from flopsmith.export.statements import File, bound_by
from flopsmith.files import decode, expanded
from flopsmith.graph.judges import Judges
from flopsmith.protocol.errors import UsageError
from flopsmith.report.result import Result
from flopsmith.store.replies import involves_model_code
from flopsmith.store.run_folder import (
    BEST,
    DIFF,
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

_SECONDS = 600.0


def export_run(
    run: Path,
    out: Path | None,
    given: Given,
    working: Callable[[str], None],
    judges: Judges | None = None,
) -> Export:
    """`given` may hold `sandbox`, `python` and `timeout`."""
    run = expanded(run).absolute()
    require_plain_run(run)
    require_plain([] if out else [run / "export"])
    out = expanded(out).absolute() if out else run / "export"
    settings = Settings.of(
        {**given, "timeout": _SECONDS} if given.get("timeout") is None else given
    )
    task, result, winner = read_manifest(run).task, _finished(run), _read_winner(run / BEST)
    bundle = Bundle(task, result, winner, BEST, is_as_judged(run, task.start, winner.encode()))
    require_folder(out)
    judges = judges or Judges()
    if involves_model_code(result.model, run) or not ownership_of(run).has_written(BEST, winner):
        judges.require_isolation(settings)
    sandbox = judges.pool(settings).sandbox
    working("running the winner and the original")
    with Examiner(sandbox, task.files, result.device.target, settings.timeout) as examiner:
        try:
            bundle.facts = examiner.probe(task.start, winner)
            working("checking the module")
            bundle.add_module(bundle.facts, examiner)
        except NoModule as reason:
            bundle.export.no_module = str(reason).rstrip(".")
        working("checking the patched file")
        bundle.add_patch(examiner)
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
    if not bound_by(File.of(source).body):
        raise damaged(path, "it defines nothing")
    return source


def winner_diff(start: str, winner: bytes) -> bytes:
    """The contents of `best.diff`."""
    return diff("kernel.py", start.encode(), winner)


def is_as_judged(run: Path, start: str, winner: bytes) -> bool:
    """Whether `best.py` still fits the diff that was written with it, if that is there."""
    if not (run / DIFF).is_file():
        return True
    return winner_diff(start, winner).splitlines()[2:] == (run / DIFF).read_bytes().splitlines()[2:]
