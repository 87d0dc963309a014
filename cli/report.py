"""`flopsmith report`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument

from flopsmith.cli import options
from flopsmith.cli.output import command
from flopsmith.files import expanded
from flopsmith.protocol.errors import UsageError


def report(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder.")],
    as_json: options.Json = False,
) -> None:
    """Write a run's report.html again: one page that needs no network."""
    with command(as_json) as console:
        folder = expanded(run).absolute()
        _require_run(folder)
        from flopsmith.graph.reporting import write_page
        from flopsmith.report.summary import show_page

        page = write_page(folder)
        show_page(folder, console)
        if as_json:
            print(json.dumps({"report": str(page)}))


def _require_run(folder: Path) -> None:
    from flopsmith.store.folder import MANIFEST, require_plain_run

    try:
        if not folder.is_dir():
            problem = "is not a folder" if folder.exists() else "does not exist"
            raise UsageError(f"{folder} {problem}. Name a run folder: one that has {MANIFEST}.")
        if not (folder / MANIFEST).exists() and (inner := sorted(folder.glob(f"*/{MANIFEST}"))):
            raise UsageError(
                f"{folder} is not a run folder, but holds some. Name one, such as "
                f"{inner[-1].parent}."
            )
        require_plain_run(folder)
    except OSError as error:
        raise UsageError(f"{folder} cannot be read: {error.strerror}.") from error
