"""Keeps stdout for the answer, and turns errors into a short message and an exit code."""

import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import typer

from flopsmith.protocol.errors import EnvironmentFault, FlopsmithError

if TYPE_CHECKING:
    from rich.console import Console

REFUSED = 1
WAITING = 3
_BY_SIGNAL = 128
_SHOW_CURSOR = "\x1b[?25h"


@contextmanager
def command(as_json: bool) -> Iterator["Console"]:
    """Yields the console for people, which under --json is stderr."""
    from rich.console import Console

    try:
        with ending_at_once("Interrupted.", as_json):
            yield Console(stderr=as_json, markup=False, emoji=False, highlight=False)
    except FlopsmithError as error:
        show_error(str(error), error.exit_code, as_json)
        raise typer.Exit(error.exit_code) from None
    except PermissionError as error:
        if error.filename is None:
            raise
        status = EnvironmentFault.exit_code
        show_error(f"{error.filename} cannot be used: {error.strerror}.", status, as_json)
        raise typer.Exit(status) from None


def show_error(message: str, exit_code: int, as_json: bool) -> None:
    from flopsmith.report.text import printable

    print(f"error: {printable(message)}", file=sys.stderr)
    if as_json:
        print(_as_document(message, exit_code))


@contextmanager
def ending_at_once(last_words: str, as_json: bool) -> Iterator[None]:
    """Ctrl-C and SIGTERM wait for nothing: files are always whole, and sandboxes end with us."""

    def leave(number: int, _: object) -> None:
        # Not `print`, whose lock the interrupted code may hold.
        with suppress(OSError):
            cursor = _SHOW_CURSOR if os.isatty(2) else ""
            os.write(2, f"{cursor}\n{last_words}\n".encode(errors="replace"))
            if as_json:
                os.write(1, f"{_as_document(last_words, _BY_SIGNAL + number)}\n".encode())
        os._exit(_BY_SIGNAL + number)

    earlier = {each: signal.signal(each, leave) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _as_document(message: str, exit_code: int) -> str:
    return json.dumps({"error": message, "exit_code": exit_code})
