"""Times calls on the GPU from its trace, which sees every stream and every thread."""

import re
import time
import warnings
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch._C._autograd import DeviceType
from torch.autograd import profiler

from flopsmith.protocol.failures import Refused
from flopsmith.protocol.measurements import Sample, TimedCall, Trace

_MIN_FLUSH_BYTES = 256 * 2**20
_CYCLES_PER_US = 2000
_GFX11_CYCLES_PER_US = 100
"""There `_sleep` counts a wall clock of 100 MHz, not the shader's."""
_MAX_HEAD_START_US = 5000
_MARKER = "spin_kernel"
_CLOCK_SLACK_NS = 1000
_PADDING_LAUNCHES = 8
ROCM_PATIENCE_SECONDS = 0.05
"""rocprofiler-sdk may hand over a record tens of milliseconds after its kernel has ended."""
_UNKNOWN_QUEUE = 0
"""What rocprofiler-sdk reports for a DMA copy on the default stream."""
_COPY = re.compile(r"Memcpy")
_TO_THE_HOST = re.compile(r"DtoH|DeviceToHost")


class Activity(NamedTuple):
    """One record of the trace: a kernel, a copy or a fill."""

    start_ns: int
    end_ns: int
    stream: int
    name: str


class Timer:
    """Each call runs on a cold cache, between two marker kernels on the caller's stream."""

    def __init__(self, cache_bytes: int) -> None:
        self._flush_bytes = max(_MIN_FLUSH_BYTES, 2 * cache_bytes)
        self._flush = torch.empty(0)
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []
        self._profile: Any = None
        self._traces_taken = 0
        target = torch.cuda.get_device_properties(0).gcnArchName if torch.version.hip else ""
        self._cycles_per_us = _GFX11_CYCLES_PER_US if target.startswith("gfx11") else _CYCLES_PER_US
        self._patience_seconds = self._host_us = 0.0

    def start(self, traced: bool, patience_seconds: float = 0) -> None:
        self._events, self._patience_seconds = [], patience_seconds
        self._flush = torch.empty(self._flush_bytes // 4, dtype=torch.int32, device="cuda")
        if traced:
            with warnings.catch_warnings(action="ignore"):
                self._profile = profiler.profile(use_device="cuda", use_kineto=True, use_cpu=False)
                self._profile.__enter__()
            # Some builds lose the first k records of a process's k-th trace.
            self._traces_taken += 1
            self._pad(_PADDING_LAUNCHES + self._traces_taken)

    def time(self, call: Callable[[], Any]) -> Any:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        stream = torch.cuda.current_stream()
        self._flush.zero_()
        # The GPU spins while the host queues the call, so that no host time passes as device time.
        head_start_us = min(150 + 2 * self._host_us, _MAX_HEAD_START_US)
        torch.cuda._sleep(int(head_start_us * self._cycles_per_us))
        start.record(stream)
        began = time.perf_counter()
        result = call()
        self._host_us = (time.perf_counter() - began) * 1e6
        torch.cuda.set_stream(stream)
        end.record(stream)
        torch.cuda._sleep(1)
        self._events.append((start, end))
        return result

    def stop(self, is_own: Callable[[str], bool] = lambda _: False) -> Trace:
        """`is_own` knows the contender's own kernels by name. With no trace, events give times."""
        activities = self._finish_trace() if self._profile else []
        torch.cuda.synchronize()
        self._flush = torch.empty(0)
        torch.cuda.empty_cache()
        if activities:
            return read_trace(activities, len(self._events), is_own)
        times = (start.elapsed_time(end) * 1e3 for start, end in self._events)
        return Trace("events", [TimedCall(Sample(us, []), []) for us in times])

    def _pad(self, launches: int) -> None:
        """Throwaway kernels, so that a record that is lost at either end is none that matters."""
        few = self._flush[:1]
        for _ in range(launches):
            few.zero_()

    def _finish_trace(self) -> list[Activity]:
        profile, self._profile = self._profile, None
        self._pad(_PADDING_LAUNCHES)
        torch.cuda.synchronize()
        time.sleep(self._patience_seconds + ROCM_PATIENCE_SECONDS * bool(torch.version.hip))
        profile.__exit__(None, None, None)
        return sorted(
            Activity(event.start_ns(), event.end_ns(), event.device_resource_id(), event.name())
            for event in profile.kineto_results.events()
            if event.device_type() == DeviceType.CUDA and not event.is_user_annotation()
        )


def read_trace(activities: Sequence[Activity], calls: int, is_own: Callable[[str], bool]) -> Trace:
    """Shares sorted activities out among the calls. Refuses work that outlives its call."""
    markers = [activity for activity in activities if _MARKER in activity.name]
    if len(markers) < 2 * calls:
        return Trace("lost", [])
    if len(markers) > 2 * calls:
        message = f"the GPU trace holds {len(markers)} markers for {calls} timed calls"
        raise Refused("broken_trace", message)
    # On ROCm a stream is known by its hardware queue, which may change from call to call.
    callers = {marker.stream for marker in markers}
    windows: list[list[Activity]] = [[] for _ in range(calls)]
    passed = 0
    for activity in activities:
        if _MARKER in activity.name:
            passed += 1
            continue
        elsewhere = activity.stream not in callers and not _may_be_the_judges_copy(activity)
        if passed % 2 and not (
            elsewhere and activity.end_ns > markers[passed].start_ns + _CLOCK_SLACK_NS
        ):
            windows[passed // 2].append(activity)
        elif elsewhere or is_own(activity.name):
            raise Refused(
                "outlives_the_call",
                f"`{activity.name[:80]}` ran outside the call that started it. When `run` "
                "returns, all its work must be queued on the caller's stream, or on a stream "
                "that the caller's stream waits for.",
            )
    names = list(dict.fromkeys(activity.name for window in windows for activity in window))
    numbers = {name: number for number, name in enumerate(names)}
    timed = [_timed_call(window, numbers) for window in windows]
    return Trace("trace", timed, names, list(filter(is_own, names)))


def _may_be_the_judges_copy(activity: Activity) -> bool:
    is_unplaced = activity.stream == _UNKNOWN_QUEUE and _COPY.search(activity.name)
    return bool(is_unplaced or _TO_THE_HOST.search(activity.name))


def _timed_call(window: list[Activity], numbers: dict[str, int]) -> TimedCall:
    busy_until = list(accumulate((activity.end_ns for activity in window), max))
    idle = (after.start_ns - end for end, after in zip(busy_until, window[1:], strict=False))
    span_ns = busy_until[-1] - window[0].start_ns if window else 0
    kernels = [(numbers[one.name], (one.end_ns - one.start_ns) / 1e3) for one in window]
    copies = sum(one.name.startswith(("Memcpy", "Memset")) for one in window)
    return TimedCall(Sample(span_ns / 1e3, [gap / 1e3 for gap in idle if gap > 0], copies), kernels)
