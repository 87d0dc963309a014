"""`flopsmith report`."""

import json
import os
from pathlib import Path
from typing import Annotated

from typer import Argument

from flopsmith.cli.command import Command, command
from flopsmith.files import expanded
from flopsmith.protocol.errors import UsageError


@command()
def report(
    cli: Command, run: Annotated[Path, Argument(metavar="RUN", help="Of a run, or of accelerate.")]
) -> None:
    """Write a run's report.html again: one page that needs no network."""
    from flopsmith.report.terminal import show_page
    from flopsmith.store.model_folder import PLAN, write_model_page
    from flopsmith.store.page import write_page

    if os.path.lexists((folder := expanded(run).absolute()) / PLAN):
        page = write_model_page(folder)
    else:
        _require_run(folder)
        page = write_page(folder)
    show_page(folder, cli.console)
    if cli.as_json:
        print(json.dumps({"report": str(page)}))


def _require_run(folder: Path) -> None:
    from flopsmith.store.run_folder import MANIFEST, require_plain_run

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
