"""The page's charts as shapes: speedup and error by attempt, and the roofline.

Across, shapes lie in percent and down in pixels, so that text never shrinks.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, Self

from flopsmith.judge.verdict import Ratio, Speed
from flopsmith.profiler.units import flops_text, size_text, time_text
from flopsmith.protocol.objective import Basis
from flopsmith.report.page.record import PageRecord, Roof
from flopsmith.report.text import ALLOWED_UNITS, outcome_of, speed_text

_MOST_TICKS = 6
_MARGIN = 0.06
_STRIP_DEPTH = 14
_LINE_HEIGHT = 15
_OUTCOMES = {"good": "faster than the best so far", "slow": "no gain"}

Position = tuple[float, float]


@dataclass(frozen=True)
class Scale:
    """Where a value lies along a chart, and which values get a tick."""

    low: float
    high: float
    is_log: bool = False

    @classmethod
    def log_around(cls, values: Iterable[float]) -> Self:
        """A log axis that holds the values, so that 2x lies as far from 1 as 0.5x."""
        usable = [value for value in values if 0 < value < math.inf] or [1]
        low, high = min(usable), max(usable)
        margin = max((high / low) ** _MARGIN, 1.05)
        return cls(low / margin, high * margin, is_log=True)

    def share(self, value: float) -> float:
        """From 0 to 1. What lies outside is drawn at the edge."""
        value = min(max(self.low, value), self.high)
        if self.is_log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def ticks(self) -> list[float]:
        if not self.is_log or self.high / self.low < 5:
            return self._even_ticks()
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        for digits in ((1, 2, 5), (1, 3), (1,)):
            ticks = self._within(digit * 10.0**power for power in powers for digit in digits)
            if len(ticks) <= _MOST_TICKS:
                break
        return ticks[:: math.ceil(len(ticks) / _MOST_TICKS)]

    def _even_ticks(self) -> list[float]:
        least = (self.high - self.low) / _MOST_TICKS
        power = 10.0 ** math.floor(math.log10(least))
        step = next(digit * power for digit in (1, 2, 5, 10) if digit * power >= least)
        steps = range(math.floor(self.low / step), math.ceil(self.high / step) + 1)
        return self._within(round(number * step, 10) for number in steps)

    def _within(self, values: Iterable[float]) -> list[float]:
        return [value for value in values if self.low <= value <= self.high]


class Tick(NamedTuple):
    at: float
    label: str


class Stroke(NamedTuple):
    kind: str
    start: Position
    end: Position


class Mark(NamedTuple):
    kind: str
    place: Position
    title: str
    attempt: int | None = None
    """Where a click leads."""


class Label(NamedTuple):
    kind: str
    place: Position
    text: str


@dataclass
class Plot:
    """A chart. Each `kind` is a class in the style sheet."""

    description: str
    x: Scale
    y: Scale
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

    def place(self, x: float, y: float) -> Position:
        return self.across(x), self.down(y)

    def stroke(self, kind: str, start: Position, end: Position) -> None:
        self.strokes.append(Stroke(kind, self.place(*start), self.place(*end)))

    def level(self, kind: str, y: float, name: str) -> None:
        self.stroke(kind, (self.x.low, y), (self.x.high, y))
        self.legend[f"line {kind}"] = name


def speedup_chart(record: PageRecord) -> Plot | None:
    attempts = record.result.attempts
    timed = [(attempt, attempt.verdict.speed) for attempt in attempts if attempt.verdict.speed]
    tuned = record.background.tuned_start if record.background else None
    is_confirmed = record.result.status == "done" and not record.result.best.is_start
    final = record.speed if is_confirmed else None
    speeds = [*(speed for _, speed in timed), *filter(None, (tuned, final))]
    if not (attempts or speeds):
        return None
    peers = _peers(record)
    ends = (end for speed in speeds for end in (speed.low, speed.speedup, speed.high) if end)
    y = Scale.log_around([1, *ends, *(speedup for _, speedup in peers.values())])
    last = max((attempt.id for attempt in attempts), default=0)
    plot = _by_attempt(f"Speedup over {record.start_name} by attempt", last, y, bool(final))
    plot.y_ticks = [Tick(plot.down(ratio), f"{ratio:g}x") for ratio in y.ticks()]
    plot.level("start", 1, record.start_name)
    for kind, (name, speedup) in peers.items():
        plot.level(kind, speedup, f"{name}: {speedup:.2f}x")
    steps = [(0, tuned.speedup if tuned else 1)]
    steps += [(attempt.id, speed.speedup) for attempt, speed in timed if attempt.promoted]
    _draw_best_so_far(plot, steps, last)
    if tuned:
        _draw_speed(plot, 0, tuned, "tuned", "The tuned original")
        plot.legend[f"mark tuned {tuned.basis}"] = "the tuned original"
    for attempt, speed in timed:
        kind = "native" if attempt.agent == "translator" else outcome_of(attempt)[1]
        _draw_speed(plot, attempt.id, speed, kind, f"Attempt {attempt.id}", attempt.id)
        plot.legend[f"mark {kind} {speed.basis}"] = _OUTCOMES.get(kind, "translation")
    _draw_untimed(plot, record)
    if final:
        _draw_speed(plot, plot.x.high - _margin(last), final, "best", "The winner, judged again")
        plot.legend[f"mark best {final.basis}"] = "the winner, judged again"
    return plot


def error_chart(record: PageRecord) -> Plot | None:
    attempts = record.result.attempts
    checked = [(attempt.id, found) for attempt in attempts if (found := attempt.verdict.accuracy)]
    if len(checked) < 2:
        return None
    y = Scale(0, 1.1 * ALLOWED_UNITS)
    plot = _by_attempt("Error by attempt, in units", attempts[-1].id, y, has_final=False)
    plot.height = 130
    plot.y_ticks = [Tick(plot.down(units), str(units)) for units in range(ALLOWED_UNITS + 1)]
    plot.level("limit", ALLOWED_UNITS, "allowed")
    for number, accuracy in checked:
        for kind, norm, units in (
            ("tuned", "L2 norm", accuracy.l2_units),
            ("best", "max norm", accuracy.max_units),
        ):
            title = f"Attempt {number}: {units:.2f} units in {norm}"
            plot.marks.append(Mark(kind, plot.place(number, units), title, number))
            plot.legend[f"mark {kind}"] = norm
    return plot


def _by_attempt(description: str, last: int, y: Scale, has_final: bool) -> Plot:
    end = last + has_final * max(1, last / 7)
    plot = Plot(description, Scale(-_margin(last), end + _margin(last)), y, "attempt")
    numbers = (tick for tick in Scale(0, max(last, 1)).ticks() if tick == int(tick) <= last)
    plot.x_ticks = [Tick(plot.across(number), f"{number:,.0f}") for number in numbers]
    if has_final:
        plot.x_ticks.append(Tick(plot.across(end), "final"))
    return plot


def _margin(last: int) -> float:
    return max(0.3, last / 40)


def _peers(record: PageRecord) -> dict[str, tuple[str, float]]:
    """By kind: the name, and the speedup over the start in the timing that had them both."""
    peers, speed = {}, record.speed
    if speed and speed.torch_us and not record.result.starts_from_eager:
        basis = ", estimated" if speed.basis == "estimated" else ""
        ratio = _over_the_start(speed, speed.torch_us, speed.over_torch)
        peers["eager"] = f"eager PyTorch{basis}", ratio
    if speed and speed.compiled_us:
        ratio = _over_the_start(speed, speed.compiled_us, speed.over_compiled)
        peers["compiled"] = "torch.compile", ratio
    return peers


def _over_the_start(speed: Speed, peer_us: float, over_peer: Ratio | None) -> float:
    """A peer's speedup. With several workloads that is a geomean, and no ratio of two sums."""
    if over_peer and len(speed.workloads) > 1:
        return speed.speedup / over_peer.speedup
    return speed.start_us / peer_us


