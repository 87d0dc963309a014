"""The figures of each launch, joined from the compiler, the GPU's trace and its counters."""

from collections import defaultdict
from typing import Any, TypeVar

from pydantic import BaseModel

from flopsmith.judge.causes.suspect import is_strided
from flopsmith.judge.cost import launch_us
from flopsmith.judge.evidence import Launch, Survey
from flopsmith.judge.occupancy import occupancy
from flopsmith.judge.setup import Setup
from flopsmith.judge.verdict import Basis, TracedKernel

_Record = TypeVar("_Record", TracedKernel, "Counters")


class Counters(BaseModel):
    """One launch, as `ncu` or `rocprofv3` saw it."""

    name: str
    time_us: float | None = None
    registers: int | None = None
    achieved_occupancy: float | None = None
    dram_bytes: int | None = None
    stalls: dict[str, float] = {}
    """The main reasons why warps wait, each with its share of their time."""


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


def kernel_profiles(
    setup: Setup, survey: Survey, trace: list[TracedKernel], counters: list[dict[str, Any]]
) -> list[KernelProfile]:
    traced = _deal(trace, survey.launches)
    counted = _deal([Counters(**each) for each in counters], survey.launches)
    return [
        _profile(launch, setup, survey, its_trace, its_counters)
        for launch, its_trace, its_counters in zip(survey.launches, traced, counted, strict=True)
    ]


def _deal(records: list[_Record], launches: list[Launch]) -> list[list[_Record]]:
    """Each launch's records, by name and from the end: warm-up and autotuning come first."""
    by_name: dict[str, list[_Record]] = defaultdict(list)
    for record in records:
        by_name[record.name.removesuffix(".kd")].append(record)
    dealt = []
    for launch in reversed(launches):
        dealt.append(by_name[launch.name][-launch.repeats :])
        del by_name[launch.name][-launch.repeats :]
    return dealt[::-1]


def _profile(
    launch: Launch,
    setup: Setup,
    survey: Survey,
    trace: list[TracedKernel],
    counters: list[Counters],
) -> KernelProfile:
    fit = occupancy(launch, setup.card)
    loads = [access for access in launch.accesses if access.kind == "load"]
    estimate = launch_us(launch, survey.buffers, setup.card, setup.ceilings)
    return KernelProfile(
        name=launch.name,
        registers=launch.registers,
        spills=launch.spills,
        shared_bytes=launch.shared_bytes,
        occupancy=fit.share,
        time_us=sum(each.time_us for each in trace) if trace else estimate,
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
    )
