"""How a command ends: with a short message and an exit code for an error or a signal."""

import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import typer

from flopsmith.protocol.errors import EnvironmentFault, FlopsmithError

REFUSED = 1
WAITING = 3
_BY_SIGNAL = 128
_SHOW_CURSOR = "\x1b[?25h"


@contextmanager
def reporting_errors(as_json: bool) -> Iterator[None]:
    try:
        with ending_at_once("Interrupted.", as_json):
            yield
    except FlopsmithError as error:
        raise typer.Exit(show_error(str(error), error.exit_code, as_json)) from None
    except PermissionError as error:
        if error.filename is None:
            raise
        message = f"{error.filename} cannot be used: {error.strerror}."
        raise typer.Exit(show_error(message, EnvironmentFault.exit_code, as_json)) from None


def show_error(message: str, exit_code: int, as_json: bool) -> int:
    """Returns the exit code."""
    from flopsmith.report.text import printable

    print(f"error: {printable(message)}", file=sys.stderr)
    if as_json:
        print(_as_document(message, exit_code))
    return exit_code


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

    earlier = {number: signal.signal(number, leave) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _as_document(message: str, exit_code: int) -> str:
    return json.dumps({"error": message, "exit_code": exit_code})
