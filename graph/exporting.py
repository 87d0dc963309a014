"""Reads a finished run, and writes its export."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from flopsmith.export.bundle import Bundle
from flopsmith.export.destination import require_folder, write_export
from flopsmith.export.examiner import Examiner
from flopsmith.export.facts import NoModule
from flopsmith.export.outcome import Export
from flopsmith.export.statements import File, bound_by
from flopsmith.files import decode, expanded
from flopsmith.graph.cast import involves_model_code
from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.report.result import Result
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.sandbox.interface import Sandbox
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
    run: Path, out: Path | None, given: dict[str, Any], working: Callable[[str], None]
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
    sandbox = _sandbox(settings, run, result, winner)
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


def _sandbox(settings: Settings, run: Path, result: Result, winner: str) -> Sandbox:
    sandbox = choose_sandbox(settings.sandbox, settings.python)
    if not sandbox.isolation.admits_model_code and (
        involves_model_code(result.model, run) or not provenance_of(run).has_written(BEST, winner)
    ):
        raise EnvironmentFault(
            "This machine can isolate nothing, and the export runs code that a model or someone "
            "else may have written. Use --sandbox docker, or --sandbox process if you trust it."
        )
    return sandbox
