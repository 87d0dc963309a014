"""Adds each training step's two passes and its memory to a verdict, and applies the memory rule."""

from collections.abc import Sequence

from flopsmith.judge.verdict import Speed, Step, Verdict
from flopsmith.profiler.roofline import Setup, forward_share
from flopsmith.profiler.units import size_text
from flopsmith.protocol.failures import Note
from flopsmith.protocol.launches import DryRun, StepMemory
from flopsmith.protocol.measurements import CANDIDATE, START, Benchmark


def with_steps(
    verdict: Verdict, setup: Setup, benchmarks: Sequence[Benchmark], mine: DryRun, start: DryRun
) -> Verdict:
    """`benchmarks` is empty without a GPU, and then the dry runs tell."""
    if verdict.speed is None or setup.mode != "training":
        return verdict

    def step(index: int, name: str, time_us: float) -> Step | None:
        if benchmarks:
            return _measured(benchmarks[index], name, time_us)
        dry_run = mine if name == CANDIDATE else start
        if (memory := dry_run.memory.get(index)) is None:
            return None
        return _step(memory, time_us, forward_share(dry_run.at(index), setup.card, setup.ceilings))

    workloads = [
        at.model_copy(
            update={
                "step": step(index, CANDIDATE, at.time_us),
                "start_step": step(index, START, at.start_us),
            }
        )
        for index, at in enumerate(verdict.speed.workloads)
    ]
    speed = verdict.speed.model_copy(
        update={"workloads": workloads, "max_memory": setup.max_memory}
    )
    verdict = verdict.model_copy(update={"speed": speed})
    if speed.needs_too_much_memory:
        verdict = verdict.noting(_too_much_memory(speed))
        verdict.warnings.insert(0, verdict.warnings.pop())  # Feedback quotes only the first few.
    return verdict


def excess_memory(setup: Setup, mine: DryRun, start: DryRun) -> str | None:
    """Why a variant in a parameter search could not win, if its dry run shows that."""
    shapes = mine.memory.keys() & start.memory.keys() if setup.mode == "training" else ()
    ratios = (mine.memory[at].peak_bytes / max(start.memory[at].peak_bytes, 1) for at in shapes)
    if (ratio := max(ratios, default=0)) <= setup.max_memory:
        return None
    return f"needs {ratio:.2f}x the start's peak memory"


def _measured(benchmark: Benchmark, name: str, time_us: float) -> Step | None:
    """The passes share the pair's time as their kernels share its busy time."""
    if (report := benchmark.steps.get(name)) is None:
        return None
    kernels, forward = benchmark.contenders[name].kernels, report.forward_kernels
    busy_us = sum(kernel.time_us for kernel in kernels)
    first = kernels[: len(forward or ())]
    if not busy_us or [kernel.name for kernel in first] != forward:
        return _step(report.memory, time_us, None)
    return _step(report.memory, time_us, sum(kernel.time_us for kernel in first) / busy_us)


def _step(memory: StepMemory, time_us: float, forward: float | None) -> Step:
    return Step(
        forward_us=None if forward is None else time_us * forward,
        backward_us=None if forward is None else time_us * (1 - forward),
        peak_bytes=memory.peak_bytes,
        saved_bytes=memory.saved_bytes,
    )


def _too_much_memory(speed: Speed) -> Note:
    at = max(speed.workloads, key=lambda at: at.memory_ratio)
    assert at.step
    assert at.start_step
    return Note(
        "more_memory",
        f"It needs {at.memory_ratio:.2f}x the start's peak memory, so it cannot win: "
        f"{size_text(at.step.peak_bytes)} against {size_text(at.start_step.peak_bytes)} at "
        f"{at.label or 'its shape'}. Save less for the backward pass, or use less scratch space. "
        f"The limit is {speed.max_memory:g}x, and --max-memory raises it.",
    )
