"""Where a kernel's time goes, as figures from a dry run, a trace and hardware counters."""

from collections import defaultdict
from typing import Protocol, TypeVar

from pydantic import BaseModel

from flopsmith.profiler import roofline
from flopsmith.profiler.bottlenecks.diagnosis import diagnose
from flopsmith.profiler.bottlenecks.finding import Finding, is_strided
from flopsmith.profiler.cards import dots_use_matrix_units
from flopsmith.profiler.cost import launch_us, occupancy, operator_us, vector_us
from flopsmith.profiler.roofline import Setup
from flopsmith.profiler.units import time_text
from flopsmith.protocol.launches import CounterReport, Counters, DryRun, Launch
from flopsmith.protocol.measurements import TracedKernel
from flopsmith.protocol.objective import Basis

_Record = TypeVar("_Record", TracedKernel, Counters)

_AT_FLOOR = 1.05


class Timing(Protocol):
    """What a profile takes from a measured verdict."""

    basis: Basis
    time_us: float
    host_us: float | None
    torch_us: float | None
    kernels: list[TracedKernel]
    torch_kernels: list[TracedKernel]

    @property
    def backward_us(self) -> float | None: ...


class KernelProfile(BaseModel):
    name: str
    registers: int
    spills: int
    shared_bytes: int
    occupancy: float
    """Resident waves as a share of the card's maximum."""
    time_us: float
    """Of all its launches."""
    basis: Basis = "estimated"
    line: int | None = None
    launches: int = 1
    programs: int = 0
    warps: int = 0
    occupancy_limit: str = ""
    waves: float = 0
    """How many times the grid fills the card."""
    load_bits: int | None = None
    """The width of the load that moves the most bytes."""
    strided_lines: list[int] = []
    matrix_instruction: str | None = None
    counters: Counters | None = None
    in_backward: bool = False
    shape: str = ""
    """The BENCH shape that it is launched at, if there are several."""

    @property
    def title(self) -> str:
        return f"{self.name} at {self.shape}" if self.shape else self.name


def _kernel_profiles(
    setup: Setup, dry_run: DryRun, trace: list[TracedKernel], counters: list[Counters]
) -> list[KernelProfile]:
    traced = _by_launch(trace, dry_run.launches)
    counted = _by_launch(counters, dry_run.launches)
    return [
        _profile(launch, setup, dry_run, its_trace, its_counters)
        for launch, its_trace, its_counters in zip(dry_run.launches, traced, counted, strict=True)
    ]


def _by_launch(records: list[_Record], launches: list[Launch]) -> list[list[_Record]]:
    """Each launch's records, by name and from the end: warm-up and autotuning come first."""
    by_name: dict[str, list[_Record]] = defaultdict(list)
    for record in records:
        by_name[record.name.removesuffix(".kd")].append(record)
    shares = []
    for launch in reversed(launches):
        shares.append(by_name[launch.name][-launch.repeats :])
        del by_name[launch.name][-launch.repeats :]
    return shares[::-1]


def _profile(
    launch: Launch,
    setup: Setup,
    dry_run: DryRun,
    trace: list[TracedKernel],
    counters: list[Counters],
) -> KernelProfile:
    fit = occupancy(launch, setup.card)
    loads = [access for access in launch.accesses if access.kind == "load"]
    estimate = launch_us(launch, dry_run.buffers, setup.card, setup.ceilings)
    return KernelProfile(
        name=launch.name,
        registers=launch.registers,
        spills=launch.spills,
        shared_bytes=launch.shared_bytes,
        occupancy=fit.share,
        time_us=sum(kernel.time_us for kernel in trace) if trace else estimate,
        basis="measured" if trace else "estimated",
        line=launch.line,
        launches=launch.repeats,
        programs=launch.programs,
        warps=launch.warps,
        occupancy_limit=fit.limit,
        waves=launch.programs / (fit.programs * setup.card.units),
        load_bits=max(loads, key=lambda access: access.bytes).width_bits if loads else None,
        strided_lines=sorted({a.line for a in launch.accesses if a.line and is_strided(a)}),
        matrix_instruction=launch.matrix_instruction,
        counters=counters[-1] if counters else None,
        in_backward=launch.in_backward,
        shape=setup.workloads[launch.shape].label if len(setup.workloads) > 1 else "",
    )


