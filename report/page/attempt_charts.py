"""Speedup and error, attempt by attempt."""

from itertools import pairwise

from flopsmith.agents.attempt import GOOD_SPEEDUP
from flopsmith.judge.verdict import Speed
from flopsmith.report.page.axes import Axis
from flopsmith.report.page.plot import Mark, Plot, Stroke, Tick
from flopsmith.report.page.record import Record
from flopsmith.report.text import speed_text

ALLOWED_UNITS = 3
"""As in the referee, which cannot be imported without torch."""
_STRIP_DEPTH = 14
_ROUTES = {"good": f"good: over {GOOD_SPEEDUP}x", "slow": "slow"}


def speedup_chart(record: Record) -> Plot | None:
    attempts = record.result.attempts
    timed = [(each, each.verdict.speed) for each in attempts if each.verdict.speed]
    tuned = record.background.tuned_start if record.background else None
    is_confirmed = record.result.status == "done" and not record.result.best.is_start
    final = record.speed if is_confirmed else None
    speeds = [*(speed for _, speed in timed), *filter(None, (tuned, final))]
    if not (attempts or speeds):
        return None
    peers = _peers(record)
    ends = (end for each in speeds for end in (each.low, each.speedup, each.high) if end)
    y = Axis.log_around([1, *ends, *(speedup for _, speedup in peers.values())])
    last = max((each.id for each in attempts), default=0)
    plot = _by_attempt(f"Speedup over {record.start_name} by attempt", last, y, bool(final))
    plot.y_ticks = [Tick(plot.down(each), f"{each:g}x") for each in y.ticks()]
    plot.level("start", 1, record.start_name)
    for kind, (name, speedup) in peers.items():
        plot.level(kind, speedup, f"{name}: {speedup:.2f}x")
    steps = [(0, tuned.speedup if tuned else 1)]
    steps += [(each.id, speed.speedup) for each, speed in timed if each.promoted]
    _draw_best_so_far(plot, steps, last)
    if tuned:
        _draw_speed(plot, 0, tuned, "tuned", "The tuned start")
        plot.legend[f"mark tuned {tuned.basis}"] = "the tuned start"
    for attempt, speed in timed:
        kind = "native" if attempt.agent == "translator" else attempt.route
        _draw_speed(plot, attempt.id, speed, kind, f"Attempt {attempt.id}", attempt.id)
        plot.legend[f"mark {kind} {speed.basis}"] = _ROUTES.get(kind, "translation")
    _draw_untimed(plot, record)
    if final:
        _draw_speed(plot, plot.x.high - _margin(last), final, "best", "The winner, judged again")
        plot.legend[f"mark best {final.basis}"] = "the winner, judged again"
    return plot


def error_chart(record: Record) -> Plot | None:
    attempts = record.result.attempts
    checked = [(each.id, each.verdict.accuracy) for each in attempts if each.verdict.accuracy]
    if len(checked) < 2:
        return None
    y = Axis(0, 1.1 * ALLOWED_UNITS)
    plot = _by_attempt("Error by attempt, in units", attempts[-1].id, y, has_final=False)
    plot.height = 130
    plot.y_ticks = [Tick(plot.down(each), str(each)) for each in range(ALLOWED_UNITS + 1)]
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


def _by_attempt(description: str, last: int, y: Axis, has_final: bool) -> Plot:
    end = last + has_final * max(1, last / 7)
    plot = Plot(description, Axis(-_margin(last), end + _margin(last)), y, "attempt")
    numbers = (each for each in Axis(0, max(last, 1)).ticks() if each == int(each) <= last)
    plot.x_ticks = [Tick(plot.across(each), f"{each:,.0f}") for each in numbers]
    if has_final:
        plot.x_ticks.append(Tick(plot.across(end), "final"))
    return plot


def _margin(last: int) -> float:
    return max(0.3, last / 40)


def _peers(record: Record) -> dict[str, tuple[str, float]]:
    """By kind: the name, and the speedup over the start in the timing that had them both."""
    peers, speed, race = {}, record.speed, record.bench_race
    if speed and speed.torch_us and not record.result.starts_from_eager:
        basis = ", estimated" if speed.basis == "estimated" else ""
        peers["eager"] = f"eager PyTorch{basis}", speed.start_us / speed.torch_us
    if race and race.compiled_us:
        peers["compiled"] = "torch.compile", race.start_us / race.compiled_us
    return peers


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


def _draw_untimed(plot: Plot, record: Record) -> None:
    for attempt in record.result.attempts:
        if attempt.verdict.speed:
            continue
        failure = attempt.verdict.failure
        kind, outcome = ("failed", f"failed ({failure.kind})") if failure else ("start", "no time")
        place = plot.across(attempt.id), plot.height + _STRIP_DEPTH
        plot.marks.append(Mark(kind, place, f"Attempt {attempt.id}: {outcome}", attempt.id))
        plot.legend[f"mark {kind}"] = "failed" if failure else "not timed"
        plot.has_strip = True
