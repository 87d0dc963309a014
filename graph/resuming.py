"""Opens a run folder to go on with it, once this user is known to have chosen its settings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flopsmith.graph.cast import Cast, updated
from flopsmith.graph.context import require_machine
from flopsmith.graph.stand_ins import record_manual_replies
from flopsmith.graph.trust import UNISOLATED, Doubt, doubts_about, require_no_doubt
from flopsmith.store.folder import RESULT, RunFolder, read_manifest
from flopsmith.store.provenance import Provenance
from flopsmith.store.settings import OF_THE_MACHINE

_OTHERS_CODE = Doubt("sandbox", UNISOLATED, "gives all your rights to code that may not be yours")


def reopen(
    path: Path, given: dict[str, Any], replies: Sequence[str], accepts_code: bool
) -> tuple[Cast, RunFolder]:
    """`accepts_code`: this very command has `--sandbox process`."""
    folder = RunFolder.open(path)
    try:
        doubts = doubts_about_run(folder.path, folder.provenance, given, accepts_code)
        require_no_doubt(folder.path, doubts)
        unchosen = frozenset(doubt.name for doubt in doubts)
        cast = Cast.resumed(folder.manifest.settings, given, unchosen)
        if replies and any(given.get(name) for name in OF_THE_MACHINE):
            require_machine(cast.settings)  # A refused command must not use up its replies.
        if accepts_code:
            folder.provenance.adopt()
        record_manual_replies(folder, replies)
    except BaseException:
        folder.close()
        raise
    return cast, folder


def doubts_about_run(
    run: Path, provenance: Provenance, given: dict[str, Any], accepts_code: bool
) -> list[Doubt]:
    settings = updated(read_manifest(run).settings, given)
    doubts = doubts_about(settings, given, provenance.receipts, (run / RESULT).exists())
    if settings.get("sandbox") == UNISOLATED and not (provenance.is_own or accepts_code):
        doubts.append(_OTHERS_CODE)
    return doubts
