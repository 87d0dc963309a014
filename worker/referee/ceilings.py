"""Measures what the card at hand really reaches, by the method that times the kernels."""

import statistics
from collections.abc import Callable
from typing import Any

import torch

from flopsmith.worker.stopwatch import Stopwatch
from flopsmith.worker.wire import Message

_COPY_BYTES = 2**29
_SIDE = 4096
_LAPS = 7


def measure_ceilings(stopwatch: Stopwatch) -> Message:
    def seconds(call: Callable[[], Any]) -> float:
        call()
        stopwatch.start(traced=True)
        for _ in range(_LAPS):
            stopwatch.lap(call)
        return float(statistics.median(lap["us"] for lap in stopwatch.stop())) / 1e6

    def flops(dtype: torch.dtype) -> float:
        # Random values: a card multiplies zeros faster.
        left, right = torch.randn(2, _SIDE, _SIDE, dtype=dtype, device="cuda")
        return 2 * _SIDE**3 / seconds(lambda: left @ right)

    source, destination = torch.randn(2, _COPY_BYTES // 4, device="cuda")
    copy = min(seconds(lambda: destination.copy_(source)), seconds(lambda: source.neg()))
    tf32, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, False
    try:
        return {
            "bytes_per_s": 2 * _COPY_BYTES / copy,
            "matrix_flops": flops(torch.float16),
            "vector_flops": flops(torch.float32),
        }
    finally:
        torch.backends.cuda.matmul.allow_tf32 = tf32
