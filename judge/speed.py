"""Turns timed laps, or counted work, into a kernel's speed, and refuses what cannot be true."""

import statistics
from collections.abc import Sequence

from pydantic import BaseModel

from flopsmith.judge.calibration import LAUNCH_US
from flopsmith.judge.cost import operator_us
from flopsmith.judge.evidence import Survey
from flopsmith.judge.roofline import (
    bytes_needed,
    device_us,
    estimate_us,
    floor_us,
    flops_done,
    flops_needed,
    task_matrix_rate,
)
from flopsmith.judge.setup import Setup
from flopsmith.judge.verdict import Failure, Ratio, Speed, Stress, TracedKernel, Verdict
from flopsmith.protocol.measurements import DeviceTime, Measurement, device_times, speedup, total

_SAMPLING_SLACK = 0.75
_SKIPPING = 0.9


class Lap(BaseModel):
    us: float
    kernels: list[tuple[str, float]] | None
    foreign: list[str] = []
    """The names of those that are not the candidate's own."""


class Race(BaseModel):
    """The timed calls at one BENCH shape, by who made them."""

    laps: dict[str, list[Lap]]
    measurements: dict[str, Measurement]
    host_us: float
    stress: dict[str, dict[str, Measurement]] = {}
    """By the kind of data, for a kernel that is faster than the start."""


def with_measured_speed(
    verdict: Verdict, setup: Setup, races: Sequence[Race], start: Survey, mine: Survey | None = None
) -> Verdict:
    speed = _measured_speed(races)
    if setup.library_calls:
        speed.library_share = _traced_library_share(races)
    flops = usual = flops_needed(setup.work, start)
    # PyTorch multiplies zeros too, so only a start that is a kernel shows what a task needs.
    if mine and setup.starts_from_eager(start):
        flops = flops_done(setup.work, mine)
    if failure := _impossible_time(setup, speed, start, flops):
        return Verdict.refusal(failure)
    verdict = _completed(verdict, speed, None)
    if speed.stress and speed.depends_on_the_data:
        verdict.warnings.insert(0, _stress_warning(speed, speed.stress))
    if flops < _SKIPPING * usual:
        verdict = _completed(
            verdict,
            speed,
            f"Its `tl.dot`s and library calls do {flops / usual:.0%} of the matrix FLOPs that "
            "PyTorch does. Its values were right, but unless it multiplies in another way, read "
            "it to see what it assumes about the inputs.",
        )
    return _completed(verdict, speed, _host_warning(speed))


def with_estimated_speed(
    verdict: Verdict, setup: Setup, survey: Survey, start: Survey, best: Survey | None
) -> Verdict:
    if not verdict.correct:
        return verdict
    must_launch = start.launches or (setup.library_calls and survey != start)
    if must_launch and not (survey.launches or survey.gap):
        message = "at the BENCH shapes it returns without launching a kernel of its own"
        return Verdict.refusal(Failure(kind="rule", message=message))
    if why := survey.gap or start.gap or unwritten_output(setup, survey, start):
        return _completed(verdict, None, f"There is no estimate of its speed. {why}")
    speed = _estimated_speed(setup, survey, start, best)
    return _completed(verdict, speed, _skipped_work(setup, survey, start))


def _completed(verdict: Verdict, speed: Speed | None, warning: str | None) -> Verdict:
    warnings = [*verdict.warnings, *filter(None, [warning])]
    return verdict.model_copy(update={"speed": speed, "warnings": warnings})


def _measured_speed(races: Sequence[Race]) -> Speed:
    by_shape = [device_times(race.measurements) for race in races]
    times = {name: total([shape[name] for shape in by_shape]) for name in by_shape[0]}
    mine, start, eager = times["candidate"], times["start"], times.get("torch")
    peers = (time for name, time in times.items() if name.startswith("compiled"))
    compiled = min(peers, key=lambda time: time.median_us, default=None)

    def over(rival: DeviceTime) -> Ratio:
        ratio = speedup(mine, over=rival)
        return Ratio(speedup=ratio.median, low=ratio.low, high=ratio.high)

    return Speed(
        **over(start).model_dump(),
        basis="measured",
        time_us=mine.median_us,
        start_us=start.median_us,
        over_best=over(times["best"]) if "best" in times else None,
        torch_us=eager.median_us if eager else None,
        over_torch=over(eager) if eager else None,
        compiled_us=compiled.median_us if compiled else None,
        over_compiled=over(compiled) if compiled else None,
        stress=_worst_stress(races),
        host_us=sum(race.host_us for race in races),
        kernels=[each for race in races for each in _kernels(race.laps["candidate"])],
        torch_kernels=[each for race in races for each in _kernels(race.laps.get("torch", []))],
    )


def _worst_stress(races: Sequence[Race]) -> Stress | None:
    """A shape whose call lacks the altered input counts with its usual data."""

    def on(data: str) -> Stress:
        by_shape = [device_times(race.stress.get(data, race.measurements)) for race in races]
        time_us, start_us = (
            sum(shape[name].median_us for shape in by_shape) for name in ("candidate", "start")
        )
        return Stress(data=data, speedup=start_us / time_us, time_us=time_us, start_us=start_us)

    kinds = dict.fromkeys(data for race in races for data in race.stress)
    return min(map(on, kinds), key=lambda stress: stress.speedup, default=None)


def _stress_warning(speed: Speed, stress: Stress) -> str:
    return (
        f"Its speed depends on the data, so it cannot win: {stress.data} it takes "
        f"{stress.time_us:.1f} us, and is {stress.speedup:.2f}x over the start, not "
        f"{speed.speedup:.2f}x. A winner keeps four fifths of its speedup on such data."
    )


