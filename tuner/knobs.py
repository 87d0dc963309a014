"""The numbers in a file that may change without changing its result, and where each is written."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import starmap
from math import prod
from typing import Literal

import libcst as cst

from flopsmith.protocol.machine import Card
from flopsmith.pysource import syntax
from flopsmith.pysource.dataflow import Code
from flopsmith.tuner.launch_sites import (
    CONFIG_DEFAULTS,
    LaunchSite,
    divides_by,
    find_divisions,
    likeliest,
    repeats,
)

Kind = Literal["size", "count", "group", "warps", "stages", "amd"]

_LARGEST_SIZE = 2**16
_SMALLEST_DOT = 16
_GROUPS = (1, 4, 8, 16, 32)
_LOOP_STAGES = (1, 2, 3, 4)


@dataclass(frozen=True)
class Number:
    """An expression that the value replaces."""

    node: cst.CSTNode
    offset: int = 0
    """-1 for the 1023 in `(n + 1023) // 1024`."""

    def with_value(self, value: int, node: cst.CSTNode) -> cst.CSTNode:
        if syntax.flag(node) is not None:
            return cst.Name(str(bool(value)))
        return cst.Integer(str(value + self.offset))


@dataclass(frozen=True)
class Cap:
    """A computed size, which becomes `min(size, value)`."""

    node: cst.CSTNode

    def with_value(self, value: int, node: cst.CSTNode) -> cst.CSTNode:
        size, limit = cst.ensure_type(node, cst.Call), cst.Integer(str(value))
        return cst.Call(cst.Name("min"), [cst.Arg(size), cst.Arg(limit)])


@dataclass(frozen=True)
class Keyword:
    """An argument that a call does not have yet."""

    node: cst.Call
    name: str

    def with_value(self, value: int, node: cst.CSTNode) -> cst.CSTNode:
        call = cst.ensure_type(node, cst.Call)
        # `triton.Config` takes only a few options as keywords, and the others among its constants.
        if not syntax.is_call(call, "Config") or self.name in CONFIG_DEFAULTS:
            return syntax.add_keywords(call, {self.name: value})
        table = cst.ensure_type(call.args[0].value, cst.Dict)
        entry = cst.DictElement(cst.SimpleString(f'"{self.name}"'), cst.Integer(str(value)))
        return call.with_deep_changes(table, elements=[*table.elements, entry])


Place = Number | Cap | Keyword
"""Where a knob's value is written."""


@dataclass(eq=False)
class Knob:
    """One parameter of the search."""

    label: str
    kind: Kind
    start: int
    choices: set[int]
    places: list[Place]
    """All take the knob's value together."""
    uses: list[tuple[LaunchSite, str]] = field(default_factory=list)
    """The launches that it reaches, and its name in each."""

    @property
    def is_option(self) -> bool:
        """Whether it only steers the compiler, and so should not be able to break a kernel."""
        return self.kind in ("warps", "stages", "amd")


def find_knobs(code: Code, sites: list[LaunchSite], card: Card) -> list[Knob]:
    found, fixed = [], set()
    for site in sites:
        free, whole = _constant_knobs(code, site)
        found += free
        fixed |= whole
        if site.seen:
            found += [*_grid_knobs(code, site), *_loop_knobs(site), *_options(code, site, card)]
    return [
        knob
        for knob in _merge(found)
        if len(knob.choices) > 1
        and any(site.seen for site, _ in knob.uses)
        and not (knob.kind == "size" and fixed.intersection(knob.places))
    ]


@dataclass
class _Origin:
    """Where one constant of a launch gets its value."""

    name: str
    place: Number | Cap
    value: int
    largest: int = _LARGEST_SIZE
    followers: list[Place] = field(default_factory=list)
    counted: bool = False
    """Whether the host counts blocks of this size."""


def _constant_knobs(code: Code, site: LaunchSite) -> tuple[list[Knob], set[Place]]:
    """The free constants of a launch, and the places of blocks that must stay as they are."""
    origins = [
        origin
        for name, expressions in (site.passed | site.constants).items()
        if name in site.usage.names
        for origin in _origins(code, site, name, expressions)
    ]
    _follow_divisions(code, site, origins)
    knobs: list[Knob] = []
    whole: set[Place] = set()
    for origin in origins:
        kind = _kind(site, origin)
        if kind == "count":
            origin.followers += _equal_axes(code, site, origin.value)
        if kind:
            choices = {origin.value, *_choices(site, origin, kind)}
            places, uses = [origin.place, *origin.followers], [(site, origin.name)]
            knobs.append(Knob(origin.name, kind, origin.value, choices, places, uses))
        elif origin.name in site.usage.extents:
            whole.add(origin.place)
    return knobs, whole


