"""What one load, store or atomic in the source touches, summed over the sampled tiles."""

from dataclasses import dataclass

import numpy as np

from flopsmith.worker.analysis.values import Array, Value

_SECTOR_BYTES = 32


@dataclass
class Traffic:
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
    """In rising order, of the lanes that the mask leaves on."""
    addresses = pointers.array
    if mask is not None and not mask.array.all():
        addresses, active = np.broadcast_arrays(addresses, mask.array)
        addresses = addresses[active != 0]
    return np.sort(addresses, axis=None, kind="stable")


def lanes_per_address(addresses: Array, mask: Value | None, lanes: int) -> float:
    """On average, of the lanes that the mask leaves on."""
    active = lanes * (1 if mask is None else float(np.mean(mask.array != 0)))
    return max(active / np.unique(addresses).size, 1)
