"""What a kernel launches at the BENCH shapes, found by compiling it and running nothing."""

from typing import Literal

from pydantic import BaseModel

from flopsmith.judge.verdict import Failure


class Buffer(BaseModel):
    """One storage, however many views and launches reach it."""

    role: Literal["input", "output", "intermediate"]
    bytes: int
    dtype: str


class Access(BaseModel):
    """One load, store or atomic in the source. Bytes are those of the whole grid."""

    kind: Literal["load", "store", "atomic"]
    line: int | None
    argument: str
    buffer: int | None
    """An index into `Survey.buffers`. None for a pointer that was itself loaded."""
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


class Dot(BaseModel):
    line: int | None
    tile: tuple[int, int, int]
    """M, N and K."""
    precision: str
    """The operands' type as the compiler names it, or `tf32`."""
    flops: float


class Counts(BaseModel):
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


class Launch(BaseModel):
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


class Operator(BaseModel):
    """Device work that the wrapper leaves to PyTorch, such as a fill or a copy."""

    name: str
    line: int | None
    shape: int
    repeats: int
    reads: dict[int, int]
    """Bytes, by index into `Survey.buffers`."""
    writes: dict[int, int]
    matrix_flops: int
    precision: str = "f16"
    """Of its products, named as a dot's is."""

    @property
    def bytes(self) -> int:
        return sum(self.reads.values()) + sum(self.writes.values())


class Survey(BaseModel):
    launches: list[Launch] = []
    failure: Failure | None = None
    """It does not compile for the target, or does not fit the card."""
    gap: str | None = None
    """Why the launches could not be captured or counted, when that is no fault of the kernel."""
    operators: list[Operator] = []
    buffers: list[Buffer] = []
    notes: list[str] = []

    @property
    def launch_count(self) -> int:
        """Triton's launches and PyTorch's, over all shapes."""
        return sum(each.repeats for each in self.launches) + sum(
            each.repeats for each in self.operators
        )

    @property
    def bytes_moved(self) -> int:
        counted = sum(a.bytes * each.repeats for each in self.launches for a in each.accesses)
        return round(counted + sum(each.bytes * each.repeats for each in self.operators))
