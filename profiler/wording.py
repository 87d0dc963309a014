"""A profile as sentences, for models, the terminal and the HTML page."""

from flopsmith.profiler.bottlenecks.finding import Finding
from flopsmith.profiler.profile import KernelProfile, Profile, StepProfile
from flopsmith.profiler.units import flops_text, size_text, time_text
from flopsmith.protocol.launches import Counters
from flopsmith.protocol.measurements import TracedKernel

_MOST_LISTED = 6
_LONGEST_NAME = 80


def profile_text(profile: Profile) -> str:
    """A few chosen figures and the diagnosis, for a model or a terminal."""
    lines = [headline(profile)]
    lines += [f"{name}: {' '.join(facts)}" for name, facts in pillars(profile).items()]
    lines.append(f"Diagnosis: {conclusion(profile)}")
    lines += [
        f"{rank}. {finding_title(finding)}: {finding.evidence} {finding.advice}"
        for rank, finding in enumerate(profile.findings, start=1)
    ]
    return "\n".join(lines + [f"Note: {note}" for note in profile.notes])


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
