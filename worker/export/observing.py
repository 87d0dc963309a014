"""Watches the task's calls: what the original stores to, and what runs of the winner."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType, ModuleType
from typing import Any

import torch

from flopsmith.protocol.export import Scalar, WinnerTrace
from flopsmith.protocol.machine import Card
from flopsmith.worker.analysis.dry_run import dry_run
from flopsmith.worker.export.runtime.op_launches import config_key, config_settings
from flopsmith.worker.export.workspace import Workspace
from flopsmith.worker.runtime.calls import Caller
from flopsmith.worker.tensors import Arguments, tensors_in
from flopsmith.worker.triton_api.hooks import intercepted, watch_choices


def call_signature(value: Any) -> str:
    """Equal for calls that differ only in their tensors and numbers, and so can share an op."""
    if isinstance(value, dict):
        return repr({key: call_signature(item) for key, item in value.items()})
    if isinstance(value, tuple | list):
        return repr([call_signature(item) for item in value])
    if isinstance(value, torch.Tensor):
        return "Tensor"
    return type(value).__name__ if type(value) in (int, float) else repr(value)


def find_stores(workspace: Workspace, start: str) -> list[list[int]]:
    """For each CHECK shape, the places of the input tensors that its kernels store to.

    A real call shows only those whose values it changed, and a clamp may change none.
    """
    if workspace.has_reference or workspace.original_is_pytorch:
        return []  # PyTorch counts each of its own writes.
    caller = Caller(workspace.load("start", start))
    by_signature: dict[str, list[int]] = {}
    found: list[list[int]] = []
    for at, shape in enumerate(workspace.task.CHECK):
        found.append([])
        if at not in workspace.checks:
            continue
        # Some code cannot be followed without its data.
        with suppress(Exception), workspace.surroundings("meta"), torch.no_grad():
            *values, how = workspace.call_at(shape, "meta").arguments()
            arguments = (*values, how | {"wrt": []})
            if (signature := call_signature(arguments)) not in by_signature:
                by_signature[signature] = []
                by_signature[signature] = _stored_to(caller, arguments, workspace.card)
            found[-1] = by_signature[signature]
    return found


def _stored_to(caller: Caller, arguments: Arguments, card: Card) -> list[int]:
    launches = dry_run(lambda: caller.__call__, [arguments], card).launches
    accesses = (access for launch in launches for access in launch.accesses)
    buffers = {access.buffer for access in accesses if access.kind != "load"}
    # The inputs are the first buffers that a dry run numbers.
    return [at for at in range(len(tensors_in(arguments))) if at in buffers]


def trace_winner(workspace: Workspace, winner: ModuleType) -> WinnerTrace:
    """Makes the task's calls on the winner, to see which code they enter and which configs win."""
    task, caller = workspace.task, Caller(winner)
    called, entered = set[str](), set[str]()
    configs: dict[str, dict[str, dict[str, Scalar]]] = {}

    def note_choice(kernel: str, tuner: Any, arguments: dict[str, Any], config: Any) -> None:
        chosen = configs.setdefault(kernel, {})
        chosen.setdefault(config_key(tuner, arguments), config_settings(config))

    watch_choices(list(vars(winner).values()), note_choice)
    for shape in (*workspace.checks.values(), *task.BENCH):
        runs = workspace.on_gpu or shape in workspace.checks.values()
        device = workspace.device if runs else "meta"
        excused = [] if runs else [Exception]  # On `meta`, host code that reads a value fails.
        with workspace.surroundings(device), torch.no_grad(), suppress(*excused):
            call = workspace.call_at(shape, device)
            called.add(call.function)
            with _noting_functions(winner, entered, workspace.on_gpu, runs):
                caller(*call.arguments())
    return WinnerTrace(sorted(called), sorted(entered), configs)


@contextmanager
def _noting_functions(
    module: ModuleType, entered: set[str], on_gpu: bool, launches: bool
) -> Iterator[None]:
    """Adds each function of `module` that runs to `entered`. Kernels run only if it `launches`."""

    def note(frame: FrameType, event: str, argument: object) -> None:
        if frame.f_code.co_filename == module.__file__:
            entered.add(getattr(frame.f_code, "co_qualname", frame.f_code.co_name))

    def unwatched(launch: Callable[[], Any]) -> Any:
        sys.settrace(None)  # It would halve the interpreter's speed.
        try:
            return launch() if launches else None
        finally:
            sys.settrace(note)

    before = sys.gettrace()
    sys.settrace(note)
    try:
        with (
            intercepted(on_gpu, unwatched, autotuning=lambda benchmark: benchmark()),
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield
    finally:
        sys.settrace(before)
