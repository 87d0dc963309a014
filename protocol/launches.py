"""What a kernel launches: found by a dry run, which compiles it, or by a vendor's profiler."""

import ast
import re
from dataclasses import dataclass, field, replace
from typing import Literal

from flopsmith.protocol.failures import Failure


@dataclass(frozen=True)
class Buffer:
    """One storage, however many views and launches reach it."""

    role: Literal["input", "output", "intermediate"]
    bytes: int
    dtype: str
    shape: int = 0
    """An index into BENCH: the first shape at which it is used."""


@dataclass(frozen=True)
class Access:
    """One load, store or atomic in the source. Bytes are those of the whole grid."""

    kind: Literal["load", "store", "atomic"]
    line: int | None
    argument: str
    buffer: int | None
    """An index into `DryRun.buffers`. None for a pointer that was itself loaded."""
    bytes: float
    """Masks are honoured, and an address twice in one tile counts once unless it is atomic."""
    sector_bytes: float
    """With the unused parts of the 32-byte sectors that it touches."""
    tile_bytes: float
    """Of one execution in one program, on average."""
    run_bytes: float
    """The mean length of a contiguous stretch."""
    stride_bytes: int
    """From one such stretch to the next; 0 if there is only one."""
    element_bytes: int
    width_bits: int | None
    """Per thread and instruction. None for a bulk copy, or if the compiler does not say."""
    indirect: bool
    """The addresses depend on loaded data."""
    revisit: bool
    """The same program already went over these addresses in an earlier pass."""


@dataclass(frozen=True)
class Dot:
    line: int | None
    tile: tuple[int, int, int]
    """M, N and K."""
    precision: str
    """The operands' type as the compiler names it, or `tf32`."""
    flops: float


def named_precision(file: ast.Module) -> Literal["ieee", "other"] | None:
    """The precision that a file's code asks of its fp32 dots, or None if Triton is left to it."""
    without_comments = ast.unparse(file)
    if re.search(r"allow_tf32\s*=\s*False|[\"']ieee[\"']", without_comments):
        return "ieee"
    return "other" if "allow_tf32" in without_comments else None


@dataclass(frozen=True)
class Counts:
    """Extrapolated from a few programs and a few turns of each loop."""

    accesses: list[Access]
    dots: list[Dot]
    vector_flops: float
    transcendental_flops: float
    lane_steps: float
    """Arithmetic as the threads issue it: with conversions, shuffles and idle lanes."""
    busiest_line: int | None
    """The line with the most vector arithmetic."""
    loop_trips: float
    """Of one program, on average; so are the next two."""
    waits: float
    """Round trips to memory, one after another."""
    pipelined_waits: float
    """Those of pipelined loops, divided by how many are under way at once."""
    guessed: bool
    """A loop or a branch depends on loaded data, so its count is a guess."""


@dataclass(frozen=True)
class Launch:
    name: str
    line: int | None
    """Of the launch statement, in the candidate's file."""
    grid: tuple[int, int, int]
    constants: dict[str, int | float | bool | str | None]
    """The `tl.constexpr` arguments, by name."""
    options: dict[str, int]
    """`num_warps`, `num_stages` and the AMD launch options, as compiled."""
    registers: int
    spills: int
    shared_bytes: int
    has_dot: bool
    stored_bytes: int
    """Counted stores and atomics of the whole grid."""
    warp_size: int = 32
    matrix_instruction: str | None = None
    shape: int = 0
    """An index into BENCH."""
    repeats: int = 1
    """How often a loop on the host makes this launch. Counts are those of one."""
    counts: Counts | None = None
    digest: str | None = None
    """Of the instructions and the scalar arguments, whatever text they came from."""
    in_backward: bool = False

    @property
    def programs(self) -> int:
        return self.grid[0] * self.grid[1] * self.grid[2]

    @property
    def warps(self) -> int:
        return self.options.get("num_warps", 4)

    @property
    def accesses(self) -> list[Access]:
        return self.counts.accesses if self.counts else []

    @property
    def dots(self) -> list[Dot]:
        return self.counts.dots if self.counts else []


@dataclass(frozen=True)
class Operator:
    """Device work that the wrapper leaves to PyTorch, such as a fill or a copy."""

    name: str
    line: int | None
    shape: int
    repeats: int
    reads: dict[int, int]
    """Bytes, by index into `DryRun.buffers`."""
    writes: dict[int, int]
    matrix_flops: int
    precision: str = "f16"
    """Of its products, named as a dot's is."""
    in_backward: bool = False

    @property
    def bytes(self) -> int:
        return sum(self.reads.values()) + sum(self.writes.values())


