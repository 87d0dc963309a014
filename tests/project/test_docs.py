"""The docs' links lead somewhere, and their commands name files and flags that exist."""

import re
import shlex

import pytest
import typer

from flopsmith.cli.app import COMMANDS
from tests.support.machine import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def links(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    targets = re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", text)
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in targets]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def flags_of(name):
    app = typer.Typer(add_completion=False)
    app.command()(next(function for function in COMMANDS if function.__name__ == name))
    parameters = typer.main.get_command(app).params
    return {flag for found in parameters for flag in (*found.opts, *found.secondary_opts)}


@every_page
def test_links_resolve(page):
    broken = [
        (path, anchor)
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {path for path, _ in links(PAGES[0])}


@every_page
def test_commands_name_flags_and_files_that_exist(page):
    blocks = FENCE.findall(page.read_text(encoding="utf-8").replace("\\\n", ""))
    script = "".join(text for language, text in blocks if language == "sh")
    for name, arguments in re.findall(r"^(?:\S+=\S+ )*flopsmith (\w+)(.*)", script, re.M):
        words = shlex.split(arguments, comments=True)
        assert {word for word in words if word.startswith("--")} <= flags_of(name)
        for path in re.findall(r"(?<![\w/])(?:examples|benchmarks)/[\w/.]+", arguments):
            assert (ROOT / path).exists(), path