def _draw_best_so_far(plot: Plot, steps: list[tuple[int, float]], last: int) -> None:
    if len(steps) == 1 and steps[0][1] == 1:
        return
    for (number, speedup), (later, faster) in pairwise([*steps, (last, steps[-1][1])]):
        plot.stroke("best", (number, speedup), (later, speedup))
        plot.stroke("best", (later, speedup), (later, faster))
    plot.legend["line best"] = "best so far"


def _draw_speed(
    plot: Plot, x: float, speed: Speed, kind: str, name: str, attempt: int | None = None
) -> None:
    if speed.low is not None and speed.high is not None:
        plot.stroke(f"interval {kind}", (x, speed.low), (x, speed.high))
        for across, down in (plot.place(x, speed.low), plot.place(x, speed.high)):
            # A short, thick stroke: its width is in pixels, which a place across is not.
            plot.strokes.append(Stroke(f"cap {kind}", (across, down - 0.5), (across, down + 0.5)))
    title = f"{name}: {speed_text(speed)}"
    plot.marks.append(Mark(f"{kind} {speed.basis}", plot.place(x, speed.speedup), title, attempt))


def _draw_untimed(plot: Plot, record: PageRecord) -> None:
    for attempt in record.result.attempts:
        if attempt.verdict.speed:
            continue
        failure = attempt.verdict.failure
        kind, outcome = ("failed", f"failed ({failure.kind})") if failure else ("start", "no time")
        place = plot.across(attempt.id), plot.height + _STRIP_DEPTH
        plot.marks.append(Mark(kind, place, f"Attempt {attempt.id}: {outcome}", attempt.id))
        plot.legend[f"mark {kind}"] = "failed" if failure else "not timed"
        plot.has_strip = True


