"""Where a kernel's time goes, as figures and as sentences for models and the terminal."""

from collections import defaultdict
from typing import Protocol, TypeVar

from pydantic import BaseModel

from flopsmith.profiler import roofline
from flopsmith.profiler.bottlenecks.diagnosis import diagnose
from flopsmith.profiler.bottlenecks.finding import Bottleneck, Finding, is_strided
from flopsmith.profiler.cards import dots_use_matrix_units
from flopsmith.profiler.cost import launch_us, occupancy, operator_us, vector_us
from flopsmith.profiler.roofline import Setup
from flopsmith.profiler.units import flops_text, size_text, time_text
from flopsmith.protocol.launches import CounterReport, Counters, DryRun, Launch
from flopsmith.protocol.measurements import TracedKernel
from flopsmith.protocol.objective import Basis

_Record = TypeVar("_Record", TracedKernel, Counters)


__all__ = ["Bottleneck", "Finding", "Profile"]

_AT_FLOOR = 1.05

_MOST_LISTED = 6
_LONGEST_NAME = 80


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

    def as_text(self) -> str:
        """A few chosen figures and the diagnosis, for a model or a terminal."""
        lines = [headline(self)]
        lines += [f"{name}: {' '.join(facts)}" for name, facts in pillars(self).items()]
        lines.append(f"Diagnosis: {conclusion(self)}")
        lines += [
            f"{rank}. {finding_title(finding)}: {finding.evidence} {finding.advice}"
            for rank, finding in enumerate(self.findings, start=1)
        ]
        return "\n".join(lines + [f"Note: {note}" for note in self.notes])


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


def headline(profile: Profile) -> str:
    floor = f"the {profile.floor_basis} floor of {time_text(profile.floor_us)}"
    if not profile.time_us:
        return f"No time could be estimated on {profile.card}, against {floor}."
    shapes = len(profile.launches_by_shape)
    sums = f" Totals are of one call at each of the {shapes} timed shapes." * bool(shapes)
    return (
        f"{time_text(profile.time_us)} ({profile.basis}) on {profile.card}: "
        f"{profile.floor_share:.0%} of {floor}; {profile.bound}-bound.{sums}"
    )


def pillars(profile: Profile) -> dict[str, list[str]]:
    """Sentences under each heading."""
    kernels = sorted(profile.kernels, key=lambda kernel: -kernel.time_us)[:_MOST_LISTED]
    return {
        **({"Passes": _passes(profile.step)} if profile.step else {}),
        "Memory": _memory(profile, kernels),
        "Compute": _compute(profile),
        "Occupancy": [_occupancy(kernel, profile.units) for kernel in kernels] or ["Unknown."],
        "Launches": _launches(profile, kernels),
    }


def conclusion(profile: Profile) -> str:
    if profile.at_floor:
        return f"At the {profile.floor_basis} floor: no more than 5% is left to gain."
    if profile.findings:
        return "The largest expected gain comes first."
    return "No single cause stands out in these figures."


def finding_title(finding: Finding) -> str:
    where = f" at line {finding.line}" if finding.line else ""
    name = finding.bottleneck.replace("_", " ")
    return f"{name}{where} (technique: {finding.technique}; estimated gain {finding.gain:.2f}x)"


def _passes(step: StepProfile) -> list[str]:
    return [
        f"Forward {time_text(step.forward_us)}, backward {time_text(step.backward_us)} "
        f"({step.basis}).",
        f"Peak memory {size_text(step.peak_bytes)}, with {size_text(step.saved_bytes)} saved for "
        "the backward pass beside inputs and outputs.",
    ]


