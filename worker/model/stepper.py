"""In a runner: serves the requests of a verdict on the whole step."""

import gc
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from flopsmith.protocol.channel import Answer
from flopsmith.protocol.step import MoreSteps, RunSteps
from flopsmith.worker.arena import Arena
from flopsmith.worker.model.app import App, as_a_script, blamed
from flopsmith.worker.model.applied import load_module
from flopsmith.worker.model.trajectory import SketchedSteps


class Stepper:
    """Keeps the app that it ran last, so that this very step can be timed."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._step: Callable[[], Any] | None = None
        self._modules: dict[str, ModuleType] = {}

    def answer(self, request: RunSteps | MoreSteps) -> Answer:
        with as_a_script():
            if isinstance(request, MoreSteps):
                return request.answer(self._time(request.steps))
            self._step = None
            _free_memory()
            app = App.load(Path.cwd(), request.entry, request.seed)
            steps = SketchedSteps(app, request, self._module(request.module))
            sketched, self._step = steps.make(), steps.step
        self._arena.write(sketched.numbers)
        _free_memory()
        return request.answer(sketched.trajectory)

    def _module(self, source: str | None) -> ModuleType | None:
        if source and source not in self._modules:
            with blamed("Importing the module"):
                self._modules[source] = load_module(source)
        return self._modules.get(source or "")

    def _time(self, steps: int) -> float:
        assert self._step
        began = time.perf_counter()
        with blamed("step()"):
            for _ in range(steps):
                self._step()
            queued = time.perf_counter()
            torch.cuda.synchronize()
        return (queued - began) / (time.perf_counter() - began)


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