class Point(NamedTuple):
    kind: str
    name: str
    time_us: float
    basis: Basis


def roofline_points(record: PageRecord) -> list[Point]:
    """The start, the winner and their peers, the slowest first."""
    result, speed = record.result, record.speed
    if speed is None:
        return []
    native = result.translation.verdict.speed if result.translation else None
    is_eager = result.starts_from_eager
    start = "eager PyTorch" if is_eager else "original" if record.optimizes else "Triton"
    times = (
        ("start", start, speed.start_us),
        ("eager", "eager PyTorch", None if is_eager else speed.torch_us),
        ("compiled", "torch.compile", speed.compiled_us),
        ("best", "best", None if result.best.is_start else speed.time_us),
        ("native", "translation", native.time_us if native else None),
    )
    found = (Point(kind, name, time, speed.basis) for kind, name, time in times if time)
    return sorted(found, key=lambda point: -point.time_us)


def roofline_chart(roof: Roof, points: list[Point]) -> Plot | None:
    """The points under the card's roof. All do the same work, so they differ only in height."""
    if not (roof.flops and points):
        return None
    rates = [1e6 * roof.flops / point.time_us for point in points]
    x = Scale.log_around([min(roof.intensity, roof.ridge) / 6, max(roof.intensity, roof.ridge) * 6])
    y = Scale.log_around([x.low * roof.bytes_per_s, roof.flops_per_s, *rates])
    plot = Plot("The roofline", x, y, "FLOPs a needed byte", height=280)
    plot.x_ticks = [Tick(plot.across(tick), f"{tick:,g}") for tick in x.ticks()]
    plot.y_ticks = [Tick(plot.down(rate), _rate_text(rate)) for rate in y.ticks()]
    ridge = roof.ridge, roof.flops_per_s
    plot.stroke("roof", (x.low, x.low * roof.bytes_per_s), ridge)
    plot.stroke("roof", ridge, (x.high, roof.flops_per_s))
    limit = min(roof.flops_per_s, roof.intensity * roof.bytes_per_s)
    plot.stroke("guide", (roof.intensity, y.low), (roof.intensity, limit))
    limits = f"{size_text(roof.bytes_per_s)}/s and {flops_text(roof.flops_per_s)}/s"
    plot.legend["line roof"] = f"{limits}, {'measured' if roof.measured else 'estimated'}"
    across = plot.across(roof.intensity)
    side = "left" if across > 60 else "right"
    heights = _apart([plot.down(rate) for rate in rates], plot.height)
    for point, rate, height in zip(points, rates, heights, strict=True):
        title = f"{point.name}: {flops_text(rate)}/s, {time_text(point.time_us)}, {point.basis}"
        plot.marks.append(Mark(f"{point.kind} {point.basis}", (across, plot.down(rate)), title))
        plot.labels.append(Label(f"{point.kind} {side}", (across, height), point.name))
    plot.marks.sort(key=lambda mark: mark.kind.startswith("best"))  # In a tie it is on top.
    return plot


def _rate_text(flops: float) -> str:
    return flops_text(flops).removesuffix("FLOP").replace(".0 ", " ").strip()


def _apart(heights: list[float], bottom: int) -> list[float]:
    """Moves the labels of close times off one another. `heights` go from the lowest point up."""
    spread: list[float] = []
    for height in reversed(heights):
        spread.append(max(height, spread[-1] + _LINE_HEIGHT) if spread else height)
    overhang = max(spread[-1] - bottom + _LINE_HEIGHT / 2, 0)
    return [round(height - overhang, 1) for height in reversed(spread)]