def _memory(profile: Profile, kernels: list[KernelProfile]) -> list[str]:
    if not profile.bytes_moved:
        return [f"{size_text(profile.bytes_needed)} needed."]
    facts = [
        f"{size_text(profile.bytes_moved)} moved for {size_text(profile.bytes_needed)} needed "
        f"({profile.bytes_moved / max(profile.bytes_needed, 1):.1f}x, cache hits included)."
    ]
    for kernel in kernels:
        if kernel.load_bits:
            facts.append(f"{kernel.name} loads {kernel.load_bits} bits a thread.")
        facts += [f"Strided access at line {line}." for line in kernel.strided_lines]
    return list(dict.fromkeys(facts))


def _compute(profile: Profile) -> list[str]:
    used = sorted({k.matrix_instruction for k in profile.kernels if k.matrix_instruction})
    if profile.matrix_flops and not profile.kernels:
        used = ["left to PyTorch"]
    return [
        f"{flops_text(profile.matrix_flops)} in dots, {flops_text(profile.vector_flops)} outside.",
        f"{profile.intensity:,.1f} FLOPs a needed byte, against a ridge of {profile.ridge:,.0f}.",
        f"Matrix units: {', '.join(used) or 'not used'}.",
    ]


def _occupancy(kernel: KernelProfile, units: int) -> str:
    return (
        f"{kernel.title}: {kernel.registers} registers, {kernel.spills} spills, "
        f"{size_text(kernel.shared_bytes)} shared; {kernel.occupancy:.0%} occupancy (limit: "
        f"{kernel.occupancy_limit}); {kernel.programs:,} programs of {kernel.warps} warps fill "
        f"the {units} units {kernel.waves:,.2f} times."
    ) + (_counters(kernel.counters) if kernel.counters else "")


def _counters(counters: Counters) -> str:
    facts = [f"{share:.0%} stalled on {reason}" for reason, share in counters.stalls.items()]
    if counters.dram_bytes is not None:
        facts.insert(0, f"{size_text(counters.dram_bytes)} of DRAM traffic")
    if counters.achieved_occupancy is not None:
        facts.insert(0, f"{counters.achieved_occupancy:.0%} achieved occupancy")
    return f" Counters: {', '.join(facts)}." if facts else ""


def _launches(profile: Profile, kernels: list[KernelProfile]) -> list[str]:
    host = "" if profile.host_us is None else f"; the host takes {time_text(profile.host_us)}"
    facts = [f"{profile.launches:,} in all{host}."]
    if by_shape := profile.launches_by_shape:
        counts = "; ".join(f"{count:,} at {shape}" for shape, count in by_shape)
        if len({count for _, count in by_shape}) == 1:
            counts = f"{profile.launches_a_call:,} at every shape"
        facts = [f"A call makes {counts}{host and f'{host} in total'}."]
    for kernel in kernels:
        times = f" x{kernel.launches}" if kernel.launches > 1 else ""
        times += " in the backward pass" * kernel.in_backward
        facts.append(f"{kernel.title}{times}: {time_text(kernel.time_us)} ({kernel.basis}).")
    if profile.wrapper_kernels:
        facts.append(
            f"Left to PyTorch ({profile.basis}): {listed_kernels(profile.wrapper_kernels)}."
        )
    if profile.torch_us is not None:
        detail = f": {listed_kernels(profile.torch_kernels)}" if profile.torch_kernels else ""
        facts.append(f"PyTorch does the task in {time_text(profile.torch_us)} (measured){detail}.")
    elif profile.torch_operators:
        names = list(dict.fromkeys(profile.torch_operators))
        facts.append(f"PyTorch does the task with {', '.join(names[: 2 * _MOST_LISTED])}.")
    return facts


def listed_kernels(kernels: list[TracedKernel]) -> str:
    totals: dict[str, float] = {}
    for kernel in kernels:
        totals[kernel.name] = totals.get(kernel.name, 0) + kernel.time_us
    longest = sorted(totals, key=lambda name: -totals[name])
    shown = [f"{name[:_LONGEST_NAME]} {time_text(totals[name])}" for name in longest[:_MOST_LISTED]]
    rest = len(longest) - len(shown)
    return "; ".join(shown) + (f"; and {rest} more" if rest else "")
