"""`flopsmith doctor`."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import typer

from flopsmith.protocol.errors import EnvironmentFault, FlopsmithError

if TYPE_CHECKING:
    from flopsmith.judge.doctor import Finding

_COLOURS = {"ok": "green", "limited": "yellow", "broken": "red"}


def doctor(
    python: Annotated[
        Path | None, typer.Option(help="Examine this interpreter's torch and Triton.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="The model that a run would use.")] = None,
    base_url: Annotated[str | None, typer.Option(help="Its OpenAI-compatible endpoint.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Say what this machine has, and how to mend what it lacks."""
    from flopsmith.judge.doctor import examine_machine

    findings = [*examine_machine(python), _examine_model(model, base_url)]
    can_run = all(finding.status != "broken" for finding in findings)
    if as_json:
        report = {"can_run": can_run, "findings": [finding.model_dump() for finding in findings]}
        print(json.dumps(report, indent=2))
    else:
        _show(findings)
    if not can_run:
        raise typer.Exit(EnvironmentFault.exit_code)


def _examine_model(name: str | None, base_url: str | None) -> "Finding":
    """Sends no request, and shows neither the key nor the parts of a URL that can hold one."""
    from flopsmith.agents.models import default_base_url, default_model_name, open_model
    from flopsmith.judge.doctor import Finding

    name = name or default_model_name()
    if name == "builtin":
        remedy = "To have a model rewrite kernels, set OPENAI_API_KEY, or --model and --base-url."
        return Finding(name="model", status="limited", found="builtin (no model)", remedy=remedy)
    if name == "manual" or name.startswith("replay:"):
        return Finding(name="model", status="ok", found=name)
    try:
        open_model(name, base_url)
    except FlopsmithError as error:
        return Finding(name="model", status="limited", found=name, remedy=str(error))
    url = base_url or default_base_url()
    host = urlsplit(url).netloc.rpartition("@")[2] if url else "api.openai.com"
    key = "with a key" if os.environ.get("OPENAI_API_KEY", "").strip() else "without a key"
    return Finding(name="model", status="ok", found=f"{name} at {host}, {key} (not contacted)")


def _show(findings: "list[Finding]") -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table.grid(
        Column(no_wrap=True), Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2)
    )
    for finding in findings:
        detail = Text(finding.found)
        if finding.remedy:
            detail.append(f"\n{finding.remedy}", style="dim")
        table.add_row(finding.name, Text(finding.status, style=_COLOURS[finding.status]), detail)
    Console().print(table)
