"""`flopsmith doctor`."""

from typing import TYPE_CHECKING

from flopsmith.agents.access.providers import keys_in_environment
from flopsmith.agents.access.secrets import redacted
from flopsmith.cli.command import Command, command
from flopsmith.protocol.errors import EnvironmentFault, FlopsmithError
from flopsmith.store.settings import BUILTIN, Given, Settings, opens_no_model

if TYPE_CHECKING:
    from rich.console import Console

    from flopsmith.judge.doctor import Diagnostic

_COLOURS = {"ok": "green", "limited": "yellow", "broken": "red"}


@command("sandbox", "python", "model", "base_url", "reasoning_effort", "max_output_tokens")
def doctor(cli: Command) -> int:
    """Judge a small kernel, and say what this machine has and how to mend what it lacks."""
    from flopsmith.judge.doctor import check_machine

    report = check_machine(cli.given["sandbox"] or "auto", cli.given["python"])
    report.findings.append(_check_model(cli.given))
    if cli.as_json:
        print(report.as_public_json())
    else:
        _show(report.findings, cli.console)
    return 0 if report.can_run else EnvironmentFault.exit_code


def _check_model(given: Given) -> "Diagnostic":
    """Names the model that a run would use. It sends no request, and shows no key."""
    from flopsmith.agents import models
    from flopsmith.judge.doctor import Diagnostic

    settings = Settings.without_models(given)
    name = given["model"] or models.default_model_name(settings.base_url)
    if name == BUILTIN:
        remedy = f"To have a model rewrite kernels, {models.HOW_TO_GET_A_MODEL}."
        remedy = models.unusable_key() or remedy
        return Diagnostic(name="model", status="limited", found="builtin (no model)", remedy=remedy)
    if opens_no_model(name):
        return Diagnostic(name="model", status="ok", found=name)
    options = models.ModelOptions(settings.reasoning_effort, settings.max_output_tokens)
    try:
        model = models.open_model(name, settings.base_url, options)
    except FlopsmithError as error:
        shown = redacted(name, keys_in_environment())
        return Diagnostic(name="model", status="limited", found=shown, remedy=str(error))
    return Diagnostic(name="model", status="ok", found=f"{model.whereabouts} (not contacted)")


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
