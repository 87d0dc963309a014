"""The command line. Commands import what they need when they run, so that --help is quick."""

import codecs
import io
import os
import sys
import threading
import traceback
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from flopsmith.cli.accelerate import accelerate
from flopsmith.cli.bench import bench
from flopsmith.cli.check import check
from flopsmith.cli.doctor import doctor
from flopsmith.cli.export import export
from flopsmith.cli.init import init
from flopsmith.cli.mcp import mcp
from flopsmith.cli.output import show_error
from flopsmith.cli.profile import profile
from flopsmith.cli.report import report
from flopsmith.cli.run import run
from flopsmith.cli.scan import scan
from flopsmith.cli.translate import translate
from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.version import __version__

if TYPE_CHECKING:
    from flopsmith.graph.judges import Judges

COMMANDS = (
    *(run, check, profile, translate, bench, scan, accelerate),
    *(export, report, init, doctor, mcp),
)
_FLUSH_SECONDS = 5


def main(arguments: Sequence[str] | None = None, judges: "Judges | None" = None) -> NoReturn:
    """Runs one command and exits. Without `judges`, it has the real ones."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        codecs.register_error("plain", _in_plain_letters)
        sys.stdout.reconfigure(errors="plain")
    words = list(sys.argv[1:] if arguments is None else arguments)
    as_json = "--json" in words
    try:
        status = _parser()(words, prog_name="flopsmith", standalone_mode=False, obj=judges) or 0
    except typer.TyperException as error:
        status = UsageError.exit_code
        if words:  # With none, the help has been shown.
            show_error(f"{error.format_message().rstrip('.')}. See --help.", status, as_json)
    except Exception as error:
        # Python's own exit code would say that a candidate was refused.
        traceback.print_exc()
        message = f"flopsmith itself failed: {error!r}. Please report this."
        status = show_error(message, EnvironmentFault.exit_code, as_json)
    if "langsmith.client" in sys.modules and not _flush_traces():
        sys.stdout.flush()
        warning = f"LangSmith did not answer in {_FLUSH_SECONDS} s, so the trace is incomplete."
        remedy = "Check LANGSMITH_ENDPOINT and the network."
        print(f"warning: {warning} {remedy}", file=sys.stderr, flush=True)
        os._exit(status)  # An ordinary exit would wait for the client's threads.
    sys.exit(status)


@cache
def _parser() -> Any:
    help = "Make a Triton kernel faster, and prove it."
    app = typer.Typer(help=help, no_args_is_help=True, add_completion=False)
    app.callback()(_options)
    for function in COMMANDS:
        app.command()(function)
    return typer.main.get_command(app)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"flopsmith {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Declares the flags that come before a command."""


def _flush_traces() -> bool:
    """Whether LangSmith's client was done in time. Left alone, it retries for many minutes."""
    from langchain_core.tracers.langchain import wait_for_all_tracers

    flushing = threading.Thread(target=wait_for_all_tracers, daemon=True)
    flushing.start()
    flushing.join(_FLUSH_SECONDS)
    return not flushing.is_alive()


def _in_plain_letters(error: UnicodeError) -> tuple[str, int]:
    """Replaces what a terminal that knows only ASCII cannot show."""
    assert isinstance(error, UnicodeEncodeError)
    unknown = error.object[error.start : error.end]
    return "".join("u" if char == "µ" else "?" for char in unknown), error.end
