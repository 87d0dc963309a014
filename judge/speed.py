"""Turns measurements, or counted work, into a kernel's speed, and refuses what cannot be true."""

from collections.abc import Sequence

from flopsmith.judge.verdict import Ratio, Speed, Stress, Verdict
from flopsmith.profiler.cards import peaks_of
from flopsmith.profiler.cost import LAUNCH_US, operator_us
from flopsmith.profiler.roofline import (
    Setup,
    bytes_needed,
    device_us,
    estimate_us,
    floor_us,
    flops_done,
    flops_needed,
    task_matrix_rate,
)
from flopsmith.protocol.failures import Failure, Note
from flopsmith.protocol.launches import DryRun
from flopsmith.protocol.measurements import (
    BEST,
    CANDIDATE,
    COMPILED,
    EAGER,
    START,
    Benchmark,
    Measurement,
    TracedKernel,
)
from flopsmith.protocol.objective import DeviceTime, device_times, speedup, total_times

_SAMPLING_SLACK = 0.75
_SKIPPING = 0.9
_SHORTEST_TIMED_US = 2.0
"""Less work than this is lost in the time of a launch."""


def with_measured_speed(
    verdict: Verdict, setup: Setup, benchmarks: Sequence[Benchmark], start: DryRun, mine: DryRun
) -> Verdict:
    speed = _measured_speed(benchmarks, setup.library_calls)
    flops = usual = flops_needed(setup.work, start)
    # PyTorch multiplies zeros too, so only a start that is a kernel shows what a task needs.
    if setup.starts_from_eager(start):
        flops = flops_done(setup.work, mine)
    if failure := _impossible_time(setup, speed, start, flops):
        return Verdict.refusal(failure)
    notes = [_too_small(setup), _fewer_flops(flops, usual), _host_bound(speed)]
    verdict = _completed(verdict, speed, *notes)
    if speed.stress and speed.depends_on_the_data:
        verdict = verdict.noting(_data_dependent(speed, speed.stress))
        verdict.warnings.insert(0, verdict.warnings.pop())  # Feedback quotes only the first few.
    return verdict


def with_estimated_speed(
    verdict: Verdict, setup: Setup, mine: DryRun, start: DryRun, best: DryRun | None
) -> Verdict:
    verdict = _completed(verdict, None, _too_small(setup))
    if not verdict.correct:
        return verdict
    must_launch = start.launches or (setup.library_calls and mine != start)
    if must_launch and not (mine.launches or mine.gap):
        message = "at the BENCH shapes it returns without launching a kernel of its own"
        return Verdict.refusal(Failure.of("no_launch", message))
    if why := mine.gap or start.gap or unwritten_output(setup, mine, start):
        return verdict.noting(Note("no_estimate", f"There is no estimate of its speed. {why}"))
    speed = _estimated_speed(setup, mine, start, best)
    return _completed(verdict, speed, _skipped_work(setup, mine, start))


def _completed(verdict: Verdict, speed: Speed | None, *notes: Note | None) -> Verdict:
    return verdict.model_copy(update={"speed": speed}).noting(*filter(None, notes))


def _measured_speed(benchmarks: Sequence[Benchmark], library_calls: bool) -> Speed:
    times = total_times([benchmark.contenders for benchmark in benchmarks])
    mine, best, eager = times[CANDIDATE], times.get(BEST), times.get(EAGER)
    peers = (time for name, time in times.items() if name.startswith(COMPILED))
    compiled = min(peers, key=lambda time: time.median_us, default=None)

    def over(rival: DeviceTime) -> Ratio:
        return Ratio.of(speedup(mine, over=rival))

    def measurements(name: str) -> list[Measurement]:
        return [one.contenders[name] for one in benchmarks if name in one.contenders]

    kernels = [kernel for one in measurements(CANDIDATE) for kernel in one.kernels]
    busy_us = sum(kernel.time_us for kernel in kernels)
    library_us = sum(one.library_us for one in measurements(CANDIDATE))
    return Speed(
        **over(times[START]).model_dump(),
        basis="measured",
        time_us=mine.median_us,
        start_us=times[START].median_us,
        over_best=over(best) if best else None,
        torch_us=eager.median_us if eager else None,
        over_torch=over(eager) if eager else None,
        compiled_us=compiled.median_us if compiled else None,
        over_compiled=over(compiled) if compiled else None,
        stress=_worst_stress(benchmarks),
        host_us=sum(one.host_us or 0 for one in measurements(CANDIDATE)),
        library_share=library_us / busy_us if library_calls and busy_us else None,
        kernels=kernels,
        torch_kernels=[kernel for one in measurements(EAGER) for kernel in one.kernels],
    )


def _worst_stress(benchmarks: Sequence[Benchmark]) -> Stress | None:
    """A shape whose call lacks the altered input counts with its usual data."""

    def on(data: str) -> Stress:
        by_shape = [device_times(one.stress.get(data, one.contenders)) for one in benchmarks]
        time_us, start_us = (
            sum(shape[name].median_us for shape in by_shape) for name in (CANDIDATE, START)
        )
        return Stress(data=data, speedup=start_us / time_us, time_us=time_us, start_us=start_us)

    kinds = dict.fromkeys(data for benchmark in benchmarks for data in benchmark.stress)
    return min(map(on, kinds), key=lambda stress: stress.speedup, default=None)


