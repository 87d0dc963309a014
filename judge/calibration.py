"""The fitted constants of the time estimate.

They are set from datasheets and a few H100 timings. None has been measured on an AMD card.
"""

LAUNCH_US = 2.0
"""Device time of a kernel that does nothing."""
HOST_LAUNCH_US = 8.0
"""Python's time to make one launch. The card idles when its kernels are shorter."""
PROGRAM_CYCLES = 150
"""For a unit to start one program."""
LOOP_TRIP_CYCLES = 60
"""Branching and barriers in one turn of a loop."""
MEMORY_LATENCY_US = 0.6
CACHE_LATENCY_US = 0.25

CACHE_BYTES_PER_CYCLE = {"nvidia": 38, "amd": 32}
"""From the cache into one unit."""
REVISIT_SPEEDUP = 2.0
"""The last-level cache's bandwidth over memory's, for a second pass that hits it."""
USABLE_CACHE = 0.5
RUN_OVERHEAD_BYTES = 6
"""What memory loses at each break in a contiguous stretch."""
WIDTH_EFFICIENCY = {8: 0.55, 16: 0.75, 32: 0.92, 64: 0.98}
"""The share of the bandwidth that accesses of so many bits reach."""
PARTIAL_STORE_COST = 2.0
"""A sector that is written in part, against one that is read."""
ATOMIC_COST = 4.0
"""A sector's atomics, against a load of it."""
SAME_ADDRESS_ATOMIC_US = 0.002
SPILL_LOOP_SHARE = 0.3
"""How much of what is spilled is stored and loaded again in each turn of a loop."""

ACCESS_STEPS = 6
"""Arithmetic instructions that one load or store is worth, with its address and mask."""
TRANSCENDENTAL_STEPS = 4
FULL_WARP_TILE = 64
"""The side of the smallest tile a warp at which the matrix units are kept fed."""
DOT_STEP_OVERHEAD = 2
"""A dot of depth K takes as long as K plus this would."""
EXPOSED_DOT_STALLS = 0.25
"""Of a plain GEMM's waits, the share that other programs do not hide. It is a guess, which makes
the estimate agree with both vendors' advice to pipeline such a loop."""
LEGACY_MATRIX_SHARE = 0.62
"""Of the matrix rate, for `mma.sync` on a card that has `wgmma`."""
OPERATOR_EFFICIENCY = 0.85
"""The share of the ceilings that PyTorch's own kernels reach."""

OVERLAP = 7.0
"""The power of the norm that joins limits which overlap: 1 adds them, infinity takes the worst."""
