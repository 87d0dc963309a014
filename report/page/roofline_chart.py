"""The start, the winner and their peers under the card's roof."""

from typing import NamedTuple

from flopsmith.profiler.units import flops_text, size_text, time_text
from flopsmith.protocol.objective import Basis
from flopsmith.report.page.axes import Axis
from flopsmith.report.page.plot import Label, Mark, Plot, Tick
from flopsmith.report.page.record import Record
from flopsmith.report.page.roof import Roof

_LINE_HEIGHT = 15


class Contender(NamedTuple):
    kind: str
    name: str
    time_us: float
    basis: Basis


def contenders_of(record: Record) -> list[Contender]:
    """The slowest first."""
    result, speed, race = record.result, record.speed, record.bench_race
    if speed is None:
        return []
    native = result.translation.verdict.speed if result.translation else None
    is_eager = result.starts_from_eager
    start = "eager PyTorch" if is_eager else "start" if record.optimizes else "Triton"
    times = (
        ("start", start, speed.start_us),
        ("eager", "eager PyTorch", None if is_eager else speed.torch_us),
        ("compiled", "torch.compile", race.compiled_us if race else None),
        ("best", "best", None if result.best.is_start else speed.time_us),
        ("native", "translation", native.time_us if native else None),
    )
    found = (Contender(kind, name, time, speed.basis) for kind, name, time in times if time)
    return sorted(found, key=lambda each: -each.time_us)


def roofline_chart(roof: Roof, contenders: list[Contender]) -> Plot | None:
    """All do the same needed work, so they differ only in height."""
    if not (roof.flops and contenders):
        return None
    rates = [1e6 * roof.flops / each.time_us for each in contenders]
    x = Axis.log_around([min(roof.intensity, roof.ridge) / 6, max(roof.intensity, roof.ridge) * 6])
    y = Axis.log_around([x.low * roof.bytes_per_s, roof.flops_per_s, *rates])
    plot = Plot("The roofline", x, y, "FLOPs a needed byte", height=280)
    plot.x_ticks = [Tick(plot.across(each), f"{each:,g}") for each in x.ticks()]
    plot.y_ticks = [Tick(plot.down(each), _rate_text(each)) for each in y.ticks()]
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
    for each, rate, height in zip(contenders, rates, heights, strict=True):
        title = f"{each.name}: {flops_text(rate)}/s, {time_text(each.time_us)}, {each.basis}"
        plot.marks.append(Mark(f"{each.kind} {each.basis}", (across, plot.down(rate)), title))
        plot.labels.append(Label(f"{each.kind} {side}", (across, height), each.name))
    plot.marks.sort(key=lambda each: each.kind.startswith("best"))  # In a tie it is on top.
    return plot


def _rate_text(flops: float) -> str:
    return flops_text(flops).removesuffix("FLOP").replace(".0 ", " ").strip()


def _apart(heights: list[float], bottom: int) -> list[float]:
    """Labels of close times are moved off each other. `heights` go from the lowest point up."""
    spread: list[float] = []
    for height in reversed(heights):
        spread.append(max(height, spread[-1] + _LINE_HEIGHT) if spread else height)
    overhang = max(spread[-1] - bottom + _LINE_HEIGHT / 2, 0)
    return [round(each - overhang, 1) for each in reversed(spread)]
