"""`flopsmith doctor`."""

import os
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from flopsmith.cli.command import Command, command
from flopsmith.protocol.errors import EnvironmentFault, FlopsmithError
from flopsmith.store.settings import BUILTIN, needs_no_endpoint

if TYPE_CHECKING:
    from rich.console import Console

    from flopsmith.judge.doctor import Diagnostic

_COLOURS = {"ok": "green", "limited": "yellow", "broken": "red"}


@command("sandbox", "python", "model", "base_url")
def doctor(cli: Command) -> int:
    """Judge a small kernel, and say what this machine has and how to mend what it lacks."""
    from flopsmith.judge.doctor import check_machine

    report = check_machine(cli.given["sandbox"] or "auto", cli.given["python"])
    report.findings.append(_check_model(cli.given["model"], cli.given["base_url"]))
    if cli.as_json:
        print(report.as_public_json())
    else:
        _show(report.findings, cli.console)
    return 0 if report.can_run else EnvironmentFault.exit_code


def _check_model(name: str | None, base_url: str | None) -> "Diagnostic":
    """Names the model that a run would use. It sends no request, and shows no key."""
    from flopsmith.agents.models import default_base_url, default_model_name, open_model
    from flopsmith.judge.doctor import Diagnostic

    name = name or default_model_name()
    if name == BUILTIN:
        remedy = "To have a model rewrite kernels, set OPENAI_API_KEY, or --model and --base-url."
        return Diagnostic(name="model", status="limited", found="builtin (no model)", remedy=remedy)
    if needs_no_endpoint(name):
        return Diagnostic(name="model", status="ok", found=name)
    try:
        open_model(name, base_url)
    except FlopsmithError as error:
        return Diagnostic(name="model", status="limited", found=name, remedy=str(error))
    url = base_url or default_base_url()
    host = urlsplit(url).netloc.rpartition("@")[2] if url else "api.openai.com"
    key = "with a key" if os.environ.get("OPENAI_API_KEY", "").strip() else "without a key"
    return Diagnostic(name="model", status="ok", found=f"{name} at {host}, {key} (not contacted)")


def _show(findings: "list[Diagnostic]", console: "Console") -> None:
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
    console.print(table)
