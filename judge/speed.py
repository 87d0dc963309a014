"""Turns measurements, or counted work, into a kernel's speed, and refuses what cannot be true."""

from collections.abc import Sequence

from flopsmith.judge.verdict import Ratio, Speed, Stress, Verdict, WorkloadSpeed
from flopsmith.judge.wall_time import wall_note, with_estimated_wall, with_measured_wall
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
    is_exact,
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
from flopsmith.protocol.objective import device_times, geomean, overall_speedup, speedup
from flopsmith.protocol.referee import BenchWorkload, shape_text

_SAMPLING_SLACK = 0.75
_SKIPPING = 0.9
_FLOPS_A_BYTE_OF_A_VECTOR = 4
_SHORTEST_TIMED_US = 2.0
"""Less work than this is lost in the time of a launch."""


def with_measured_speed(
    verdict: Verdict, setup: Setup, benchmarks: Sequence[Benchmark], start: DryRun, mine: DryRun
) -> Verdict:
    speed = with_measured_wall(measured_speed(setup, benchmarks), setup, benchmarks)
    # PyTorch multiplies zeros too, so only a start that is a kernel shows what a task needs.
    counts_its_own, flops, usual = setup.starts_from_eager(start), 0.0, 0.0
    for at, (alone, (own, starts)) in zip(
        speed.workloads, setup.by_workload(mine, start), strict=True
    ):
        needed = flops_needed(alone.work, starts)
        done = flops_done(alone.work, own) if counts_its_own or own.prepared else needed
        if alone.work.selections and not is_exact(own):  # It may skip the products of masked rows.
            done = min(done, own.matrix_flops)
        # Weights that are multiplied together ahead of the call are fewer to read.
        spared = sum(max(made.taken_bytes - made.made_bytes, 0) for made in own.prepared.values())
        if failure := _impossible_time(alone, at, starts, done, spared):
            return Verdict.refusal(failure)
        flops, usual = flops + done, usual + needed
    notes = [
        _losses(speed),
        wall_note(speed),
        _too_small(setup),
        None if _has_few_products(setup) else _fewer_flops(flops, usual),
        _host_bound(speed),
    ]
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
    for _, (own, starts) in setup.by_workload(mine, start):
        must_launch = starts.launches or (setup.library_calls and mine != start)
        if must_launch and not (mine.launches or mine.gap):
            message = "at the BENCH shapes it returns without launching a kernel of its own"
            return Verdict.refusal(Failure.of("no_launch", message))
        if starts.launch_count and not (own.launch_count or mine.gap):
            message = "at one of the BENCH shapes it returns without launching anything"
            return Verdict.refusal(Failure.of("no_launch", message))
    if why := mine.gap or start.gap or unwritten_output(setup, mine, start):
        return verdict.noting(Note("no_estimate", f"There is no estimate of its speed. {why}"))
    speed = _estimated_speed(setup, mine, start, best)
    speed = speed and with_estimated_wall(speed, setup, mine, start, best)
    notes = (_losses(speed), wall_note(speed)) if speed else ()
    return _completed(verdict, speed, *notes, _skipped_work(setup, mine, start))


def _completed(verdict: Verdict, speed: Speed | None, *notes: Note | None) -> Verdict:
    return verdict.model_copy(update={"speed": speed}).noting(*filter(None, notes))


def measured_speed(setup: Setup, benchmarks: Sequence[Benchmark]) -> Speed:
    times = [device_times(benchmark.contenders) for benchmark in benchmarks]

    def over(rival: str) -> Ratio:
        pairs = [(at[CANDIDATE], at[rival]) for at in times]
        return Ratio.of(overall_speedup(pairs, setup.weights))

    def total_us(name: str) -> float:
        return sum(at[name].median_us for at in times)

    def measurements(name: str) -> list[Measurement]:
        return [one.contenders[name] for one in benchmarks if name in one.contenders]

    kernels = [kernel for one in measurements(CANDIDATE) for kernel in one.kernels]
    busy_us = sum(kernel.time_us for kernel in kernels)
    library_us = sum(one.library_us for one in measurements(CANDIDATE))
    has_best, has_eager = BEST in times[0], EAGER in times[0]
    compiles = (name for name in times[0] if name.startswith(COMPILED))
    compiled = min(compiles, key=lambda name: over(name).speedup, default=None)
    workloads = [
        _at(
            workload,
            Ratio.of(speedup(at[CANDIDATE], over=at[START])),
            at[CANDIDATE].median_us,
            at[START].median_us,
            Ratio.of(speedup(at[CANDIDATE], over=at[BEST])) if has_best else None,
        )
        for workload, at in zip(setup.workloads, times, strict=True)
    ]
    if compiled:
        for at, time, one in zip(workloads, times, benchmarks, strict=True):
            at.compiled_us = time[compiled].median_us
            at.compiled_kernels = one.contenders[compiled].kernels
    return Speed(
        **over(START).model_dump(),
        basis="measured",
        time_us=total_us(CANDIDATE),
        start_us=total_us(START),
        workloads=workloads,
        over_best=over(BEST) if has_best else None,
        torch_us=total_us(EAGER) if has_eager else None,
        over_torch=over(EAGER) if has_eager else None,
        compiled_us=total_us(compiled) if compiled else None,
        over_compiled=over(compiled) if compiled else None,
        compiled_with=compiled and compiled.partition(": ")[2],
        stress=_worst_stress(benchmarks, setup.weights),
        host_us=sum(one.host_us or 0 for one in measurements(CANDIDATE)),
        library_share=library_us / busy_us if setup.library_calls and busy_us else None,
        kernels=kernels,
        torch_kernels=[kernel for one in measurements(EAGER) for kernel in one.kernels],
    )


