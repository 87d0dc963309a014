"""The command line. Commands import what they need when they run, so that --help is quick."""

import io
import sys
from collections.abc import Sequence

import typer

from flopsmith.cli.check import check
from flopsmith.cli.doctor import doctor
from flopsmith.cli.profile import profile
from flopsmith.cli.run import run


def main(arguments: Sequence[str] | None = None) -> None:
    app = typer.Typer(
        help="Make a Triton kernel faster, and prove it.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for each in (run, check, profile, doctor):
        app.command()(each)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # For terminals that know only ASCII.
    app(arguments, prog_name="flopsmith")
