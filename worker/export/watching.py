"""Makes the judged calls on the winner, to see which code they enter and which configs win."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType, ModuleType
from typing import Any

import torch

from flopsmith.protocol.codec import Message
from flopsmith.worker.export.carried.launching import config_key, config_settings
from flopsmith.worker.export.stage import Stage
from flopsmith.worker.runtime.calls import Caller
from flopsmith.worker.triton_api.autotuning import watch_choices
from flopsmith.worker.triton_api.launches import intercepted


def watch_winner(stage: Stage, winner: ModuleType) -> Message:
    task, calls = stage.task, Caller(winner)
    configs, called, ran = _record_configs(winner), set(), set[str]()
    for shape in (*task.CHECK, *task.BENCH):
        runs = stage.device == "cuda" or shape in task.CHECK
        device = stage.device if runs else "meta"
        # On `meta`, host code that reads a value stops there.
        with stage.surroundings(device), torch.no_grad(), suppress(*([] if runs else [Exception])):
            case = stage.case(shape, device)
            called.add(case.function)
            with _entering(winner, ran, stage.device == "cuda", runs):
                calls(*case.arguments())
    return {"called": sorted(called), "ran": sorted(ran), "configs": configs}


@contextmanager
def _entering(module: ModuleType, ran: set[str], on_gpu: bool, launches: bool) -> Iterator[None]:
    def note(frame: FrameType, event: str, argument: object) -> None:
        if frame.f_code.co_filename == module.__file__:
            ran.add(getattr(frame.f_code, "co_qualname", frame.f_code.co_name))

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


def _record_configs(module: ModuleType) -> dict[str, Message]:
    """Gains each autotuner's choice, by kernel and key."""
    configs: dict[str, Message] = {}

    def note(name: str, tuner: Any, arguments: Message, config: Any) -> None:
        chosen = configs.setdefault(name, {})
        chosen.setdefault(config_key(tuner, arguments), config_settings(config))

    watch_choices(list(vars(module).values()), note)
    return configs
