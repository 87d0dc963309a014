"""The command line. Commands import what they need when they run, so that --help is quick."""

import codecs
import io
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated

import typer

from flopsmith.cli.bench import bench
from flopsmith.cli.check import check
from flopsmith.cli.doctor import doctor
from flopsmith.cli.export import export
from flopsmith.cli.init import init
from flopsmith.cli.leaving import leave
from flopsmith.cli.mcp import mcp
from flopsmith.cli.output import show_error
from flopsmith.cli.profile import profile
from flopsmith.cli.report import report
from flopsmith.cli.run import run
from flopsmith.cli.translate import translate
from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.version import __version__

COMMANDS = (run, check, profile, translate, bench, export, report, init, doctor, mcp)


def main(arguments: Sequence[str] | None = None) -> None:
    app = typer.Typer(
        help="Make a Triton kernel faster, and prove it.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    app.callback()(_options)
    for each in COMMANDS:
        app.command()(each)
    if isinstance(sys.stdout, io.TextIOWrapper):
        codecs.register_error("plain", _in_plain_letters)
        sys.stdout.reconfigure(errors="plain")
    words = list(sys.argv[1:] if arguments is None else arguments)
    as_json = "--json" in words
    try:
        status = app(words, prog_name="flopsmith", standalone_mode=False) or 0
    except typer.TyperException as error:
        status = UsageError.exit_code
        if words:  # With none, the help has been shown.
            show_error(f"{error.format_message().rstrip('.')}. See --help.", status, as_json)
    except Exception as error:
        # Python's own exit code would say that a candidate was refused.
        status = EnvironmentFault.exit_code
        traceback.print_exc()
        show_error(f"flopsmith itself failed: {error!r}. Please report this.", status, as_json)
    leave(status)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"flopsmith {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Those that come before a command."""


def _in_plain_letters(error: UnicodeError) -> tuple[str, int]:
    """For terminals that know only ASCII."""
    assert isinstance(error, UnicodeEncodeError)
    return "".join(
        "u" if each == "µ" else "?" for each in error.object[error.start : error.end]
    ), error.end
