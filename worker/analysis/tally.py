"""Adds up what the sampled programs of one launch do."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from flopsmith.worker.analysis.ir import Operation
from flopsmith.worker.analysis.values import (
    Array,
    Descriptor,
    Value,
    pointee_bytes,
    slot_of,
    tile_of,
)

_SECTOR_BYTES = 32


# The kind of each access, and which of its operands is the mask.
MEMORY_OPERATIONS: dict[str, tuple[Literal["load", "store", "atomic"], int]] = {
    "tt.load": ("load", 1),
    "tt.store": ("store", 2),
    "tt.atomic_rmw": ("atomic", 2),
    "tt.atomic_cas": ("atomic", 3),
    "tt.descriptor_load": ("load", 1),
    "tt.descriptor_store": ("store", 1),
    "tt.descriptor_reduce": ("atomic", 1),
}
_DOTS = ("tt.dot", "tt.dot_scaled")
_FLOAT_ARITHMETIC = frozenset(
    f"arith.{name}f"
    for name in ("add", "sub", "mul", "neg", "maxnum", "minnum", "maximum", "minimum")
) | {"math.fma", "math.absf", "math.floor", "math.ceil", "tt.clampf"}
_TRANSCENDENTAL = ("math.", "arith.divf", "arith.remf", "tt.precise_", "tt.extern_elementwise")
# Instructions in functions that the hardware lacks, beside the one that uses the slow unit.
_POLYNOMIAL_STEPS = {"math.erf": 16, "math.sin": 16, "math.cos": 16, "tt.extern_elementwise": 12}
# A thread's part in a reduction across lanes and warps: shuffles, adds and a barrier.
_REDUCTION_STEPS = 24


@dataclass
class Traffic:
    """What one load, store or atomic in the source touches, summed over the sampled tiles."""

    element_bytes: int
    executions: float = 0
    bytes: float = 0
    sector_bytes: float = 0
    runs: float = 0
    stride_bytes: int = 0
    indirect: bool = False
    revisited_bytes: float = 0

    def add(self, addresses: Array, known: bool, weight: float) -> None:
        gaps = np.diff(addresses)
        jumps = gaps[gaps > self.element_bytes]
        sectors = 1 + np.count_nonzero(np.diff(addresses // _SECTOR_BYTES))
        self.executions += weight
        self.bytes += weight * self.element_bytes * (1 + int(np.count_nonzero(gaps)))
        self.sector_bytes += weight * _SECTOR_BYTES * int(sectors)
        self.runs += weight * (1 + jumps.size)
        self.indirect |= not known
        if jumps.size and not self.stride_bytes:
            self.stride_bytes = int(
                addresses[np.argmax(gaps > self.element_bytes) + 1] - addresses[0]
            )


@dataclass
class Sweep:
    """One program's share of a `Traffic`: enough to tell whether two went over the same data."""

    kind: str
    phase: int
    lowest: int
    bytes: float = 0

    def repeats(self, earlier: "Sweep") -> bool:
        # Writing what was read is an update in place, not another pass.
        if self.kind == "atomic" or (self.kind, earlier.kind) == ("store", "load"):
            return False
        same_data = self.lowest == earlier.lowest and self.bytes < 2 * earlier.bytes
        return same_data and self.phase > earlier.phase


def active_addresses(pointers: Value, mask: Value | None) -> Array:
    """The sorted addresses of the lanes that the mask leaves on."""
    addresses = pointers.array
    if mask is not None and not mask.array.all():
        addresses, active = np.broadcast_arrays(addresses, mask.array)
        addresses = addresses[active != 0]
    return np.sort(addresses, axis=None, kind="stable")


def lanes_per_address(addresses: Array, mask: Value | None, lanes: int) -> float:
    """How many of the lanes that the mask leaves on share an address, on average."""
    active = lanes * (1 if mask is None else float(np.mean(mask.array != 0)))
    return max(active / np.unique(addresses).size, 1)