class StepProfile(BaseModel):
    """The two passes of a training step, over all workloads. They add up to the profile's time."""

    forward_us: float
    backward_us: float
    basis: Basis
    """Of how the time divides."""
    peak_bytes: int
    saved_bytes: int
    """These two are the largest of any workload."""


class Profile(BaseModel):
    basis: Basis
    kernels: list[KernelProfile]
    launches: int
    """Triton's and PyTorch's, over all BENCH shapes."""
    bytes_moved: int
    bytes_needed: int
    bound: roofline.Limit
    time_us: float
    """0 if it could be neither measured nor estimated."""
    floor_us: float
    at_floor: bool
    """Within 5% of the floor and, where that was measured, no slower than PyTorch."""
    findings: list[Finding]
    """The largest expected gain first."""
    notes: list[str] = []
    card: str = ""
    units: int = 0
    floor_basis: Basis = "estimated"
    """Whether the card's ceilings were measured, or taken from its datasheet."""
    floor_share: float = 0
    matrix_flops: int = 0
    vector_flops: int = 0
    intensity: float = 0
    """FLOPs for each needed byte."""
    ridge: float = 0
    """The intensity above which this card is limited by arithmetic."""
    wrapper_kernels: list[TracedKernel] = []
    """What the candidate leaves to PyTorch, such as fills and copies."""
    host_us: float | None = None
    torch_us: float | None = None
    torch_kernels: list[TracedKernel] = []
    torch_operators: list[str] = []
    step: StepProfile | None = None
    """In training mode."""
    launches_by_shape: list[tuple[str, int]] = []
    """Of one call at each BENCH shape, if there are several."""

    @property
    def launches_a_call(self) -> int:
        """At the shape that has the most."""
        return max((count for _, count in self.launches_by_shape), default=self.launches)


def build_profile(
    setup: Setup, dry_run: DryRun, speed: Timing | None, counters: CounterReport | None = None
) -> Profile:
    """`speed` counts only if it was measured."""
    card, ceilings, counters = setup.card, setup.ceilings, counters or CounterReport([])
    measured = speed if speed and speed.basis == "measured" else None
    trace = measured.kernels if measured else []
    estimate = 0 if dry_run.gap else roofline.estimate_us(dry_run, card, ceilings)
    time = measured.time_us if measured else estimate
    floor_of = roofline.floor_us if measured else roofline.least_estimate_us
    floor = floor_of(setup.work, dry_run, card, ceilings)
    torch_us = measured.torch_us if measured else None
    near_floor = 0 < time <= _AT_FLOOR * floor
    needed = roofline.bytes_needed(setup.work, dry_run)
    matrix = dry_run.matrix_flops
    vector = sum(
        (launch.counts.vector_flops + launch.counts.transcendental_flops) * launch.repeats
        for launch in dry_run.launches
        if launch.counts
    )
    uses_products = setup.work.matrix_flops or matrix
    peak = (
        roofline.task_matrix_rate(dry_run, card, ceilings)
        if uses_products
        else ceilings.vector_flops
    )
    return Profile(
        basis="measured" if measured else "estimated",
        kernels=_kernel_profiles(setup, dry_run, trace, counters.kernels),
        launches=len(trace) or dry_run.launch_count,
        bytes_moved=dry_run.bytes_moved,
        bytes_needed=needed,
        bound=_bound(setup, dry_run),
        time_us=time,
        floor_us=floor,
        at_floor=near_floor and (torch_us is None or time <= torch_us),
        findings=diagnose(setup, dry_run, time / floor) if estimate and not near_floor else [],
        notes=_notes(setup, dry_run, measured) + ([counters.gap] if counters.gap else []),
        card=f"{card.name} ({card.target})",
        units=card.units,
        floor_basis="measured" if ceilings.measured else "estimated",
        floor_share=floor / time if time else 0,
        matrix_flops=round(matrix),
        vector_flops=round(vector),
        intensity=(matrix + vector) / max(needed, 1),
        ridge=peak / ceilings.bytes_per_s,
        wrapper_kernels=_wrapper_kernels(setup, dry_run, trace),
        host_us=measured.host_us if measured else None,
        torch_us=torch_us,
        torch_kernels=measured.torch_kernels if measured else [],
        torch_operators=setup.work.operators,
        step=_step(setup, dry_run, measured, time) if setup.mode == "training" else None,
        launches_by_shape=_launches_by_shape(setup, dry_run, trace),
    )


