"""`best.py`, the one file of a run folder that its user may edit."""

import zlib
from pathlib import Path

from flopsmith.export.diff import diff
from flopsmith.store.folder import BEST, DIFF, RunFolder, write_whole, writing


def write_winner(folder: RunFolder, source: str) -> str | None:
    """Returns the name under which an edited `best.py` was kept, if there was one."""
    start = folder.manifest.task.start
    kept = _keep_edits(folder.path, start, source)
    folder.write(BEST, source)
    folder.write(DIFF, _diff(start, source.encode()).decode())
    return kept


def is_as_judged(run: Path, start: str, winner: bytes) -> bool:
    """The run wrote the diff together with the winner. Without one, nothing speaks against it."""
    if not (run / DIFF).is_file():
        return True
    return _diff(start, winner).splitlines()[2:] == (run / DIFF).read_bytes().splitlines()[2:]


def _keep_edits(run: Path, start: str, source: str) -> str | None:
    with writing(run / BEST):
        present = (run / BEST).read_bytes() if (run / BEST).is_file() else b""
        if present in (b"", source.encode()):
            return None
        if (run / DIFF).is_file() and is_as_judged(run, start, present):
            return None
    name = f"best-edited-{zlib.crc32(present):08x}.py"
    write_whole(run / name, present)
    return name


def _diff(start: str, winner: bytes) -> bytes:
    return diff("kernel.py", start.encode(), winner)
