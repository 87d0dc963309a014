"""Marks in PyTorch's trace that say, for each kernel, which code it was launched for."""

import bisect
import json
import re
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch._C._autograd import DeviceType
from torch.autograd import profiler

from flopsmith.protocol.model import KernelTime, Origin
from flopsmith.worker.model.calls import is_the_apps, line_number
from flopsmith.worker.no_gpu import has_gpu
from flopsmith.worker.timer import ROCM_PATIENCE_SECONDS

_Value = TypeVar("_Value")

_PREFIX = "marker:"
"""Not `flopsmith:`, with which the names of exported ops begin."""
_FRAME = re.compile(r'File "(.+)", line (\d+)')
_MOST_FRAMES = 8
_RUNTIME_CALL = re.compile(r"(cuda|cu|hip)[A-Z]")


class Launch(NamedTuple):
    marker: str
    """The last one before it."""
    time_us: float


def mark(text: str) -> None:
    with torch._C._profiler._RecordFunctionFast(_PREFIX + text):
        pass


def traced(work: Callable[[], _Value]) -> tuple[_Value, list[Launch]]:
    """With the kernels, copies and fills that `work` has the GPU do."""
    device = "cuda" if has_gpu() else None
    with (
        warnings.catch_warnings(action="ignore"),
        profiler.profile(use_device=device, use_kineto=True) as profile,
    ):
        value = work()
        torch.cuda.synchronize()
        time.sleep(ROCM_PATIENCE_SECONDS * bool(torch.version.hip))
    return value, list(launches_in(profile.kineto_results.events()))


def launches_in(events: list[Any]) -> Iterator[Launch]:
    """A kernel runs long after the host has passed on, so it is placed by its launch."""
    on_host = sorted((e for e in events if e.device_type() == DeviceType.CPU), key=_start)
    markers = [event for event in on_host if event.name().startswith(_PREFIX)]
    starts = [*map(_start, markers)]
    runtime_calls: dict[int, int] = {}
    operators: dict[int, int] = {}
    for event in on_host:
        known = runtime_calls if _RUNTIME_CALL.match(event.name()) else operators
        known.setdefault(event.correlation_id(), event.start_ns())
    operators.pop(0, None)
    launched = 0
    for event in sorted((e for e in events if e.device_type() == DeviceType.CUDA), key=_start):
        if not event.is_user_annotation():
            # The trace lacks some drivers' calls. Then the operator, or the last launch, will do.
            launched = operators.get(event.linked_correlation_id(), launched)
            launched = runtime_calls.get(event.correlation_id(), launched)
            before = bisect.bisect_right(starts, launched)
            marker = markers[before - 1].name().removeprefix(_PREFIX) if before else ""
            yield Launch(marker, event.duration_ns() / 1e3)


def _start(event: Any) -> int:
    return int(event.start_ns())


def kernel_times(launches: list[Launch], steps: int) -> list[KernelTime]:
    """Of a trace of so many steps, with the markers of `mark_compiled_kernels`."""
    times: dict[str, list[float]] = {}
    for launch in launches:
        times.setdefault(launch.marker, []).append(launch.time_us)
    kernels = []
    for marker, samples in times.items():
        places, is_library, in_backward = json.loads(marker or "[[], false, false]")
        origins = [Origin(tuple(lines), module) for lines, module in places]
        totals = sum(samples) / steps, len(samples) / steps
        kernels.append(KernelTime(origins, is_library, in_backward, *totals))
    return kernels


@cache
def mark_compiled_kernels() -> None:
    """From now on, Inductor's code marks its kernels while it is profiled, and only then.

    Kernels' names would not do: layers share them, and a library's say nothing of the caller.
    """
    from torch._inductor.scheduler import Scheduler
    from torch._inductor.virtualized import V

    enter_context, codegen = Scheduler.enter_context, Scheduler._codegen

    def write(scheduler: Any, text: str) -> None:
        if scheduler.current_device and scheduler.current_device.type == "cpu":
            scheduler.flush()  # Kernels for the CPU are held back, to be called as one.
        record = f"torch._C._profiler._RecordFunctionFast({_PREFIX + text!r})"
        V.graph.wrapper_code.writeline("if torch.autograd.profiler._is_profiler_enabled:")
        V.graph.wrapper_code.writeline(f"    with {record}: pass")
        scheduler.has_markers = True

    def marking(scheduler: Any, node: Any) -> None:
        enter_context(scheduler, node)
        if not V.graph.cpp_wrapper and (origins := _origins_of(node)):
            is_library = node.is_extern() or node.is_template()
            write(scheduler, json.dumps([origins, is_library, V.graph.is_backward]))

    def ending(scheduler: Any, nodes: Any) -> None:
        codegen(scheduler, nodes)
        if vars(scheduler).pop("has_markers", False):
            write(scheduler, "")

    Scheduler.enter_context, Scheduler._codegen = marking, ending  # type: ignore[method-assign, assignment]


def _origins_of(node: Any) -> list[tuple[tuple[int, ...], str]]:
    parts = (part.node for part in node.get_nodes() if part.node is not None)
    origins = set()
    for meta in (origin.meta for part in parts for origin in part.get_origins()):
        frames = _FRAME.findall(meta.get("stack_trace") or "")
        lines = [line_number(file, int(line)) for file, line in frames if is_the_apps(file)]
        modules = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack") or {}
        module = str(list(modules.values())[-1][0]) if modules else ""
        if lines or module:
            origins.add((tuple(lines[-_MOST_FRAMES:]), ".".join(path_parts(module))))
    return sorted(origins)


def path_parts(path: str) -> list[str]:
    """The names and numbers in a module's path, however Dynamo has spelled it."""
    return [part for part in re.findall(r"\w+", path) if part not in ("_modules", "getattr")]
