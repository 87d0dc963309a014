"""A chart as shapes. Across they lie in percent and down in pixels, so text never shrinks."""

from dataclasses import dataclass, field
from typing import NamedTuple

from flopsmith.report.page.axes import Axis

Place = tuple[float, float]


class Tick(NamedTuple):
    at: float
    label: str


class Stroke(NamedTuple):
    kind: str
    start: Place
    end: Place


class Mark(NamedTuple):
    kind: str
    place: Place
    title: str
    attempt: int | None = None
    """Where a click leads."""


class Label(NamedTuple):
    kind: str
    place: Place
    text: str


@dataclass
class Plot:
    """A `kind` is a class in the style sheet."""

    description: str
    x: Axis
    y: Axis
    x_title: str
    height: int = 260
    has_strip: bool = False
    """Below the axis, for attempts that have no value."""
    x_ticks: list[Tick] = field(default_factory=list)
    y_ticks: list[Tick] = field(default_factory=list)
    strokes: list[Stroke] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    legend: dict[str, str] = field(default_factory=dict)
    """By kind."""

    def across(self, x: float) -> float:
        return round(100 * self.x.share(x), 2)

    def down(self, y: float) -> float:
        return round(self.height * (1 - self.y.share(y)), 1)

    def place(self, x: float, y: float) -> Place:
        return self.across(x), self.down(y)

    def stroke(self, kind: str, start: Place, end: Place) -> None:
        self.strokes.append(Stroke(kind, self.place(*start), self.place(*end)))

    def level(self, kind: str, y: float, name: str) -> None:
        self.stroke(kind, (self.x.low, y), (self.x.high, y))
        self.legend[f"line {kind}"] = name
