"""Times calls on the GPU from its trace, which sees every stream and every thread."""

import time
import warnings
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch._C._autograd import DeviceType
from torch.autograd import profiler

from flopsmith.worker.refusal import Refused
from flopsmith.worker.wire import Message

_MIN_FLUSH_BYTES = 256 * 2**20
_CYCLES_PER_US = 2000
_MAX_HEAD_START_US = 5000
_MARKER = "spin_kernel"
_CLOCK_SLACK_NS = 1000


class _Activity(NamedTuple):
    start_ns: int
    end_ns: int
    stream: int
    name: str


class Stopwatch:
    """Each call runs on a cold cache, between two marker kernels on the caller's stream."""

    def __init__(self, cache_bytes: int) -> None:
        size = max(_MIN_FLUSH_BYTES, 2 * cache_bytes)
        self._flush = torch.empty(size // 4, dtype=torch.int32, device="cuda")
        self._laps: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []
        self._trace: Any = None
        self._host_us = 0.0

    def start(self, traced: bool) -> None:
        self._laps = []
        if traced:
            with warnings.catch_warnings(action="ignore"):
                self._trace = profiler.profile(use_device="cuda", use_kineto=True, use_cpu=False)
                self._trace.__enter__()

    def lap(self, call: Callable[[], Any]) -> Any:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        stream = torch.cuda.current_stream()
        self._flush.zero_()
        # The GPU spins while the host queues the call, so that no host time passes as device time.
        head_start_us = min(150 + 2 * self._host_us, _MAX_HEAD_START_US)
        torch.cuda._sleep(int(head_start_us * _CYCLES_PER_US))
        start.record(stream)
        began = time.perf_counter()
        result = call()
        self._host_us = (time.perf_counter() - began) * 1e6
        torch.cuda.set_stream(stream)
        end.record(stream)
        torch.cuda._sleep(1)
        self._laps.append((start, end))
        return result

    def stop(self, is_own: Callable[[str], bool] = lambda _: False) -> list[Message]:
        """One entry a lap. With no trace, `kernels` is None and the time is between two events.

        `foreign` names the work that `is_own` does not claim for the kernel's code.
        """
        torch.cuda.synchronize()
        laps: list[Message] = [
            {"us": start.elapsed_time(end) * 1e3, "gaps": [], "kernels": None, "foreign": []}
            for start, end in self._laps
        ]
        if activities := self._finish_trace():
            for lap, window in zip(laps, _windows(activities, len(laps), is_own), strict=True):
                first = min((each.start_ns for each in window), default=0)
                lap["us"] = (max((each.end_ns for each in window), default=0) - first) / 1e3
                lap["gaps"] = _gaps_us(window)
                lap["kernels"] = [(a.name, (a.end_ns - a.start_ns) / 1e3) for a in window]
                lap["foreign"] = [each.name for each in window if not is_own(each.name)]
        return laps

    def _finish_trace(self) -> list[_Activity]:
        trace, self._trace = self._trace, None
        if trace is None:
            return []
        trace.__exit__(None, None, None)
        return sorted(
            _Activity(each.start_ns(), each.end_ns(), each.device_resource_id(), each.name())
            for each in trace.kineto_results.events()
            if each.device_type() == DeviceType.CUDA and not each.is_user_annotation()
        )


def _gaps_us(window: list[_Activity]) -> list[float]:
    """The stretches between a call's activities in which no stream was busy."""
    busy_until = accumulate((activity.end_ns for activity in window), max)
    gaps = (after.start_ns - end for end, after in zip(busy_until, window[1:], strict=False))
    return [gap / 1e3 for gap in gaps if gap > 0]


def _windows(
    activities: list[_Activity], laps: int, is_own: Callable[[str], bool]
) -> list[list[_Activity]]:
    markers = [each for each in activities if _MARKER in each.name]
    if len(markers) != 2 * laps:
        raise Refused("rule", f"the GPU trace holds {len(markers)} markers for {laps} timed calls")
    windows: list[list[_Activity]] = [[] for _ in range(laps)]
    passed = 0
    for activity in activities:
        if _MARKER in activity.name:
            passed += 1
            continue
        inside = passed % 2 == 1
        elsewhere = activity.stream != markers[0].stream
        if inside and not (
            elsewhere and activity.end_ns > markers[passed].start_ns + _CLOCK_SLACK_NS
        ):
            windows[passed // 2].append(activity)
        elif elsewhere or is_own(activity.name):
            raise Refused(
                "rule",
                f"`{activity.name[:80]}` ran outside the call that started it. When `run` "
                "returns, all its work must be queued on the caller's stream, or on a stream "
                "that the caller's stream waits for.",
            )
    return windows