class Tally:
    """A launch's totals. What is added counts as often as the sample that it stands for."""

    def __init__(self, threads: int, default_stages: int, can_pipeline: bool) -> None:
        self.traffic: dict[tuple[Operation, int], Traffic] = {}
        """By operation and argument slot."""
        self.dots: dict[Operation, float] = defaultdict(float)
        """How often each runs."""
        self.vector_flops: dict[int | None, float] = defaultdict(float)
        """By line."""
        self.transcendental_flops = 0.0
        self.lane_steps = 0.0
        self.loop_trips = 0.0
        self.waits = 0.0
        self.pipelined_waits = 0.0
        self.guessed = False
        self._threads = threads
        self._default_stages = default_stages
        self._can_pipeline = can_pipeline
        self._weight = 1.0
        self._stages = 1
        # Loads of one phase are issued together. A loop, a reduction or a store starts a new one.
        self._phase = 0
        self._waited_in: tuple[int, bool] | None = None
        self._sweeps: dict[tuple[Operation, int], Sweep] = {}
        self._broadcasts: set[str] = set()

    @contextmanager
    def weighted(self, weight: float) -> Iterator[None]:
        outer = self._weight
        self._weight *= weight
        yield
        self._weight = outer

    @contextmanager
    def program(self, weight: float) -> Iterator[None]:
        self._sweeps, self._waited_in = {}, None
        with self.weighted(weight):
            yield
        for key, sweep in self._sweeps.items():
            if any(sweep.repeats(earlier) for earlier in self._sweeps.values()):
                self.traffic[key].revisited_bytes += sweep.bytes

    @contextmanager
    def inside(self, loop: Operation) -> Iterator[None]:
        outer = self._stages
        has_dot = any(operation.name in _DOTS for operation in loop.nested())
        stages = loop.attribute("num_stages") or (self._default_stages if has_dot else 1)
        self._stages = stages if self._can_pipeline else 1
        if self._stages > 1:
            self.waits += self._weight
        yield
        self._stages = outer
        self._phase += 1

    @contextmanager
    def iteration(self, weight: float) -> Iterator[None]:
        self._phase += 1
        self._waited_in = None
        with self.weighted(weight):
            self.loop_trips += self._weight
            yield

    def add_access(self, operation: Operation, operands: list[Any]) -> None:
        if not self._weight:
            return
        kind, mask_position = MEMORY_OPERATIONS[operation.name]
        if isinstance(operands[0], Descriptor):
            operands = tile_of(operands[0], operands[1:], operation)
        pointers, mask = operands[0], operands[mask_position] if operands[mask_position:] else None
        addresses = active_addresses(pointers, mask)
        if not addresses.size:
            return
        lowest = int(addresses[0])
        key = (operation, slot_of(lowest))
        traffic = self.traffic.setdefault(key, Traffic(pointee_bytes(operation)))
        before = traffic.bytes
        # Lanes that share an address share a load or a store, but each makes its own atomic.
        collides = kind == "atomic" and pointers.known
        sharers = lanes_per_address(addresses, mask, operation.elements) if collides else 1
        traffic.add(addresses, pointers.known, self._weight * sharers)
        sweep = self._sweeps.setdefault(key, Sweep(kind, self._phase, lowest))
        sweep.lowest = min(sweep.lowest, lowest)
        sweep.bytes += traffic.bytes - before
        if kind == "load":
            self._wait(pointers)
        else:
            self._phase += 1

    def add_arithmetic(self, operation: Operation, operands: list[Any]) -> None:
        name, weight = operation.name, self._weight
        lanes = weight * max(operation.elements, self._threads)
        if name in _DOTS:
            self.dots[operation] += weight
        elif name in ("tt.reduce", "tt.scan"):
            inputs = math.prod(operation.tensors[0][0])
            work = weight * inputs * max(len(operation.nested()) - 1, 1)
            self.vector_flops[operation.line] += work
            self.lane_steps += work + weight * self._threads * _REDUCTION_STEPS
            self._phase += 1
        elif name in _FLOAT_ARITHMETIC:
            self.vector_flops[operation.line] += weight * operation.elements
            self.lane_steps += lanes
        elif name.startswith(_TRANSCENDENTAL):
            # Dividing a tile by one number takes one reciprocal and a multiply an element.
            by_scalar = name == "arith.divf" and operation.operands[1] in self._broadcasts
            self.transcendental_flops += 0 if by_scalar else weight * operation.elements
            self.lane_steps += lanes * _POLYNOMIAL_STEPS.get(name, 1)
        elif name in ("tt.splat", "tt.broadcast"):
            self._broadcasts.update(operation.results)
        elif name.startswith("arith.") and not all(
            operand.known for operand in operands if isinstance(operand, Value)
        ):
            # Conversions and integer work on data. Index arithmetic mostly folds away.
            self.lane_steps += lanes

    def _wait(self, pointers: Value) -> None:
        if self._stages > 1:
            if self._waited_in is None:
                self.pipelined_waits += self._weight / (self._stages - 1)
        elif self._waited_in not in ((self._phase, pointers.known), (self._phase, False)):
            self.waits += self._weight
        self._waited_in = (self._phase, pointers.known)
