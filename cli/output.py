"""Keeps stdout for the answer, and turns errors into a short message and an exit code."""

import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import typer

from flopsmith.worker.errors import FlopsmithError

if TYPE_CHECKING:
    from rich.console import Console

REFUSED = 1
WAITING = 3
_INTERRUPTED = 130


@contextmanager
def command(as_json: bool) -> Iterator["Console"]:
    """Yields the console for people, which under --json is stderr."""
    from rich.console import Console

    from flopsmith.report.text import printable

    on_interrupt(lambda: None)
    try:
        yield Console(stderr=as_json, markup=False, emoji=False, highlight=False)
    except FlopsmithError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        if as_json:
            print(json.dumps({"error": str(error), "exit_code": error.exit_code}))
        raise typer.Exit(error.exit_code) from None


def on_interrupt(last_words: Callable[[], None]) -> None:
    """Ctrl-C ends the process at once. Files are always whole, and sandboxes end with it."""

    def leave(*_: object) -> None:
        last_words()
        os._exit(_INTERRUPTED)

    signal.signal(signal.SIGINT, leave)
