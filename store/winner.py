"""`best.diff`, which also shows whether `best.py` is still the kernel that was judged."""

from pathlib import Path

from flopsmith.export.diff import diff
from flopsmith.store.run_folder import DIFF


def winner_diff(start: str, winner: bytes) -> bytes:
    """The contents of `best.diff`."""
    return diff("kernel.py", start.encode(), winner)


def is_as_judged(run: Path, start: str, winner: bytes) -> bool:
    """Whether `best.py` still fits the diff that was written with it, if that is there."""
    if not (run / DIFF).is_file():
        return True
    return winner_diff(start, winner).splitlines()[2:] == (run / DIFF).read_bytes().splitlines()[2:]
