"""`flopsmith export`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flopsmith.cli.command import Command, command


@command("sandbox", "python")
def export(
    cli: Command,
    run: Annotated[Path, Argument(metavar="RUN", help="The folder of a finished run.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="Default: RUN/export.")] = None,
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="For each round of checks. Default: 600.")
    ] = None,
) -> None:
    """Write the winner as a patch, as a PyTorch op, and a test that checks it again."""
    from flopsmith.export.outcome import show_export
    from flopsmith.graph.exporting import export_run

    working = partial(cli.console.print, style="dim")
    done = export_run(run, out, cli.given | {"timeout": timeout}, working, cli.judges)
    if not cli.answer(done):
        show_export(done, cli.console)
