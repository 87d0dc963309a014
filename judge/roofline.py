"""An estimate of a kernel's time without running it, and the least time any kernel could take."""

from collections import defaultdict
from typing import Literal

from flopsmith.judge import calibration as c
from flopsmith.judge.cards import Card, Ceilings
from flopsmith.judge.cost import distinct_bytes, launch_us, matrix_rate, operator_us
from flopsmith.judge.evidence import Survey
from flopsmith.judge.setup import Work

Limit = Literal["memory", "compute", "launch"]

_PRECISIONS = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}


def estimate_us(survey: Survey, card: Card, ceilings: Ceilings) -> float:
    """Summed over the BENCH shapes. It means nothing for a survey with a `gap` or a `failure`."""
    device = device_us(survey, card, ceilings)
    # The card waits for the host between short launches, but not before a call's first.
    later_launches = survey.launch_count - shape_count(survey)
    return max(device, later_launches * c.HOST_LAUNCH_US + device / max(survey.launch_count, 1))


def device_us(survey: Survey, card: Card, ceilings: Ceilings) -> float:
    """The estimate without the waits for the host."""
    launches = sum(launch_us(each, survey.buffers, card, ceilings) for each in survey.launches)
    operators = sum(operator_us(each, ceilings) for each in survey.operators)
    return launches + operators


def is_launch_bound(survey: Survey, card: Card, ceilings: Ceilings) -> bool:
    """Whether launching takes longer than the work that is launched."""
    working = device_us(survey, card, ceilings) - survey.launch_count * c.LAUNCH_US
    return working < estimate_us(survey, card, ceilings) / 2


def floor_us(work: Work, survey: Survey | None, card: Card, ceilings: Ceilings) -> float:
    """The largest of `floor_parts`."""
    return max(floor_parts(work, survey, card, ceilings).values())


def least_estimate_us(work: Work, survey: Survey, card: Card, ceilings: Ceilings) -> float:
    """The floor for an estimate, which charges a launch and a trip to memory whatever the work."""
    parts = floor_parts(work, survey, card, ceilings)
    latency = c.MEMORY_LATENCY_US * shape_count(survey)
    return parts["launch"] + max(parts["memory"], parts["compute"], latency)


def floor_parts(
    work: Work, survey: Survey | None, card: Card, ceilings: Ceilings
) -> dict[Limit, float]:
    """Microseconds to move the needed bytes once, to do the needed products, and to launch."""
    return {
        "memory": 1e6 * bytes_needed(work, survey) / ceilings.bytes_per_s,
        "compute": 1e6 * flops_needed(work, survey) / task_matrix_rate(survey, card, ceilings),
        "launch": c.LAUNCH_US * (shape_count(survey) if survey else 1),
    }


def as_surveyed(work: Work, start: Survey) -> Work:
    """With no reference in PyTorch, the task's outputs and products are the starting kernel's."""
    written = {a.buffer for each in start.launches for a in each.accesses if a.kind != "load"}
    outputs = (
        each.bytes
        for index, each in enumerate(start.buffers)
        if each.role == "output" or (each.role == "input" and index in written)
    )
    counted = {"output_bytes": sum(outputs), "matrix_flops": round(matrix_flops(start))}
    return work.model_copy(update=counted)


def bytes_needed(work: Work, survey: Survey | None) -> int:
    """The inputs and outputs, less what a correct kernel shows can be left untouched."""
    if survey is None or not _is_exact(survey):
        return work.input_bytes + work.output_bytes
    read: dict[int, float] = defaultdict(float)
    written: dict[int, float] = defaultdict(float)
    for launch in survey.launches:
        for access in launch.accesses:
            if access.buffer is not None and not access.revisit:
                side = read if access.kind == "load" else written
                side[access.buffer] += access.bytes * launch.repeats
    for operator in survey.operators:
        for side, sizes in ((read, operator.reads), (written, operator.writes)):
            for index, size in sizes.items():
                side[index] += size * operator.repeats

    def distinct(counted: dict[int, float], *roles: str) -> int:
        buffers = ((size, survey.buffers[index]) for index, size in counted.items())
        return round(
            sum(distinct_bytes(size, each) for size, each in buffers if each.role in roles)
        )

    inputs = min(work.input_bytes, distinct(read, "input"))
    return inputs + min(work.output_bytes, distinct(written, "input", "output"))


def flops_needed(work: Work, survey: Survey | None) -> float:
    """The reference's matrix FLOPs, or the kernel's if it skips some, as under a causal mask."""
    counted = matrix_flops(survey) if survey and _is_exact(survey) else 0
    return min(work.matrix_flops, counted or work.matrix_flops)


def flops_done(work: Work, survey: Survey) -> float:
    """As `flops_needed`, but a kernel that is seen to need no products at all is believed."""
    return min(work.matrix_flops, matrix_flops(survey)) if _is_exact(survey) else work.matrix_flops


def matrix_flops(survey: Survey) -> float:
    dots = sum(dot.flops * each.repeats for each in survey.launches for dot in each.dots)
    return dots + sum(each.matrix_flops * each.repeats for each in survey.operators)


def task_matrix_rate(survey: Survey | None, card: Card, ceilings: Ceilings) -> float:
    """The best rate open to the task: its narrowest float input's, or the kernel's dots'."""
    if survey is None:
        return ceilings.matrix_flops
    precisions = [dot.precision for launch in survey.launches for dot in launch.dots]
    precisions += [each.precision for each in survey.operators if each.matrix_flops]
    precisions += [
        _PRECISIONS.get(buffer.dtype, "f8")
        for buffer in survey.buffers
        if buffer.role == "input" and "float" in buffer.dtype
    ]
    return max(matrix_rate(precision, card, ceilings) for precision in precisions or ["f16"])


def shape_count(survey: Survey) -> int:
    return len({each.shape for each in survey.launches} | {each.shape for each in survey.operators})


def _is_exact(survey: Survey) -> bool:
    if survey.gap or survey.failure or not survey.launch_count:
        return False
    return all(
        launch.counts
        and not launch.counts.guessed
        and all(access.buffer is not None for access in launch.accesses)
        for launch in survey.launches
    )
