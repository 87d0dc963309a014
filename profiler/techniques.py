"""The catalogue of optimization techniques: their ids and names, and when to suggest each.

Findings, feedback, wide rounds and prompts name a technique only through `Technique`. The
optimizer's longer guide to them is `prompts/optimizer/techniques.j2`.
"""

import re
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from flopsmith.profiler.roofline import Limit, Setup


class Technique(StrEnum):
    """A member's name is the technique's id, and its value what people and models read."""

    ALGEBRA = "algebra"
    ALIGNMENT = "alignment"
    CACHE_POLICY = "cache policy"
    CHEAPER_FUNCTIONS = "cheaper functions"
    COALESCING = "coalescing"
    FEWER_LAUNCHES = "fewer launches"
    FP32_ACCUMULATION = "fp32 accumulation"
    FUSION = "fusion"
    HIGHER_OCCUPANCY = "higher occupancy"
    LARGER_BLOCKS = "larger blocks"
    LEAN_HOST = "lean host code"
    LESS_ARITHMETIC = "less arithmetic"
    LOADS_IN_FLIGHT = "more loads in flight"
    LOWER_REGISTER_PRESSURE = "lower register pressure"
    MATRIX_UNITS = "matrix units"
    MORE_PROGRAMS = "more programs"
    ONLINE_ALGORITHM = "online algorithm"
    OVERLAP = "overlap"
    PERSISTENT_KERNEL = "persistent kernel"
    PIPELINING = "pipelining"
    RECOMPUTATION = "recomputation"
    SHARED_GRADIENT_PASS = "one pass for several gradients"
    SINGLE_PASS = "single pass"
    SPLIT_K = "split-K"
    SPLIT_WEIGHT_GRADIENT = "weight gradients as split reductions"
    TENSOR_DESCRIPTORS = "tensor descriptors"
    TILE_ORDER = "tile order"
    TILING = "tiling"
    TWO_LEVEL_REDUCTION = "two-level reduction"
    VECTORISATION = "vectorisation"
    WORK_SPLITTING = "work splitting"

    @property
    def heading(self) -> str:
        """The name as it begins a sentence."""
        return self[0].upper() + self[1:]


@dataclass(frozen=True)
class Platform:
    """What a card and a Triton version support, so that nothing else is suggested."""

    amd: bool
    cdna: bool
    """An AMD data-centre card: 64 lanes a wave, and MFMA matrix units."""
    descriptors: bool
    """Tensor descriptors reach a copy engine. Elsewhere they compile to plain loads."""
    flattens_loops: bool
    block_pointers: bool
    fuses_multiply_add: bool

    @classmethod
    def of(cls, setup: Setup) -> Self:
        triton = tuple(map(int, re.findall(r"\d+", setup.triton_version)[:2]))
        capability = re.match(r"sm_?(\d+)", setup.card.target)
        return cls(
            amd=setup.card.vendor == "amd",
            cdna=setup.card.target.startswith("gfx9"),
            descriptors=capability is not None and int(capability[1]) >= 90 and triton >= (3, 4),
            flattens_loops=triton >= (3, 3),
            block_pointers=triton < (3, 9),
            fuses_multiply_add=triton < (3, 10),
        )


_TRITON_IDEAS: dict[Limit, dict[Technique, str]] = {
    "memory": {
        Technique.LOADS_IN_FLIGHT: "Have every unit busy from start to end, with wide loads "
        "issued well before they are used, and little arithmetic for each byte.",
        Technique.CACHE_POLICY: "Have the tuner time eviction hints on the data that is touched "
        "once, and let programs that read the same data run next to each other.",
        Technique.WORK_SPLITTING: "Divide the data among programs in another way: another "
        "axis, longer contiguous runs, or a few persistent programs.",
        Technique.TILING: "Give each program a larger tile, so that shared inputs are loaded once.",
    },
    "compute": {
        Technique.LESS_ARITHMETIC: "Move masks, address arithmetic and scaling out of the inner "
        "loop, make slow functions cheaper, and skip tiles that add nothing.",
        Technique.OVERLAP: "Let the matrix units work during the vector steps: fit more programs "
        "on a unit, or start the next product before the last one's vector work.",
        Technique.PERSISTENT_KERNEL: "Launch about one program a unit, and loop over the tiles "
        "in it.",
        Technique.TILE_ORDER: "Walk the tiles in bands, so that neighbouring programs share "
        "operands in the cache.",
        Technique.TENSOR_DESCRIPTORS: "Load the operand tiles through descriptors where the "
        "strides are multiples of 16 bytes.",
    },
    "launch": {
        Technique.LEAN_HOST: "Cut the allocations, copies and Python that `run` does for each "
        "call.",
        Technique.FUSION: "Do all the work in one launch, with no buffer to zero first.",
    },
}

_TRAINING_IDEAS = {
    Technique.RECOMPUTATION: "Save only inputs, outputs and small statistics for the backward "
    "pass, and compute the rest again there.",
    Technique.SHARED_GRADIENT_PASS: "Compute all gradients that need the same loads in one kernel, "
    "so that the upstream gradient and the saved tensors are read once.",
    Technique.SPLIT_WEIGHT_GRADIENT: "Let a few programs for each unit loop over the rows with an "
    "fp32 partial of each weight's gradient, and add the partials in a small second step.",
}

NATIVE_IDEAS: dict[Limit, dict[Technique, str]] = {
    "memory": {
        Technique.VECTORISATION: "Move 16 bytes a thread with `Pack`, neighbouring threads at "
        "neighbouring addresses, and keep a narrow path for what is not aligned.",
        Technique.LOADS_IN_FLIGHT: "Let each thread issue 2 to 8 independent packs before it uses "
        "any, in a loop with a constant bound, and launch several blocks for each multiprocessor.",
        Technique.SINGLE_PASS: "Read each input once and keep it in registers, as Triton does "
        "with a block. Go through a padded shared tile where reads and writes run along "
        "different axes.",
        Technique.LESS_ARITHMETIC: "Use `__expf` and a reciprocal, keep `double` and 64-bit "
        "division out of the loops, and reduce by shuffles before shared memory or atomics.",
    },
    "compute": {
        Technique.MATRIX_UNITS: "Multiply with `mma.sync` or `wmma` (MFMA on AMD) into fp32, "
        "behind the platform guard, and keep the present loop as the portable path.",
        Technique.PIPELINING: "Keep two or more stages of operand tiles in shared memory, and "
        "load the next while this one is multiplied (`cp.async` on NVIDIA).",
        Technique.TILING: "Use the Triton kernel's tile or a larger one, about 64 x 64 a warp, "
        "and pad or swizzle the shared tiles so that fragment loads meet no bank conflict.",
        Technique.TILE_ORDER: "Walk the tiles in bands, so that blocks share operands in the "
        "cache.",
    },
}
"""What to try in CUDA or HIP code with that bound, the likeliest to pay first."""


def ideas_for(bound: Limit, setup: Setup) -> list[tuple[Technique, str]]:
    """What to try in Triton when a profile names no cause, the likeliest to pay first."""
    first = _TRAINING_IDEAS if setup.mode == "training" and bound == "memory" else {}
    return [
        (technique, action)
        for technique, action in (first | _TRITON_IDEAS[bound]).items()
        if technique != Technique.TENSOR_DESCRIPTORS or Platform.of(setup).descriptors
    ]


def all_ideas(setup: Setup) -> list[tuple[Technique, str]]:
    return [idea for bound in _TRITON_IDEAS for idea in ideas_for(bound, setup)]
