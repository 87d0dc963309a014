"""`flopsmith scan`."""

from typing import Annotated

from typer import Argument, Option

from flopsmith.cli.command import Command, command
from flopsmith.store.settings import OF_THE_SCAN, Settings

APP_HELP = "A Python file with build() and step(*built), or the name of a built-in model."


@command("out", *OF_THE_SCAN, "target", "sandbox", "python")
def scan(
    cli: Command,
    app: Annotated[str, Argument(metavar="APP.py", help=APP_HELP)],
    region: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Write this region's task, however low it ranks. May repeat."),
    ] = None,
) -> None:
    """Say where a whole model's step spends its time, and what is worth a kernel."""
    from flopsmith.graph.scanning import scan_to_folder
    from flopsmith.report.scan import show_scan
    from flopsmith.report.terminal import say

    def show_step(text: str) -> None:
        say([text], "Scan", "dim", cli.console)

    settings = Settings.of(cli.given)
    summary = scan_to_folder(app, region or [], settings, cli.judges, show_step)
    say(cli.judges.isolation(settings).gaps, "Not isolated", "yellow", cli.console)
    if not cli.answer(summary):
        show_scan(summary, app, cli.console)
