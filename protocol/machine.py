"""The machine that a worker runs on, and its GPU."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Device:
    """A GPU as its driver describes it."""

    name: str
    target: str
    units: int
    shared_bytes: int
    cache_bytes: int
    memory_bytes: int


@dataclass(frozen=True)
class Machine:
    device: Device | None
    """The first GPU, on which the worker works."""
    same_model: list[int]
    """The numbers of all GPUs of that model."""
    torch: str
    triton: str
    parallelism: int
    """How many kernels it compiles at once."""


@dataclass(frozen=True)
class Card:
    """The GPU that kernels are judged for, which need not be present."""

    name: str
    target: str
    vendor: Literal["amd", "nvidia"]
    units: int
    """Compute units or streaming multiprocessors."""
    shared_bytes: int
    """The most LDS or shared memory that one program may use."""
    cache_bytes: int
    """The last-level cache."""
    bytes_per_s: float | None
    """None, like the rates below, for a card that is present but not in the table."""
    matrix_flops: float | None
    """Dense fp16."""
    vector_flops: float | None
    """Plain fp32."""
    clock_hz: float = 1.7e9
    memory_bytes: int | None = None
    """The datasheet's, for sizes that are chosen while the card is absent."""


@dataclass(frozen=True)
class Ceilings:
    """What a card really reaches: measured on it, or an estimate from the datasheet."""

    bytes_per_s: float
    matrix_flops: float
    vector_flops: float
    measured: bool


@dataclass(frozen=True)
class LeaseRequest:
    """What a worker may send before its reply, since the GPU's lock is held outside the sandbox."""

    gpu: str
    wants: Literal["none", "shared", "alone", "to_keep"]
    """Timing needs the GPU alone, and other work may share it. `to_keep` asks to go on sharing."""


@dataclass(frozen=True)
class LeaseReply:
    granted: bool
    """False only for `to_keep`, when a timing waits."""
