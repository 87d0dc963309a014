"""Where a kernel's time goes."""

from typing import Any

from pydantic import BaseModel

from flopsmith.judge import roofline
from flopsmith.judge.cost import operator_us, vector_us
from flopsmith.judge.diagnosis import diagnose
from flopsmith.judge.evidence import Survey
from flopsmith.judge.finding import Bottleneck, Finding
from flopsmith.judge.kernel_profile import KernelProfile, kernel_profiles
from flopsmith.judge.profile_text import profile_text
from flopsmith.judge.setup import Setup
from flopsmith.judge.units import time_text
from flopsmith.judge.verdict import Basis, Speed, TracedKernel

__all__ = ["Bottleneck", "Finding", "KernelProfile", "Profile", "build_profile"]

_AT_FLOOR = 1.05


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

    def as_text(self) -> str:
        """A few chosen figures and the diagnosis, for a model or a terminal."""
        return profile_text(self)


def build_profile(
    setup: Setup, survey: Survey, speed: Speed | None, counters: dict[str, Any] | None = None
) -> Profile:
    """`speed` counts only if it was measured. `counters` is what `worker.counters` collected."""
    card, ceilings, counters = setup.card, setup.ceilings, counters or {}
    measured = speed if speed and speed.basis == "measured" else None
    trace = measured.kernels if measured else []
    estimate = 0 if survey.gap else roofline.estimate_us(survey, card, ceilings)
    time = measured.time_us if measured else estimate
    floor_of = roofline.floor_us if measured else roofline.least_estimate_us
    floor = floor_of(setup.work, survey, card, ceilings)
    torch_us = measured.torch_us if measured else None
    near_floor = 0 < time <= _AT_FLOOR * floor
    needed = roofline.bytes_needed(setup.work, survey)
    matrix = roofline.matrix_flops(survey)
    vector = sum(
        (each.counts.vector_flops + each.counts.transcendental_flops) * each.repeats
        for each in survey.launches
        if each.counts
    )
    uses_products = setup.work.matrix_flops or matrix
    peak = (
        roofline.task_matrix_rate(survey, card, ceilings)
        if uses_products
        else ceilings.vector_flops
    )
    return Profile(
        basis="measured" if measured else "estimated",
        kernels=kernel_profiles(setup, survey, trace, counters.get("kernels", [])),
        launches=len(trace) or survey.launch_count,
        bytes_moved=survey.bytes_moved,
        bytes_needed=needed,
        bound=_bound(setup, survey),
        time_us=time,
        floor_us=floor,
        at_floor=near_floor and (torch_us is None or time <= torch_us),
        findings=diagnose(setup, survey, time / floor) if estimate and not near_floor else [],
        notes=_notes(setup, survey, measured)
        + ([counters["note"]] if counters.get("note") else []),
        card=f"{card.name} ({card.target})",
        units=card.units,
        floor_basis="measured" if ceilings.measured else "estimated",
        floor_share=floor / time if time else 0,
        matrix_flops=round(matrix),
        vector_flops=round(vector),
        intensity=(matrix + vector) / max(needed, 1),
        ridge=peak / ceilings.bytes_per_s,
        wrapper_kernels=_wrapper_kernels(setup, survey, trace),
        host_us=measured.host_us if measured else None,
        torch_us=torch_us,
        torch_kernels=measured.torch_kernels if measured else [],
        torch_operators=setup.work.operators,
    )


def _bound(setup: Setup, survey: Survey) -> roofline.Limit:
    card, ceilings = setup.card, setup.ceilings
    if not survey.gap and roofline.is_launch_bound(survey, card, ceilings):
        return "launch"
    parts = roofline.floor_parts(setup.work, survey, card, ceilings)
    arithmetic = sum(
        vector_us(each.counts.vector_flops, each.counts.transcendental_flops, ceilings)
        * each.repeats
        for each in survey.launches
        if each.counts
    )
    return "compute" if max(parts["compute"], arithmetic) > parts["memory"] else "memory"


def _wrapper_kernels(setup: Setup, survey: Survey, trace: list[TracedKernel]) -> list[TracedKernel]:
    if trace:
        own = {launch.name for launch in survey.launches}
        return [each for each in trace if each.name.removesuffix(".kd") not in own]
    return [
        TracedKernel(name=each.name, time_us=operator_us(each, setup.ceilings))
        for each in survey.operators
    ]


def _notes(setup: Setup, survey: Survey, measured: Speed | None) -> list[str]:
    notes = list(survey.notes)
    if survey.gap:
        notes.append(f"Traffic and arithmetic could not be counted. {survey.gap}")
    if any(launch.counts and launch.counts.guessed for launch in survey.launches):
        notes.append("A loop or a branch depends on loaded data, so the counts are a guess.")
    if measured is None and setup.card.vendor == "amd":
        notes.append("The estimate is uncalibrated on AMD cards.")
    if measured and measured.host_us and measured.host_us > measured.time_us:
        notes.append(
            f"A call takes the host {time_text(measured.host_us)}, longer than the card: calls in "
            "a row will wait for Python unless it does less or they are put in a graph."
        )
    return notes