def _data_dependent(speed: Speed, stress: Stress) -> Note:
    return Note(
        "data_dependent_speed",
        f"Its speed depends on the data, so it cannot win: {stress.data} it takes "
        f"{stress.time_us:.1f} us, and is {stress.speedup:.2f}x over the start, not "
        f"{speed.speedup:.2f}x. A winner keeps four fifths of its speedup on such data.",
    )


def _fewer_flops(flops: float, usual: float) -> Note | None:
    if flops >= _SKIPPING * usual:
        return None
    return Note(
        "fewer_flops",
        f"Its `tl.dot`s and library calls do {flops / usual:.0%} of the matrix FLOPs that "
        "PyTorch does. Its values were right, but unless it multiplies in another way, read "
        "it to see what it assumes about the inputs.",
    )


def _too_small(setup: Setup) -> Note | None:
    work, ceilings = setup.work, setup.ceilings
    size = work.input_bytes + work.output_bytes
    seconds = max(size / ceilings.bytes_per_s, work.matrix_flops / ceilings.matrix_flops)
    if 1e6 * seconds / len(setup.bench) >= _SHORTEST_TIMED_US:
        return None
    sizes = ",".join(f"{k}={v}" for k, v in setup.bench[0].items() if type(v) is int)
    remedy = f"with --shape, in place of `--shape {sizes}`" if sizes else "in the example"
    return Note(
        "too_small_to_time",
        f"The timed shapes are too small to time: they hold {size / 1e6:.2g} MB, so a launch "
        f"outweighs the work and a speedup means little. Give larger ones {remedy}.",
    )


def _estimated_library_share(setup: Setup, dry_run: DryRun) -> float:
    library = sum(operator_us(operator, setup.ceilings) for operator in dry_run.operators)
    return library / device_us(dry_run, setup.card, setup.ceilings)


def _estimated_speed(
    setup: Setup, mine: DryRun, start: DryRun, best: DryRun | None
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
    torch_us = sum(kernel.time_us for kernel in torch_kernels) or None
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


def estimated_us(setup: Setup, dry_run: DryRun, start: DryRun) -> float | None:
    """Never under the floor: with no GPU, nothing shows that the work left out was needless."""
    if dry_run.gap or dry_run.failure or not dry_run.launch_count:
        return None
    floor = floor_us(setup.work, start, setup.card, setup.ceilings)
    return max(estimate_us(dry_run, setup.card, setup.ceilings), floor)


def unwritten_output(setup: Setup, dry_run: DryRun, start: DryRun) -> str | None:
    """Stores are counted on a sample of the programs, so this is a doubt and no proof."""
    if setup.library_calls:
        return None
    if dry_run.gap or start.gap or any(e.counts and e.counts.guessed for e in dry_run.launches):
        return None
    stored, needed = _stored(dry_run), min(setup.work.output_bytes, _stored(start))
    if stored >= _SAMPLING_SLACK * needed:
        return None
    return f"At the BENCH shapes it seems to store {stored:,} bytes of an output of {needed:,}."


def _skipped_work(setup: Setup, dry_run: DryRun, start: DryRun) -> Note | None:
    for what, needed in (("matrix FLOPs", flops_needed), ("bytes", bytes_needed)):
        mine, usual = needed(setup.work, dry_run), needed(setup.work, start)
        if mine < _SKIPPING * usual:
            return Note(
                "skipped_work",
                f"At the BENCH shapes it leaves out {1 - mine / usual:.0%} of the {what} that the "
                "reference and the start both need. Only a GPU can show that it is right there.",
            )
    return None


def _impossible_time(setup: Setup, speed: Speed, start: DryRun, flops: float) -> Failure | None:
    peaks, work = peaks_of(setup.card, setup.ceilings), setup.work
    needed = min(bytes_needed(work, start), bytes_needed(work, None) - work.redundant_bytes)
    # A kernel is over once its last stores are in the cache.
    moved = needed - min(work.output_bytes, peaks.cache_bytes * len(setup.bench))
    peak = peaks.matrix_flops * (2 if any(t in setup.signature for t in ("float8", "int8")) else 1)
    limit_us = 1e6 * max(moved / peaks.bytes_per_s, flops / peak)
    # If the starting kernel beats the limit, the task needs less than was counted.
    if speed.time_us >= limit_us or speed.start_us < limit_us:
        return None
    return Failure.of(
        "impossible_time",
        f"its time of {speed.time_us:.1f} us is under the {limit_us:.1f} us that the "
        f"{peaks.source} of the {setup.card.name} allows for this task, so work was skipped or "
        "not timed",
    )


def _host_bound(speed: Speed) -> Note | None:
    if speed.host_us is None or speed.host_us <= speed.time_us:
        return None
    wins = speed.low is not None and speed.low > 1
    outcome = f"no more than {speed.start_us / speed.host_us:.2f}x of the win is left"
    return Note(
        "host_bound",
        f"Host time ({speed.host_us:.0f} us a call) exceeds device time ({speed.time_us:.0f} us): "
        f"without CUDA or HIP graphs, {outcome if wins else 'the host sets the pace'}.",
    )


def _stored(dry_run: DryRun) -> int:
    return sum(launch.stored_bytes * launch.repeats for launch in dry_run.launches)
