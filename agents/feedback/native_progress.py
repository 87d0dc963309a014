"""Rates and advises on CUDA code from its text and the task's work, where no profile can."""

import re
from dataclasses import dataclass

from flopsmith.agents.feedback.advice import Advice
from flopsmith.agents.feedback.changes import Change
from flopsmith.agents.feedback.native_mistakes import is_native
from flopsmith.agents.feedback.outcome import Outcome
from flopsmith.profiler.roofline import Setup

_WIDE = r"Pack<|\b(float|u?int)4\b|cp\.async|memcpy_async"
_MATRIX_UNITS = r"mma_sync|mma\.sync|wgmma|_mfma_"
_ASYNC_COPIES = r"cp\.async|memcpy_async"
_GAINS = {
    _MATRIX_UNITS: "Tiling: the products now run on the matrix units",
    _ASYNC_COPIES: "Pipelining: copies now overlap the arithmetic",
    _WIDE: "Vectorisation: the loads are now wide",
}


@dataclass(frozen=True)
class _Idea:
    technique: str
    action: str
    unless: str | None = None
    """A pattern for code that already does it."""


_IDEAS = {
    "memory": (
        _Idea(
            "vectorisation",
            "Move 16 bytes a thread with `Pack`, neighbouring threads at neighbouring addresses, "
            "and keep a narrow path for what is not aligned.",
            unless=_WIDE,
        ),
        _Idea(
            "more loads in flight",
            "Let each thread issue 2 to 8 independent packs before it uses any, in a loop with a "
            "constant bound, and launch several blocks for each multiprocessor.",
        ),
        _Idea(
            "a single pass",
            "Read each input once and keep it in registers, as Triton does with a block. Go "
            "through a padded shared tile where reads and writes run along different axes.",
        ),
        _Idea(
            "cheaper arithmetic",
            "Use `__expf` and a reciprocal, keep `double` and 64-bit division out of the loops, "
            "and reduce by shuffles before shared memory or atomics.",
        ),
    ),
    "compute": (
        _Idea(
            "the matrix units",
            "Multiply with `mma.sync` or `wmma` (MFMA on AMD) into fp32, behind the platform "
            "guard, and keep the present loop as the portable path.",
            unless=_MATRIX_UNITS,
        ),
        _Idea(
            "pipelining",
            "Keep two or more stages of operand tiles in shared memory, and load the next while "
            "this one is multiplied (`cp.async` on NVIDIA).",
            unless=_ASYNC_COPIES,
        ),
        _Idea(
            "tiling",
            "Use the Triton kernel's tile or a larger one, about 64 x 64 a warp, and pad or "
            "swizzle the shared tiles so that fragment loads meet no bank conflict.",
        ),
        _Idea("tile order", "Walk the tiles in bands, so that blocks share operands in the cache."),
    ),
}


def native_change(parent: str, source: str) -> Change:
    if not is_native(parent):
        return Change("Fair", "A translation of the Triton kernel")
    before, after = _code(parent), _code(source)
    if re.sub(r"\b\d+\b", "", before).split() == re.sub(r"\b\d+\b", "", after).split():
        return Change("Poor", "Parameters only: the algorithm is the same")
    for pattern, description in _GAINS.items():
        if re.search(pattern, after) and not re.search(pattern, before):
            return Change("Good", description)
    return Change("Fair", "An edit of the translation")


def native_advice(outcome: Outcome, setup: Setup) -> Advice:
    work, ceilings, speed = setup.work, setup.ceilings, outcome.verdict.speed
    memory_us = 1e6 * (work.input_bytes + work.output_bytes) / ceilings.bytes_per_s
    compute_us = 1e6 * work.matrix_flops / ceilings.matrix_flops
    bound = "compute" if compute_us > memory_us else "memory"
    code = _code(outcome.source or "")
    ideas = [idea for idea in _IDEAS[bound] if not (idea.unless and re.search(idea.unless, code))]
    # What the code plainly lacks comes first. Guesses take turns.
    given = sum(attempt.route != "failed" for attempt in outcome.attempts)
    idea = ideas[0] if ideas[0].unless else ideas[given % len(ideas)]
    evidence = f"By its bytes and FLOPs, the task is {bound}-bound."
    if idea.unless:
        evidence += f" The code shows no sign of {idea.technique}."
    if speed and len(speed.kernels) > 1:
        slowest = max(speed.kernels, key=lambda kernel: kernel.time_us)
        evidence += f" Its slowest kernel is `{slowest.name[:120]}`, at {slowest.time_us:.1f} us."
    floor_us = max(memory_us, compute_us)
    gain = max(speed.time_us / floor_us, 1.0) if speed and floor_us else None
    return Advice(evidence, idea.technique, idea.action, gain)


def _code(source: str) -> str:
    return re.sub(r"//.*", "", source)