WHOLE_NUMBERS = "whole numbers"
"""Floats that are rounded to integers, in a type that could hold more."""
_HELD = {
    "fp64": ("fp32", "fp16", "bf16", "fp8", "int8"),
    "fp32": ("fp16", "bf16", "fp8", "int8"),
    **dict.fromkeys(("fp16", "bf16"), ("fp8", "int8", WHOLE_NUMBERS)),
    "int8": (WHOLE_NUMBERS,),
}


def holds(wide: str, narrow: str) -> bool:
    """Whether one type has the range and the digits of another."""
    return wide == narrow or narrow in _HELD.get(wide, ())


@dataclass(frozen=True)
class NarrowProduct:
    """A matrix product or a convolution with an operand that was cast down."""

    shape: int
    type: str
    """`fp16`, `bf16`, `fp8`, `int8` or `WHOLE_NUMBERS`."""
    line: int | None


@dataclass(frozen=True)
class StepMemory:
    """The bytes of the tensors in one training step."""

    peak_bytes: int
    """The most at any moment, with the inputs and the upstream gradients."""
    saved_bytes: int
    """Held from the forward pass to the backward pass, beside inputs and outputs."""


@dataclass(frozen=True)
class Prepared:
    """The bytes of the weights that a kernel's `prepare` took, and of what it made."""

    taken_bytes: int
    made_bytes: int


@dataclass(frozen=True)
class DryRun:
    launches: list[Launch] = field(default_factory=list)
    failure: Failure | None = None
    """It does not compile for the target, or does not fit the card."""
    gap: str | None = None
    """Why the launches could not be captured or counted, when that is no fault of the kernel."""
    operators: list[Operator] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    native: bool = False
    """It builds CUDA or HIP code, whose launches cannot be followed."""
    narrow_products: list[NarrowProduct] = field(default_factory=list)
    rounded: dict[str, str] = field(default_factory=dict)
    """The integer dtypes among its results that come from rounding floats, and how."""
    memory: dict[int, StepMemory] = field(default_factory=dict)
    """By index into BENCH, at the shapes that have a backward pass."""
    prepared: dict[int, Prepared] = field(default_factory=dict)
    """By index into BENCH, for a kernel that has `prepare`."""

    def of_pass(self, backward: bool) -> "DryRun":
        """What it does in the backward pass, or outside it.

        What one pass leaves for the other is an output of the first, and an input of the second.
        """
        buffers = list(self.buffers)
        for at in self.buffers_of_both_passes:
            if buffers[at].role != "input":
                buffers[at] = replace(buffers[at], role="input" if backward else "output")
        return replace(self._steps(backward), buffers=buffers)

    def _steps(self, backward: bool) -> "DryRun":
        return replace(
            self,
            launches=[launch for launch in self.launches if launch.in_backward == backward],
            operators=[op for op in self.operators if op.in_backward == backward],
        )

    @property
    def buffers_of_both_passes(self) -> set[int]:
        return self._steps(backward=False)._used & self._steps(backward=True)._used

    @property
    def _used(self) -> set[int]:
        used = {access.buffer for launch in self.launches for access in launch.accesses}
        used |= {index for op in self.operators for index in (*op.reads, *op.writes)}
        return {index for index in used if index is not None}

    def at(self, shape: int) -> "DryRun":
        """As if that BENCH shape were the only one. Buffers keep their indices."""
        return replace(
            self,
            launches=[
                replace(launch, shape=0) for launch in self.launches if launch.shape == shape
            ],
            operators=[replace(op, shape=0) for op in self.operators if op.shape == shape],
            memory={0: self.memory[shape]} if shape in self.memory else {},
            prepared={0: self.prepared[shape]} if shape in self.prepared else {},
            buffers=[
                replace(buffer, shape=0)
                if buffer.shape == shape
                else replace(buffer, role="intermediate")
                for buffer in self.buffers
            ],
        )

    @property
    def launch_count(self) -> int:
        """Triton's launches and PyTorch's, over all shapes."""
        launches = sum(launch.repeats for launch in self.launches)
        return launches + sum(operator.repeats for operator in self.operators)

    @property
    def matrix_flops(self) -> float:
        dots = sum(dot.flops * launch.repeats for launch in self.launches for dot in launch.dots)
        return dots + sum(operator.matrix_flops * operator.repeats for operator in self.operators)

    @property
    def bytes_moved(self) -> int:
        counted = sum(a.bytes * launch.repeats for launch in self.launches for a in launch.accesses)
        return round(counted + sum(op.bytes * op.repeats for op in self.operators))


@dataclass(frozen=True)
class Counters:
    """One launch, as `ncu` or `rocprofv3` saw it."""

    name: str
    time_us: float | None = None
    registers: int | None = None
    achieved_occupancy: float | None = None
    dram_bytes: int | None = None
    stalls: dict[str, float] = field(default_factory=dict)
    """The main reasons why warps wait, each with its share of their time."""


@dataclass(frozen=True)
class CounterReport:
    kernels: list[Counters]
    gap: str | None = None
    """Why there are none."""