def _at(
    workload: BenchWorkload, ratio: Ratio, time_us: float, start_us: float, over_best: Ratio | None
) -> WorkloadSpeed:
    return WorkloadSpeed(
        **ratio.model_dump(),
        shape={name: size for name, size in workload.shape.items() if type(size) is int},
        label=workload.label,
        mode=workload.mode,
        weight=workload.weight,
        time_us=time_us,
        start_us=start_us,
        over_best=over_best,
    )


def _losses(speed: Speed) -> Note | None:
    """Only for a kernel that gains somewhere: of any other, the speedup says enough."""
    if not speed.losses or all(at.gain.standing != "faster" for at in speed.workloads):
        return None
    places = (
        f"{at.score:.2f}x over the start at {at.label}{' in wall time' * at.is_by_wall_time}"
        if at.standing == "slower"
        else f"{at.gain.score:.2f}x over the best kernel at {at.label}"
        for at in speed.losses
    )
    return Note(
        "slower_at_a_shape",
        f"It is slower at {len(speed.losses)} of {len(speed.workloads)} shapes, so it cannot be "
        f"the winner there: {'; '.join(places)}.",
    )


def _worst_stress(benchmarks: Sequence[Benchmark], weights: Sequence[float]) -> Stress | None:
    """A shape whose call lacks the altered input counts with its usual data."""

    def on(data: str) -> Stress:
        by_shape = [device_times(one.stress.get(data, one.contenders)) for one in benchmarks]
        mine, starts = ([at[name].median_us for at in by_shape] for name in (CANDIDATE, START))
        ratio = geomean(starts, weights) / geomean(mine, weights)
        return Stress(data=data, speedup=ratio, time_us=sum(mine), start_us=sum(starts))

    kinds = dict.fromkeys(data for benchmark in benchmarks for data in benchmark.stress)
    return min(map(on, kinds), key=lambda stress: stress.speedup, default=None)


def _data_dependent(speed: Speed, stress: Stress) -> Note:
    return Note(
        "data_dependent_speed",
        f"Its speed depends on the data, so it cannot win: {stress.data} it takes "
        f"{stress.time_us:.1f} us, and is {stress.speedup:.2f}x over the start, not "
        f"{speed.speedup:.2f}x. A winner keeps four fifths of its speedup on such data.",
    )


def _has_few_products(setup: Setup) -> bool:
    """As of a matrix and a vector, which a kernel rightly multiplies without `tl.dot`."""
    return setup.work.matrix_flops <= _FLOPS_A_BYTE_OF_A_VECTOR * setup.work.input_bytes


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
    sizes_in_bytes = [at.work.input_bytes + at.work.output_bytes for at in setup.workloads]
    size, flops = max(sizes_in_bytes), max(at.work.matrix_flops for at in setup.workloads)
    seconds = max(size / setup.ceilings.bytes_per_s, flops / setup.ceilings.matrix_flops)
    if 1e6 * seconds >= _SHORTEST_TIMED_US:
        return None
    largest = setup.bench[sizes_in_bytes.index(size)]
    sizes = ",".join(f"{k}={v}" for k, v in largest.items() if type(v) is int)
    return Note(
        "too_small_to_time",
        f"The timed shapes are too small to time: the largest{f', {sizes},' * bool(sizes)} holds "
        f"{size / 1e6:.2g} MB, so a launch outweighs the work and a speedup means little. "
        f"Give larger sizes {'with --shape' if sizes else 'in the example'}, or in a model's app.",
    )


def _estimated_library_share(setup: Setup, dry_run: DryRun) -> float:
    library = sum(operator_us(operator, setup.ceilings) for operator in dry_run.operators)
    return library / device_us(dry_run, setup.card, setup.ceilings)


