"""Why a kernel is not at the floor: each suspected cause, ranked by the time that it costs."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from flopsmith.profiler.bottlenecks import compute, launches, memory, parallelism
from flopsmith.profiler.bottlenecks.finding import Finding, Rule, Scene, Suspect
from flopsmith.profiler.cards import dots_use_matrix_units
from flopsmith.profiler.cost import launch_us
from flopsmith.profiler.roofline import Setup, device_us, estimate_us, is_launch_bound, shape_count
from flopsmith.protocol.launches import DryRun, Launch

_RULES: tuple[Rule, ...] = (
    compute.idle_matrix_unit,
    parallelism.spills,
    memory.strided,
    memory.passes,
    memory.atomics,
    parallelism.small_grid,
    compute.small_dot_tiles,
    parallelism.small_blocks,
    memory.narrow_loads,
    compute.unpipelined,
    parallelism.low_occupancy,
)
_MIN_GAIN = 1.04
# Up to this many launches a call, short ones over the same data are called unfused.
_FEW_LAUNCHES = 4


def diagnose(setup: Setup, dry_run: DryRun, headroom: float) -> list[Finding]:
    """The largest expected gain first. No gain exceeds `headroom`, the time over the floor."""
    in_vain = () if dots_use_matrix_units(setup.card) else (compute.idle_matrix_unit,)
    rules = [rule for rule in _RULES if rule not in in_vain]
    suspects = [*_by_pass(setup, dry_run), *_within_launches(setup, dry_run, rules)]
    # Any kernel could do less arithmetic, so that is said only when nothing else is wrong.
    return _ranked(suspects, headroom) or _ranked(
        list(_within_launches(setup, dry_run, [compute.arithmetic])), headroom
    )


def _ranked(suspects: list[tuple[Suspect, float]], headroom: float) -> list[Finding]:
    return [
        Finding(**asdict(suspect), gain=min(gain, headroom))
        for suspect, gain in sorted(suspects, key=lambda pair: -pair[1])
        if min(gain, headroom) >= _MIN_GAIN
    ]


def _by_pass(setup: Setup, dry_run: DryRun) -> Iterator[tuple[Suspect, float]]:
    """Nothing can be fused across the passes of a training step, so each is looked at alone."""
    passes = {
        "forward": dry_run.of_pass(backward=False),
        "backward": dry_run.of_pass(backward=True),
    }
    if not passes["backward"].launch_count:
        yield from _between_launches(setup, dry_run)
        return
    times = {name: estimate_us(one, setup.card, setup.ceilings) for name, one in passes.items()}
    now = sum(times.values())
    for name, one in passes.items():
        for suspect, gain in _between_launches(setup, one) if one.launch_count else ():
            evidence = f"In the {name} pass: {suspect.evidence}"
            yield replace(suspect, evidence=evidence), now / (now - times[name] * (1 - 1 / gain))
    if saved := launches.saved_tensors(dry_run, setup):
        yield saved[0], device_us(dry_run, setup.card, setup.ceilings) / saved[1]


def _between_launches(setup: Setup, dry_run: DryRun) -> Iterator[tuple[Suspect, float]]:
    now = estimate_us(dry_run, setup.card, setup.ceilings)
    short = is_launch_bound(dry_run, setup.card, setup.ceilings)
    many = dry_run.launch_count > _FEW_LAUNCHES * shape_count(dry_run)
    fusion = None if short and many else launches.unfused(dry_run, setup)
    overhead = launches.launch_overhead(dry_run, setup) if short or many else None
    if fusion:
        yield fusion[0], now / fusion[1]
    if overhead:
        # Fusing saves the launches too, so it comes first wherever it applies.
        yield overhead[0], now / max(overhead[1], fusion[1] if fusion else 0)


def _within_launches(
    setup: Setup, dry_run: DryRun, rules: Sequence[Rule]
) -> Iterator[tuple[Suspect, float]]:
    def time_us(launch: Launch) -> float:
        return launch_us(launch, dry_run.buffers, setup.card, setup.ceilings)

    now = estimate_us(dry_run, setup.card, setup.ceilings)
    # A launch that is part of a host loop looks small only because of the loop.
    host_bound = now > device_us(dry_run, setup.card, setup.ceilings)
    for rule in rules:
        found = [
            (verdict[0], time_us(launch) - time_us(verdict[1]))
            for launch in dry_run.launches
            if launch.counts and launch.accesses and not (host_bound and launch.repeats > 1)
            if (verdict := rule(Scene(launch, launch.counts, dry_run, setup)))
        ]
        if found:
            saved = sum(max(saving, 0) for _, saving in found)
            yield max(found, key=lambda pair: pair[1])[0], now / (now - saved)
