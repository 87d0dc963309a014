"""The fitted constants of the time estimate.

They are fitted to H200 timings of six tasks, which docs/profiler.md names. None has been
measured on an AMD card.
"""

LAUNCH_US = 2.0
"""Device time of a kernel that does nothing."""
HOST_LAUNCH_US = 8.0
"""Python's time to make one launch. The card idles when its kernels are shorter."""
PROGRAM_CYCLES = 140
"""For a unit to start one program."""
LOOP_TRIP_CYCLES = 14
"""Branching and barriers in one turn of a loop."""
WARP_START_CYCLES = 68
"""For each warp, between one program's end and the next one's start in its place."""
DEPENDENT_STEPS = 0.6
"""For each step that a warp issues, how many steps' time it waits for the result."""
MEMORY_LATENCY_US = 0.46
CACHE_LATENCY_US = 0.12
ASYNC_COPY_LATENCY = 2.55
"""Of a pipelined load, which goes through shared memory and a barrier, against a plain one."""

CACHE_BYTES_PER_CYCLE = {"nvidia": 38, "amd": 32}
"""From the cache into one unit."""
REVISIT_SPEEDUP = 3.1
"""The last-level cache's bandwidth over memory's, for a second pass that hits it."""
USABLE_CACHE = 0.55
RUN_OVERHEAD_BYTES = 6
"""What memory loses at each break in a contiguous stretch."""
WIDTH_EFFICIENCY = {8: 0.55, 16: 0.75, 32: 0.92, 64: 0.98}
"""The share of the bandwidth that accesses of so many bits reach."""
PARTIAL_STORE_COST = 2.0
"""A sector that is written in part, against one that is read."""
ATOMIC_COST = 4.0
"""A sector's atomics, against a load of it."""
SAME_ADDRESS_ATOMIC_US = 0.002
SPILL_LOOP_SHARE = 0.33
"""How much of what is spilled is stored and loaded again in each turn of a loop."""

ACCESS_STEPS = 2.2
"""Arithmetic instructions that one load or store is worth, with its address and mask."""
TRANSCENDENTAL_STEPS = 2
FULL_WARP_TILE = 23
"""The side of the smallest tile a warp at which the matrix units are kept fed."""
DOT_STEP_OVERHEAD = 1.8
"""A dot of depth K takes as long as K plus this would."""
EXPOSED_DOT_STALLS = 0.2
"""Of a plain GEMM's waits, the share that other programs do not hide."""
UNHIDDEN_VECTOR_WORK = 0.58
"""The share that runs beside no dot, however many programs share the unit."""
LEGACY_MATRIX_SHARE = 0.62
"""Of the matrix rate, for `mma.sync` on a card that has `wgmma`."""
OPERATOR_EFFICIENCY = 0.85
"""The share of the ceilings that PyTorch's own kernels reach."""

OVERLAP = 16.0
"""The power of the norm that joins limits which overlap: 1 adds them, infinity takes the worst."""
STALL_OVERLAP = 2.5
"""The same for a program's waits and the work of the others on its unit."""