def _origins(
    code: Code, site: LaunchSite, name: str, expressions: list[cst.CSTNode]
) -> Iterator[_Origin]:
    seen = site.seen_values(name)
    if site.seen and not seen and name in site.passed:
        return  # No constexpr, or no integer.
    for node in code.values(*expressions):
        value = syntax.integer(node)
        if value and (value in seen or not seen):
            yield _Origin(name, Number(node), value)
        elif seen:
            yield from _caps(code, name, node, max(seen))


def _caps(code: Code, name: str, node: cst.CSTNode, seen: int) -> list[_Origin]:
    """The limit on a size that is computed from the input. One is added if there is none."""
    if not isinstance(node, cst.Call) or not syntax.is_call(node, "min", "max", "next_power_of_2"):
        return []
    operands = code.values(*(arg.value for arg in node.args))
    if syntax.is_call(node, "min"):
        for operand in operands:
            if (limit := syntax.integer(operand)) and limit >= seen:
                largest = _LARGEST_SIZE if limit == seen else seen
                return [_Origin(name, Number(operand), seen, largest)]
    inner = [cap for operand in operands for cap in _caps(code, name, operand, seen)]
    if inner or not syntax.is_call(node, "next_power_of_2"):
        return inner[:1]
    return [_Origin(name, Cap(node), seen, seen)]


def _follow_divisions(code: Code, site: LaunchSite, origins: list[_Origin]) -> None:
    """Notes which constants the host divides by, and the numbers there that repeat them."""
    for division in find_divisions(code, site):
        owners = [o for o in origins if divides_by(code, division, o.name, o.place.node)]
        if not owners:
            alike = [o for o in origins if repeats(code, division, o.value)]
            names = likeliest(code, site, division, [o.name for o in alike])
            owners = [origin for origin in alike if origin.name in names]
            for origin in owners:
                origin.followers += starmap(Number, repeats(code, division, origin.value))
        for origin in owners:
            origin.counted |= division.counts


def _kind(site: LaunchSite, origin: _Origin) -> Kind | None:
    """What kind of knob a constant is, or None if a change of it would change the result."""
    usage, name = site.usage, origin.name
    if name in usage.stages:
        return "stages"
    if usage.orders_tiles(name) and not origin.counted:
        return "group"
    if name in usage.extents:
        return "size" if origin.counted or usage.loops_follow(name) else None
    return "count" if usage.loops_follow(name) or (origin.counted and usage.axes(name)) else None


def _choices(site: LaunchSite, origin: _Origin, kind: Kind) -> list[int]:
    if kind in ("group", "stages"):
        return list(_GROUPS if kind == "group" else _LOOP_STAGES)
    smallest = min(origin.value, _SMALLEST_DOT) if kind == "size" and site.has_dot else 1
    largest = origin.largest
    axes = site.usage.axes(origin.name)
    if site.seen and axes and not site.usage.loops_follow(origin.name):
        # Once one block covers the whole length, a larger one only adds masked lanes.
        programs = max(prod(launch.grid[axis] for axis in axes) for launch in site.seen)
        largest = min(largest, origin.value * (2 * programs - 1))
    return [value for value in _doublings(origin.value) if smallest <= value <= largest]


def _doublings(value: int) -> list[int]:
    shifts = range(_LARGEST_SIZE.bit_length())
    halves = [value >> shift for shift in shifts if value % (1 << shift) == 0]
    return [v for v in (*halves, *(value << shift for shift in shifts)) if v <= _LARGEST_SIZE]


def _equal_axes(code: Code, site: LaunchSite, value: int) -> list[Number]:
    """The grid's dimensions that repeat a number of splits or of persistent programs."""
    nodes = code.values(*(expression for _, expression in site.axes))
    minima = [node for node in nodes if isinstance(node, cst.Call) and syntax.is_call(node, "min")]
    limits = [arg.value for call in minima for arg in call.args]
    return [Number(node) for node in code.values(*nodes, *limits) if syntax.integer(node) == value]


