"""An estimate of a kernel's time without running it, and the least time any kernel could take."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from pydantic import BaseModel

from flopsmith.profiler.cost import (
    HOST_LAUNCH_US,
    LAUNCH_US,
    MEMORY_LATENCY_US,
    OPERATOR_EFFICIENCY,
    distinct_bytes,
    launch_us,
    matrix_rate,
    operator_us,
)
from flopsmith.protocol.launches import DryRun, Launch, Operator
from flopsmith.protocol.machine import Card, Ceilings
from flopsmith.protocol.model import Rates
from flopsmith.protocol.objective import MAX_MEMORY, Goal, Mode
from flopsmith.protocol.referee import BenchWorkload, ShapeValues, Work

Limit = Literal["memory", "compute", "launch"]

_PRECISIONS = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}


class Setup(BaseModel):
    """A task as it was opened, and the card that it is judged for."""

    task: str
    task_source: str
    start_source: str
    workloads: list[BenchWorkload]
    signature: str
    """Such as `run(float16[4096, 4096], float16[4096, 4096]) -> float16[4096, 4096]`."""
    tf32: bool = False
    """Whether fp32 products may use it."""
    has_reference: bool = True
    """False if the original is Triton code, so that there is no PyTorch to time or compile."""
    functions: list[str] = []
    """Those that the task calls, if not `run`."""
    library_calls: bool = False
    """Whether PyTorch's operators may stay beside a candidate's kernels."""
    preparable: list[str] = []
    """The weights that a kernel's `prepare` may take."""
    objective: Goal = "auto"
    max_memory: float = MAX_MEMORY
    """In training mode, the most peak memory that a winner may need, over the start's."""
    card: Card
    ceilings: Ceilings
    has_gpu: bool
    """Whether kernels run on the card. If not, every time is an estimate."""
    torch_version: str
    triton_version: str

    @property
    def bench(self) -> list[ShapeValues]:
        return [workload.shape for workload in self.workloads]

    @property
    def mode(self) -> Mode:
        """`training` if the backward pass is timed at any workload."""
        return "training" if any(at.mode == "training" for at in self.workloads) else "forward"

    @property
    def weights(self) -> list[float]:
        return [workload.weight for workload in self.workloads]

    @property
    def work(self) -> Work:
        """Of one call at every workload."""
        return sum((workload.work for workload in self.workloads), Work())

    def by_workload(self, *dry_runs: DryRun) -> Iterator[tuple["Setup", list[DryRun]]]:
        """The task and the dry runs as they would be with each workload alone."""
        for index in range(len(self.workloads)):
            yield self.at(index), [dry_run.at(index) for dry_run in dry_runs]

    def at(self, workload: int) -> "Setup":
        return self.model_copy(update={"workloads": [self.workloads[workload]]})

    def starts_from_eager(self, start: DryRun) -> bool:
        """Whether the start, of which this is the dry run, leaves all its work to PyTorch."""
        return self.library_calls and not start.launches