def _estimated_speed(
    setup: Setup, mine: DryRun, start: DryRun, best: DryRun | None
) -> Speed | None:
    times, starts = estimated_us(setup, mine, start), estimated_us(setup, start, start)
    if times is None or starts is None:
        return None
    bests = estimated_us(setup, best, start) if best else None

    def over(rival: Sequence[float]) -> Ratio:
        ratios = [other / own for own, other in zip(times, rival, strict=True)]
        return Ratio(speedup=geomean(ratios, setup.weights))

    eager = [_eager_kernels(alone, dry_run) for alone, (dry_run,) in setup.by_workload(start)]
    eagers = [sum(kernel.time_us for kernel in kernels) for kernels in eager]
    if setup.starts_from_eager(start):  # Then the two have one time.
        eagers = starts
    workloads = [
        _at(
            workload,
            Ratio(speedup=starts[index] / times[index]),
            times[index],
            starts[index],
            Ratio(speedup=bests[index] / times[index]) if bests else None,
        )
        for index, workload in enumerate(setup.workloads)
    ]
    return Speed(
        basis="estimated",
        speedup=over(starts).speedup,
        time_us=sum(times),
        start_us=sum(starts),
        workloads=workloads,
        over_best=over(bests) if bests else None,
        torch_us=sum(eagers) or None,
        over_torch=over(eagers) if all(eagers) else None,
        torch_kernels=[kernel for kernels in eager for kernel in kernels],
        library_share=_estimated_library_share(setup, mine) if setup.library_calls else None,
    )


def _eager_kernels(setup: Setup, start: DryRun) -> list[TracedKernel]:
    rate = task_matrix_rate(start, setup.card, setup.ceilings)
    return [
        TracedKernel(
            name=name,
            time_us=LAUNCH_US + 1e6 * max(size / setup.ceilings.bytes_per_s, flops / rate),
        )
        for name, (size, flops) in zip(setup.work.operators, setup.work.steps, strict=True)
    ]


def estimated_us(setup: Setup, dry_run: DryRun, start: DryRun) -> list[float] | None:
    """At each workload, and never under its floor.

    With no GPU, nothing shows that the work left out was needless.
    """
    if dry_run.gap or dry_run.failure or not dry_run.launch_count:
        return None
    card, ceilings = setup.card, setup.ceilings
    return [
        max(estimate_us(own, card, ceilings), floor_us(at.work, starts, card, ceilings), LAUNCH_US)
        for at, (own, starts) in setup.by_workload(dry_run, start)
    ]


def unwritten_output(setup: Setup, dry_run: DryRun, start: DryRun) -> str | None:
    """Stores are counted on a sample of the programs, so this is a doubt and no proof."""
    if setup.library_calls:
        return None
    if dry_run.gap or start.gap or any(e.counts and e.counts.guessed for e in dry_run.launches):
        return None
    for alone, (own, starts) in setup.by_workload(dry_run, start):
        stored, needed = _stored(own), min(alone.work.output_bytes, _stored(starts))
        if stored < _SAMPLING_SLACK * needed:
            return f"{_where(alone)} it seems to store {stored:,} bytes of an output of {needed:,}."
    return None


def _skipped_work(setup: Setup, dry_run: DryRun, start: DryRun) -> Note | None:
    for alone, (own, starts) in setup.by_workload(dry_run, start):
        for what, needed in (("matrix FLOPs", flops_needed), ("bytes", bytes_needed)):
            mine, usual = needed(alone.work, own), needed(alone.work, starts)
            if mine < _SKIPPING * usual:
                return Note(
                    "skipped_work",
                    f"{_where(alone)} it leaves out {1 - mine / usual:.0%} of the {what} that the "
                    "reference and the start both need. Only a GPU can show that it is right "
                    "there.",
                )
    return None


def _where(alone: Setup) -> str:
    return f"At the BENCH shape {shape_text(alone.bench[0])}".rstrip()


def _impossible_time(
    setup: Setup, speed: WorkloadSpeed, start: DryRun, flops: float, spared_bytes: int
) -> Failure | None:
    """`setup` has one workload."""
    peaks, work = peaks_of(setup.card, setup.ceilings), setup.work
    needed = min(bytes_needed(work, start), bytes_needed(work, None) - work.redundant_bytes)
    # A kernel is over once its last stores are in the cache.
    moved = needed - spared_bytes - min(work.output_bytes, peaks.cache_bytes)
    peak = peaks.matrix_flops * (2 if any(t in setup.signature for t in ("float8", "int8")) else 1)
    limit_us = 1e6 * max(moved / peaks.bytes_per_s, flops / peak)
    # If the starting kernel beats the limit, the task needs less than was counted.
    if speed.time_us >= limit_us or speed.start_us < limit_us:
        return None
    return Failure.of(
        "impossible_time",
        f"its time of {speed.time_us:.1f} us is under the {limit_us:.1f} us that the "
        f"{peaks.source} of the {setup.card.name} allows at {speed.label or 'its shape'}, so "
        "work was skipped or not timed",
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