def _grid_knobs(code: Code, site: LaunchSite) -> Iterator[Knob]:
    """The grid's dimensions that the kernel reads, and so shares its work among at any size."""
    for axis, expression in site.axes:
        for node in code.values(expression) if axis in site.usage.counted_axes else []:
            value = syntax.integer(node)
            if value and any(launch.grid[axis] == value for launch in site.seen):
                name, choices = f"grid[{axis}]", {value, *_doublings(value)}
                yield Knob(name, "count", value, choices, [Number(node)], [(site, name)])


def _loop_knobs(site: LaunchSite) -> Iterator[Knob]:
    """The number in `tl.range(..., num_stages=2)`."""
    for node in syntax.walk(site.kernel.body):
        stages = syntax.keywords(node).get("num_stages") if isinstance(node, cst.Call) else None
        if stages and (value := syntax.integer(stages)):
            name, choices = "loop stages", {value, *_LOOP_STAGES}
            yield Knob(name, "stages", value, choices, [Number(stages)], [(site, name)])


def option_defaults(card: Card) -> dict[str, int]:
    if card.vendor == "nvidia":
        return {"num_warps": 4, "num_stages": 3}
    amd_only = {"waves_per_eu": 0, "matrix_instr_nonkdim": 0, "kpack": 1}
    return {"num_warps": 4, "num_stages": 2} | amd_only


def _option_choices(site: LaunchSite, card: Card) -> Iterator[tuple[str, Kind, tuple[int, ...]]]:
    amd = card.vendor == "amd"
    yield "num_warps", "warps", (1, 2, 4, 8, 16) if amd else (1, 2, 4, 8, 16, 32)
    # The launch option pipelines only the loads that feed a dot in a loop.
    if site.has_dot and site.usage.has_loop:
        yield "num_stages", "stages", (1, 2, 3) if amd else (1, 2, 3, 4, 5, 6)
    if amd and site.has_dot:
        yield "matrix_instr_nonkdim", "amd", (0, 16, 32)
    if card.target == "gfx942" and site.has_dot:
        yield "kpack", "amd", (1, 2)
    if amd:
        yield "waves_per_eu", "amd", (0, 2, 3, 4)


def _options(code: Code, site: LaunchSite, card: Card) -> Iterator[Knob]:
    for name, kind, choices in _option_choices(site, card):
        seen = site.seen_values(name) or {option_defaults(card)[name]}
        written = site.passed.get(name, [])
        starts: list[tuple[list[Place], int]] = [
            ([Number(node)], value)
            for node in code.values(*written)
            if (value := syntax.integer(node)) is not None and value in seen
        ]
        if not starts:
            places: list[Place] = [Number(node) for node in written]
            starts = [(places or [Keyword(site.options_call, name)], max(seen))]
        for places, start in starts:
            yield Knob(name, kind, start, {start, *choices}, places, [(site, name)])


def _merge(knobs: list[Knob]) -> list[Knob]:
    """Joins the knobs that share a place in the file, since they can only move as one."""
    merged: list[Knob] = []
    for knob in knobs:
        first, *others = [*(k for k in merged if set(k.places) & set(knob.places)), knob]
        for other in others:
            first.choices = first.choices & other.choices | {first.start}
            first.places = list(dict.fromkeys(first.places + other.places))
            first.uses += other.uses
            first.label = "=".join(dict.fromkeys(name for _, name in first.uses))
        merged = [k for k in merged if k not in others] + ([] if others else [first])
    return merged


def make_labels_unique(code: Code, knobs: list[Knob]) -> None:
    for knob in _namesakes(knobs):
        knob.label = f"{knob.uses[0][0].kernel.name.value}.{knob.label}"
    for knob in _namesakes(knobs):
        knob.label += f" (line {code.lines(knob.places[0].node).start})"
    for number, knob in enumerate(_namesakes(knobs), 1):
        knob.label += f" #{number}"


def _namesakes(knobs: list[Knob]) -> list[Knob]:
    counts = Counter(knob.label for knob in knobs)
    return [knob for knob in knobs if counts[knob.label] > 1]
