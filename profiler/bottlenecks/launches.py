"""Causes that lie between launches. Each comes with the estimated time without it."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from flopsmith.profiler import cost
from flopsmith.profiler.bottlenecks.finding import Suspect, regridded, scaled
from flopsmith.profiler.cost import distinct_bytes
from flopsmith.profiler.roofline import Setup, device_us, shape_count
from flopsmith.profiler.techniques import Technique
from flopsmith.profiler.units import size_text
from flopsmith.protocol.launches import Access, DryRun, Launch, Operator

# A buffer's index, and whether it is being read.
_Flow = tuple[int, bool]
# Enough to keep any card evenly busy, and too few for their starts to cost anything.
_TAIL_PROGRAMS = 4096


def unfused(dry_run: DryRun, setup: Setup) -> tuple[Suspect, float] | None:
    steps: list[Launch | Operator] = [*dry_run.launches, *dry_run.operators]
    flows = [_flows(step, dry_run) for step in steps]
    moved: dict[_Flow, float] = defaultdict(float)
    uses: dict[int, int] = defaultdict(int)
    for step, flow in zip(steps, flows, strict=True):
        for key, size in flow.items():
            moved[key] += size * step.repeats
        for index in {index for index, _ in flow}:
            uses[index] += step.repeats
    kept = {
        key: min(_needed(key, dry_run) / size, 1)
        for key, size in moved.items()
        if uses[key[0]] > 1 and _needed(key, dry_run) < size
    }
    if not kept:
        return None
    wasted = [sum(size * (1 - kept.get(key, 1)) for key, size in flow.items()) for flow in flows]
    involved = [step for step, waste in zip(steps, wasted, strict=True) if waste]
    count = sum(step.repeats for step in involved)
    a_call = max(sum(s.repeats for s in involved if s.shape == step.shape) for step in involved)
    names = ", ".join(list(dict.fromkeys(map(_label, involved)))[:6])
    evidence = (
        f"{a_call} launches go over the same data ({names}): "
        f"{size_text(sum(moved[key] * (1 - share) for key, share in kept.items()))} of "
        "intermediates and repeated reads pass through memory."
    )
    advice = "Fuse them into one kernel that keeps intermediates in registers."
    if operators := [step for step in involved if isinstance(step, Operator)]:
        advice += (
            " Leave no pass to PyTorch: read strided inputs where they lie, convert in the "
            "kernel, and allocate with torch.empty what the kernel writes in full."
        )
    fused = replace(
        dry_run,
        launches=[_thinned_launch(launch, kept) for launch in dry_run.launches],
        operators=[_thinned_operator(operator, kept) for operator in dry_run.operators],
    )
    saved_launches = max(count - shape_count(dry_run), 0) * cost.LAUNCH_US
    line = (operators[0] if operators else involved[-1]).line
    time = device_us(fused, setup.card, setup.ceilings) - saved_launches
    return Suspect("unfused", line, evidence, Technique.FUSION, advice), time


def saved_tensors(dry_run: DryRun, setup: Setup) -> tuple[Suspect, float] | None:
    """Intermediates that the forward pass stores for the backward pass, which could redo them."""
    saved = {
        at for at in dry_run.buffers_of_both_passes if dry_run.buffers[at].role == "intermediate"
    }
    size = sum(dry_run.buffers[at].bytes for at in saved)
    # The backward pass would read an input in their place.
    if (needless := size - setup.work.reread_bytes) <= 0:
        return None
    kept = {(at, read): (1 - needless / size) * read for at in saved for read in (True, False)}
    redone = replace(
        dry_run,
        launches=[_thinned_launch(launch, kept) for launch in dry_run.launches],
        operators=[_thinned_operator(operator, kept) for operator in dry_run.operators],
    )
    steps: list[Launch | Operator] = [*dry_run.launches, *dry_run.operators]
    writers = (s for s in steps if any((at, False) in _flows(s, dry_run) for at in saved))
    evidence = (
        f"The forward pass stores {size_text(size)} of intermediates, and the backward pass reads "
        "them again."
    )
    advice = (
        "Save only the inputs and small statistics, such as a row's mean or log-sum-exp, and "
        "compute the rest again in the backward kernel."
    )
    line = next((step.line for step in writers if not step.in_backward), None)
    time = device_us(redone, setup.card, setup.ceilings)
    return Suspect("saved_tensors", line, evidence, Technique.RECOMPUTATION, advice), time


def launch_overhead(dry_run: DryRun, setup: Setup) -> tuple[Suspect, float] | None:
    calls = shape_count(dry_run)
    if dry_run.launch_count <= calls:
        return None
    steps: list[Launch | Operator] = [*dry_run.launches, *dry_run.operators]
    most = max(steps, key=lambda step: step.repeats)
    evidence = (
        f"Launch overhead: a call makes {dry_run.launch_count / calls:,.0f} launches, too short "
        "to cover the time that it takes to make each."
    )
    advice = (
        "Fuse them into one launch: make a loop on the host a grid axis or a loop in the kernel."
    )
    merged = replace(dry_run, launches=list(map(_as_one_grid, dry_run.launches)))
    time = device_us(merged, setup.card, setup.ceilings)
    time -= (merged.launch_count - calls) * cost.LAUNCH_US
    return Suspect("launch_overhead", most.line, evidence, Technique.FEWER_LAUNCHES, advice), time


def _label(step: Launch | Operator) -> str:
    return step.name if isinstance(step, Launch) else f"PyTorch's {step.name}"


def _flows(step: Launch | Operator, dry_run: DryRun) -> dict[_Flow, float]:
    """The distinct bytes that one launch reads from and writes to each buffer."""
    if isinstance(step, Operator):
        sides = ((True, step.reads), (False, step.writes))
        return {(index, read): size for read, sizes in sides for index, size in sizes.items()}
    counted: dict[_Flow, float] = defaultdict(float)
    for access in step.accesses:
        if access.buffer is not None and not access.revisit:
            counted[access.buffer, access.kind == "load"] += access.bytes
    return {key: distinct_bytes(size, dry_run.buffers[key[0]]) for key, size in counted.items()}


def _needed(flow: _Flow, dry_run: DryRun) -> int:
    buffer, read = dry_run.buffers[flow[0]], flow[1]
    return buffer.bytes if buffer.role == "input" or (buffer.role == "output" and not read) else 0


def _thinned_launch(launch: Launch, kept: dict[_Flow, float]) -> Launch:
    def share(access: Access) -> float:
        if access.buffer is None or access.kind == "atomic":
            return 1
        return kept.get((access.buffer, access.kind == "load"), 1)

    accesses = [scaled(access, share(access)) for access in launch.accesses if share(access)]
    if launch.dots or any(access.kind == "load" for access in accesses):
        return _with_counts(launch, accesses=accesses)
    # With nothing left to load it is the tail of another kernel, whose programs already run.
    tail = _with_counts(launch, accesses=accesses, waits=0, loop_trips=0)
    return regridded(tail, min(launch.programs, _TAIL_PROGRAMS))


def _thinned_operator(operator: Operator, kept: dict[_Flow, float]) -> Operator:
    sides = {
        side: {index: round(size * kept.get((index, read), 1)) for index, size in sizes.items()}
        for side, read, sizes in (
            ("reads", True, operator.reads),
            ("writes", False, operator.writes),
        )
    }
    return replace(operator, reads=sides["reads"], writes=sides["writes"])


def _as_one_grid(launch: Launch) -> Launch:
    if launch.counts is None:
        return launch
    times = launch.repeats
    merged = _with_counts(
        launch,
        accesses=[scaled(access, times) for access in launch.accesses],
        dots=[replace(dot, flops=dot.flops * times) for dot in launch.dots],
        lane_steps=launch.counts.lane_steps * times,
        transcendental_flops=launch.counts.transcendental_flops * times,
    )
    return regridded(merged, launch.programs * times, repeats=1)


def _with_counts(launch: Launch, **counts: Any) -> Launch:
    return replace(launch, counts=launch.counts and replace(launch.counts, **counts))
