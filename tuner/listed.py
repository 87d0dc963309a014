"""Makes every value that a kernel's author proposed a choice, whatever the kernel does with it."""

from collections.abc import Iterator

import libcst as cst

from flopsmith.pysource import syntax
from flopsmith.tuner.code import Code
from flopsmith.tuner.edits import Keyword, Number, Place
from flopsmith.tuner.knobs import Knob
from flopsmith.tuner.launches import LaunchSite
from flopsmith.tuner.proposals import CONFIG_DEFAULTS, ConfigList, plain_lists

_Cell = tuple[str, Place, int]
"""A key of the list, a place where the pinned file holds its value, and that value."""


def admit(
    code: Code, sites: list[LaunchSite], knobs: list[Knob], listed: ConfigList
) -> list[dict[Knob, int]]:
    """The list's rows as values of knobs. Widens `knobs`, and adds those that are missing."""
    columns: list[tuple[str, Knob]] = []
    for name, place, start in _cells(code, sites, listed):
        choices = {start, *(row[name] for row in listed.rows if name in row)}
        knob = next((knob for knob in knobs if place in knob.places), None)
        if knob is None and len(choices) > 1:
            uses = _uses(code, sites, place) or [(site, name) for site in sites[:1]]
            knobs.append(knob := Knob(name, "count", start, set(), [place], uses))
        if knob:
            knob.choices |= choices
            columns.append((name, knob))
    return [{knob: row[name] for name, knob in columns if name in row} for row in listed.rows]


def _cells(code: Code, sites: list[LaunchSite], listed: ConfigList) -> Iterator[_Cell]:
    if rows := plain_lists(code).get(listed.owner):
        for name, written in syntax.entries(syntax.items(rows)[0]).items():
            yield from _literals(code, name, [written])
    for site in (site for site in sites if site.kernel.name.value == listed.owner):
        for name in dict.fromkeys(name for row in listed.rows for name in row):
            if name in site.passed:
                yield from _literals(code, name, site.passed[name])
            else:
                start = site.seen[0].options.get(name, CONFIG_DEFAULTS.get(name, 0))
                yield name, Keyword(site.options_call, name), start


def _literals(code: Code, name: str, expressions: list[cst.CSTNode]) -> Iterator[_Cell]:
    for node in code.values(*expressions):
        if (value := syntax.literal(node)) is not None:
            yield name, Number(node), value


def _uses(code: Code, sites: list[LaunchSite], place: Place) -> list[tuple[LaunchSite, str]]:
    if isinstance(place, Keyword):
        return [(site, place.name) for site in sites if site.options_call is place.node]
    return [
        (site, name)
        for site in sites
        for name, expressions in site.passed.items()
        if place.node in code.values(*expressions)
    ]
