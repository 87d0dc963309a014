"""What kernels are measured against: `torch.compile`, and the card's own ceilings."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from flopsmith.protocol import runner as requests
from flopsmith.protocol.channel import Request
from flopsmith.protocol.errors import Disturbed
from flopsmith.protocol.failures import Refused
from flopsmith.protocol.machine import Ceilings
from flopsmith.protocol.measurements import COMPILED
from flopsmith.protocol.objective import Mode
from flopsmith.worker.referee.checked_call import CheckedCall
from flopsmith.worker.referee.lease import GpuLease
from flopsmith.worker.referee.runners import Kernel, Runner, RunnerSetup
from flopsmith.worker.runner.kernel import peer_source
from flopsmith.worker.timer import Timer

_COORDINATE_DESCENT = {"coordinate_descent_tuning": True}
_MAX_AUTOTUNE = _COORDINATE_DESCENT | {"max_autotune": True}
_COMPILES: dict[Mode, list[dict[str, bool]]] = {
    # Its own search varies, so it gets the better of two.
    "forward": [_MAX_AUTOTUNE, _MAX_AUTOTUNE],
    # Searching every product of both passes takes minutes.
    "training": [{}, _COORDINATE_DESCENT],
}
_SECONDS_A_COMPILE = 300
_COPY_BYTES = 2**29
_MATRIX_SIDE = 4096
_CEILING_CALLS = 7


def compile_peers(
    setup: RunnerSetup, files: dict[str, str], calls: list[CheckedCall], start: Kernel
) -> dict[str, Kernel]:
    """Compiles the task's reference in runners of its own, side by side. May raise `Refused`."""
    trusted = replace(setup, sealed=False, files={})
    sources = [peer_source(files, options) for options in _COMPILES[calls[0].task.mode]]
    for tries_left in (1, 0):
        peers = [Kernel(trusted, source, _SECONDS_A_COMPILE, start) for source in sources]
        try:
            _call_once([peer.runner for peer in peers], calls)
            break
        except Refused as refusal:
            for peer in peers:
                peer.discard()
            # A compile that hangs is made again: a lost peer would flatter the winner.
            if not (tries_left and refusal.kind == "timeout"):
                raise
    return {f"{COMPILED} {number}": peer for number, peer in enumerate(peers)}


def _call_once(runners: list[Runner], calls: list[CheckedCall]) -> None:
    def ask_all(request: Request[Any]) -> None:
        for runner in runners:
            runner.send(request)
        for runner in runners:
            runner.reply_to(request)

    ask_all(requests.StartTimer(traced=False))
    for call in calls:
        for runner in runners:
            runner.stage(call.case.key, call.arguments)
        ask_all(requests.TimeCalls(call.case.key, call.expected.mutated, [[]], 0, checked=False))
    ask_all(requests.StopTimer())


def measure_ceilings(timer: Timer, lease: GpuLease) -> Ceilings:
    """By the method that times the kernels."""

    def seconds(call: Callable[[], Any]) -> float:
        for patience_seconds in (0, 1):
            timer.start(True, patience_seconds)
            for _ in range(_CEILING_CALLS):
                timer.time(call)
            if calls := timer.stop().calls:
                return statistics.median(timed.sample.span_us for timed in calls) / 1e6
        raise Disturbed("the GPU's trace lost records")

    def product(dtype: torch.dtype) -> Callable[[], Any]:
        # Random values: a card multiplies zeros faster.
        left, right = torch.randn(2, _MATRIX_SIDE, _MATRIX_SIDE, dtype=dtype, device="cuda")
        return lambda: left @ right

    tf32, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, False
    try:
        with lease.held("shared"):  # First calls load libraries.
            source, destination = torch.randn(2, _COPY_BYTES // 4, device="cuda")
            calls: list[Callable[[], Any]] = [partial(destination.copy_, source), source.neg]
            calls += [product(torch.float16), product(torch.float32)]
            for call in calls:
                call()
        with lease.held("alone"):
            copy, negate, fp16, fp32 = map(seconds, calls)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = tf32
    flops = 2 * _MATRIX_SIDE**3
    return Ceilings(2 * _COPY_BYTES / min(copy, negate), flops / fp16, flops / fp32, measured=True)
