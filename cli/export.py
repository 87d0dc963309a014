"""`flopsmith export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flopsmith.cli import options
from flopsmith.cli.output import command


def export(
    run: Annotated[Path, Argument(metavar="RUN", help="The folder of a finished run.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="Default: RUN/export.")] = None,
    sandbox: options.Sandbox = None,
    python: options.Python = None,
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="For each round of checks. Default: 600.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write the winner as a patch, as a PyTorch op, and a test that checks it again."""
    from flopsmith.export.outcome import show_export
    from flopsmith.graph.exporting import export_run

    settings = {"sandbox": sandbox, "python": python, "timeout": timeout}
    with command(as_json) as console:
        done = export_run(run, out, settings, lambda text: console.print(text, style="dim"))
        if as_json:
            print(done.model_dump_json(indent=2, ensure_ascii=True))
        else:
            show_export(done, console)