def _traced_library_share(races: Sequence[Race]) -> float | None:
    laps = [lap for race in races for lap in race.laps["candidate"]]
    times = [(us, name in lap.foreign) for lap in laps for name, us in lap.kernels or []]
    total = sum(us for us, _ in times)
    return sum(us for us, is_foreign in times if is_foreign) / total if total else None


def _estimated_library_share(setup: Setup, survey: Survey) -> float:
    library = sum(operator_us(each, setup.ceilings) for each in survey.operators)
    return library / device_us(survey, setup.card, setup.ceilings)


def _estimated_speed(
    setup: Setup, mine: Survey, start: Survey, best: Survey | None
) -> Speed | None:
    time_us, start_us = estimated_us(setup, mine, start), estimated_us(setup, start, start)
    if time_us is None or start_us is None:
        return None
    best_us = estimated_us(setup, best, start) if best else None
    rate = task_matrix_rate(start, setup.card, setup.ceilings)
    torch_kernels = [
        TracedKernel(
            name=name,
            time_us=LAUNCH_US + 1e6 * max(size / setup.ceilings.bytes_per_s, flops / rate),
        )
        for name, (size, flops) in zip(setup.work.operators, setup.work.steps, strict=True)
    ]
    torch_us = sum(each.time_us for each in torch_kernels) or None
    if setup.starts_from_eager(start):  # Then the two have one time.
        torch_us = start_us
    return Speed(
        basis="estimated",
        speedup=start_us / time_us,
        time_us=time_us,
        start_us=start_us,
        over_best=Ratio(speedup=best_us / time_us) if best_us else None,
        torch_us=torch_us,
        over_torch=Ratio(speedup=torch_us / time_us) if torch_us else None,
        torch_kernels=torch_kernels,
        library_share=_estimated_library_share(setup, mine) if setup.library_calls else None,
    )


def estimated_us(setup: Setup, survey: Survey, start: Survey) -> float | None:
    """Never under the floor: with no GPU, nothing shows that the work left out was needless."""
    if survey.gap or survey.failure or not survey.launch_count:
        return None
    floor = floor_us(setup.work, start, setup.card, setup.ceilings)
    return max(estimate_us(survey, setup.card, setup.ceilings), floor)


def unwritten_output(setup: Setup, survey: Survey, start: Survey) -> str | None:
    """Stores are counted on a sample of the programs, so this is a doubt and no proof."""
    if setup.library_calls:
        return None
    if survey.gap or start.gap or any(e.counts and e.counts.guessed for e in survey.launches):
        return None
    stored, needed = _stored(survey), min(setup.work.output_bytes, _stored(start))
    if stored >= _SAMPLING_SLACK * needed:
        return None
    return f"At the BENCH shapes it seems to store {stored:,} bytes of an output of {needed:,}."


def _skipped_work(setup: Setup, survey: Survey, start: Survey) -> str | None:
    for what, needed in (("matrix FLOPs", flops_needed), ("bytes", bytes_needed)):
        mine, usual = needed(setup.work, survey), needed(setup.work, start)
        if mine < _SKIPPING * usual:
            return (
                f"At the BENCH shapes it leaves out {1 - mine / usual:.0%} of the {what} that the "
                "reference and the start both need. Only a GPU can show that it is right there."
            )
    return None


def _impossible_time(setup: Setup, speed: Speed, start: Survey, flops: float) -> Failure | None:
    card, work = setup.card, setup.work
    if card.bytes_per_s is None or card.matrix_flops is None:
        return None
    needed = min(bytes_needed(work, start), bytes_needed(work, None) - work.redundant_bytes)
    # A kernel is over once its last stores are in the cache.
    moved = needed - min(work.output_bytes, card.cache_bytes * len(setup.bench))
    peak = card.matrix_flops * (2 if any(t in setup.signature for t in ("float8", "int8")) else 1)
    limit_us = 1e6 * max(moved / card.bytes_per_s, flops / peak)
    # If the starting kernel beats the limit, the task needs less than was counted.
    if speed.time_us >= limit_us or speed.start_us < limit_us:
        return None
    return Failure(
        kind="rule",
        message=f"its time of {speed.time_us:.1f} us is under the {limit_us:.1f} us that the "
        f"datasheet of the {card.name} allows for this task, so work was skipped or not timed",
    )


def _host_warning(speed: Speed) -> str | None:
    if speed.host_us is None or speed.host_us <= speed.time_us:
        return None
    wins = speed.low is not None and speed.low > 1
    outcome = f"no more than {speed.start_us / speed.host_us:.2f}x of the win is left"
    return (
        f"Host time ({speed.host_us:.0f} us a call) exceeds device time ({speed.time_us:.0f} us): "
        f"without CUDA or HIP graphs, {outcome if wins else 'the host sets the pace'}."
    )


def _stored(survey: Survey) -> int:
    return sum(launch.stored_bytes * launch.repeats for launch in survey.launches)


def _kernels(laps: list[Lap]) -> list[TracedKernel]:
    """The usual sequence of kernels in a call, each with its median time."""
    traces = [lap.kernels for lap in laps if lap.kernels]
    if not traces:
        return []
    names = statistics.mode(tuple(name for name, _ in trace) for trace in traces)
    usual = [trace for trace in traces if tuple(name for name, _ in trace) == names]
    return [
        TracedKernel(name=name, time_us=statistics.median(trace[at][1] for trace in usual))
        for at, name in enumerate(names)
    ]