def _launches_by_shape(
    setup: Setup, dry_run: DryRun, trace: list[TracedKernel]
) -> list[tuple[str, int]]:
    """The trace does not tell shapes apart, so what the dry run has missed is shared evenly."""
    if (shapes := len(setup.workloads)) == 1:
        return []
    missed = round((len(trace) - dry_run.launch_count) / shapes) if trace else 0
    return [
        (workload.label, max(dry_run.at(index).launch_count + missed, 1))
        for index, workload in enumerate(setup.workloads)
    ]


def _step(
    setup: Setup, dry_run: DryRun, measured: Timing | None, time: float
) -> StepProfile | None:
    memory = list(dry_run.memory.values())
    if not (time and memory) or dry_run.gap:
        return None
    backward_us = measured.backward_us if measured else None
    basis: Basis = "estimated" if backward_us is None else "measured"
    if backward_us is None:
        backward_us = time * (1 - roofline.forward_share(dry_run, setup.card, setup.ceilings))
    return StepProfile(
        forward_us=time - backward_us,
        backward_us=backward_us,
        basis=basis,
        peak_bytes=max(step.peak_bytes for step in memory),
        saved_bytes=max(step.saved_bytes for step in memory),
    )


def _bound(setup: Setup, dry_run: DryRun) -> roofline.Limit:
    card, ceilings = setup.card, setup.ceilings
    if not dry_run.gap and roofline.is_launch_bound(dry_run, card, ceilings):
        return "launch"
    parts = roofline.floor_parts(setup.work, dry_run, card, ceilings)
    arithmetic = sum(
        vector_us(launch.counts.vector_flops, launch.counts.transcendental_flops, ceilings)
        * launch.repeats
        for launch in dry_run.launches
        if launch.counts
    )
    return "compute" if max(parts["compute"], arithmetic) > parts["memory"] else "memory"


def _wrapper_kernels(
    setup: Setup, dry_run: DryRun, trace: list[TracedKernel]
) -> list[TracedKernel]:
    if trace:
        own = {launch.name for launch in dry_run.launches}
        return [kernel for kernel in trace if kernel.name.removesuffix(".kd") not in own]
    return [
        TracedKernel(name=operator.name, time_us=operator_us(operator, setup.ceilings))
        for operator in dry_run.operators
    ]


def _notes(setup: Setup, dry_run: DryRun, measured: Timing | None) -> list[str]:
    notes = list(dry_run.notes)
    if dry_run.gap:
        notes.append(f"Traffic and arithmetic could not be counted. {dry_run.gap}")
    if any(launch.counts and launch.counts.guessed for launch in dry_run.launches):
        notes.append("A loop or a branch depends on loaded data, so the counts are a guess.")
    if setup.work.matrix_flops and not dots_use_matrix_units(setup.card):
        notes.append(f"On {setup.card.target} Triton runs tl.dot on the vector units, always.")
    if measured is None and setup.card.vendor == "amd":
        notes.append("The estimate is uncalibrated on AMD cards.")
    if measured and measured.host_us and measured.host_us > measured.time_us:
        notes.append(
            f"A call takes the host {time_text(measured.host_us)}, longer than the card: calls in "
            "a row will wait for Python unless it does less or they are put in a graph."
        )
    return notes