def rates_of(card: Card, ceilings: Ceilings) -> Rates:
    """For a scan, which counts a whole model's operators in the sandbox."""
    precisions = _PRECISIONS | {"tf32": "tf32", "int8": "i8"}
    precisions |= {f"float8_{kind}": "f8" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")}
    matrix = {dtype: matrix_rate(name, card, ceilings) for dtype, name in precisions.items()}
    costs = OPERATOR_EFFICIENCY, LAUNCH_US, HOST_LAUNCH_US
    return Rates(ceilings.bytes_per_s, matrix, ceilings.vector_flops, *costs)


def estimate_us(dry_run: DryRun, card: Card, ceilings: Ceilings) -> float:
    """The time of all BENCH shapes. It means nothing for a dry run with a `gap` or a `failure`."""
    device = device_us(dry_run, card, ceilings)
    # The card waits for the host between short launches, but not before a call's first.
    later_launches = dry_run.launch_count - shape_count(dry_run)
    return max(device, later_launches * HOST_LAUNCH_US + device / max(dry_run.launch_count, 1))


def device_us(dry_run: DryRun, card: Card, ceilings: Ceilings) -> float:
    """The estimate without the waits for the host."""
    own = sum(launch_us(launch, dry_run.buffers, card, ceilings) for launch in dry_run.launches)
    return own + sum(operator_us(operator, ceilings) for operator in dry_run.operators)


def forward_share(dry_run: DryRun, card: Card, ceilings: Ceilings) -> float:
    """Of a training step's estimated time."""
    whole = device_us(dry_run, card, ceilings)
    return device_us(dry_run.of_pass(backward=False), card, ceilings) / whole if whole else 0


def is_launch_bound(dry_run: DryRun, card: Card, ceilings: Ceilings) -> bool:
    """Whether launching takes longer than the work that is launched."""
    working = device_us(dry_run, card, ceilings) - dry_run.launch_count * LAUNCH_US
    return working < estimate_us(dry_run, card, ceilings) / 2


def floor_us(work: Work, dry_run: DryRun | None, card: Card, ceilings: Ceilings) -> float:
    """The largest of `floor_parts`."""
    return max(floor_parts(work, dry_run, card, ceilings).values())


def least_estimate_us(work: Work, dry_run: DryRun, card: Card, ceilings: Ceilings) -> float:
    """The floor for an estimate, which charges a launch and a trip to memory whatever the work."""
    parts = floor_parts(work, dry_run, card, ceilings)
    latency = MEMORY_LATENCY_US * shape_count(dry_run)
    return parts["launch"] + max(parts["memory"], parts["compute"], latency)


def floor_parts(
    work: Work, dry_run: DryRun | None, card: Card, ceilings: Ceilings
) -> dict[Limit, float]:
    """Microseconds to move the needed bytes once, to do the needed products, and to launch."""
    return {
        "memory": 1e6 * bytes_needed(work, dry_run) / ceilings.bytes_per_s,
        "compute": 1e6 * flops_needed(work, dry_run) / task_matrix_rate(dry_run, card, ceilings),
        "launch": LAUNCH_US * (shape_count(dry_run) if dry_run else 1),
    }


def work_of_the_start(work: Work, start: DryRun) -> Work:
    """With no reference in PyTorch, the task's outputs and products are the starting kernel's."""
    written = {a.buffer for launch in start.launches for a in launch.accesses if a.kind != "load"}
    outputs = (
        buffer.bytes
        for index, buffer in enumerate(start.buffers)
        if buffer.role == "output" or (buffer.role == "input" and index in written)
    )
    if work.reread_bytes:  # Without a GPU, only the dry run knows the upstream gradients.
        inputs = sum(buffer.bytes for buffer in start.buffers if buffer.role == "input")
        work = replace(work, input_bytes=max(work.input_bytes, inputs))
    return replace(work, output_bytes=sum(outputs), matrix_flops=round(start.matrix_flops))


def bytes_needed(work: Work, dry_run: DryRun | None) -> int:
    """The inputs and outputs, less what a correct kernel shows can be left untouched.

    A backward pass also reads some of the forward pass's data again.
    """
    if dry_run is None or not is_exact(dry_run):
        return work.input_bytes + work.output_bytes

    def distinct(counted: dict[int, float], *roles: str) -> int:
        buffers = ((size, dry_run.buffers[index]) for index, size in counted.items())
        sizes = (distinct_bytes(size, buffer) for size, buffer in buffers if buffer.role in roles)
        return round(sum(sizes))

    read, written = _traffic(dry_run)
    needed = min(work.input_bytes, distinct(read, "input"))
    needed += min(work.output_bytes, distinct(written, "input", "output"))
    if not work.reread_bytes:
        return needed
    earlier = dry_run.buffers_of_both_passes
    again = {k: v for k, v in _traffic(dry_run.of_pass(backward=True))[0].items() if k in earlier}
    return needed + min(work.reread_bytes, distinct(again, "input", "output", "intermediate"))


def _traffic(dry_run: DryRun) -> tuple[dict[int, float], dict[int, float]]:
    """The bytes that are read, and those that are written, by buffer."""
    read: dict[int, float] = defaultdict(float)
    written: dict[int, float] = defaultdict(float)
    for launch in dry_run.launches:
        for access in launch.accesses:
            if access.buffer is not None and not access.revisit:
                side = read if access.kind == "load" else written
                side[access.buffer] += access.bytes * launch.repeats
    for operator in dry_run.operators:
        for side, sizes in ((read, operator.reads), (written, operator.writes)):
            for index, size in sizes.items():
                side[index] += size * operator.repeats
    return read, written


def flops_needed(work: Work, dry_run: DryRun | None) -> float:
    """The reference's matrix FLOPs, or the kernel's if it skips some, as under a causal mask."""
    counted = dry_run.matrix_flops if dry_run and is_exact(dry_run) else 0
    return min(work.matrix_flops, counted or work.matrix_flops)


def flops_done(work: Work, dry_run: DryRun) -> float:
    """As `flops_needed`, but a kernel that is seen to need no products at all is believed."""
    counted = dry_run.matrix_flops if is_exact(dry_run) else work.matrix_flops
    return min(work.matrix_flops, counted)


def task_matrix_rate(dry_run: DryRun | None, card: Card, ceilings: Ceilings) -> float:
    """The best rate open to the task: its narrowest float input's, or the kernel's dots'."""
    if dry_run is None:
        return ceilings.matrix_flops
    precisions = [dot.precision for launch in dry_run.launches for dot in launch.dots]
    precisions += [operator.precision for operator in dry_run.operators if operator.matrix_flops]
    precisions += [
        _PRECISIONS.get(buffer.dtype, "f8")
        for buffer in dry_run.buffers
        if buffer.role == "input" and "float" in buffer.dtype
    ]
    return max(matrix_rate(precision, card, ceilings) for precision in precisions or ["f16"])


def shape_count(dry_run: DryRun) -> int:
    """The fewest launches that could do: one for each shape, and one for each backward pass."""
    steps: list[Launch | Operator] = [*dry_run.launches, *dry_run.operators]
    return len({(step.shape, step.in_backward) for step in steps})


def is_exact(dry_run: DryRun) -> bool:
    """Whether every launch was counted, with no guess and no unknown buffer."""
    if dry_run.gap or dry_run.failure or not dry_run.launch_count:
        return False
    return all(
        launch.counts
        and not launch.counts.guessed
        and all(access.buffer is not None for access in launch.accesses)
        for launch in dry_run.launches
    )
