"""In a runner: serves the requests of a verdict on the whole step."""

import gc
import sys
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
from flopsmith.worker.model.sketches import named_objects
from flopsmith.worker.model.trajectory import SketchedSteps
from flopsmith.worker.no_gpu import has_gpu


class _Bookmark:
    """The app's counters and Python state, so that no cache fills up or grows while it is timed."""

    def __init__(self, app: App) -> None:
        found = [value for _, value in named_objects(app.built, "")]
        self._counters = [
            (value, value.clone())
            for value in found
            if isinstance(value, torch.Tensor) and _is_a_counter(value)
        ]
        holders = [value for value in found if type(value) in (list, dict)]
        holders += [vars(value) for value in found if type(getattr(value, "__dict__", 0)) is dict]
        self._holders = [(one, one.copy()) for one in (*holders, vars(sys.modules[app.module]))]

    def go_back(self) -> None:
        for tensor, values in self._counters:
            with torch.inference_mode(tensor.is_inference()):
                tensor.copy_(values)
        for holder, held in self._holders:
            if isinstance(holder, list):
                holder[:] = held
            else:
                holder.update(held)


def _is_a_counter(tensor: torch.Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and 0 not in tensor.stride()
    return is_plain and not (tensor.is_floating_point() or tensor.is_complex())


class Stepper:
    """Keeps the app that it ran last, so that this very step can be timed."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._timed: tuple[Callable[[], Any], _Bookmark] | None = None
        self._modules: dict[str, ModuleType] = {}

    def answer(self, request: RunSteps | MoreSteps) -> Answer:
        with as_a_script():
            if isinstance(request, MoreSteps):
                return request.answer(self._time(request))
            self._timed = None
            if has_gpu():  # The last build's would count in this one's peak memory.
                torch._C._cuda_clearCublasWorkspaces()
            _free_memory()
            app = App.load(Path.cwd(), request.entry, request.seed)
            steps = SketchedSteps(app, request, self._module(request.module))
            sketched = steps.make()
            if request.way == "plain":
                self._timed = steps.step, _Bookmark(app)
            del app, steps
        self._arena.write(sketched.numbers)
        _free_memory()
        return request.answer(sketched.trajectory)

    def _module(self, source: str | None) -> ModuleType | None:
        if source and source not in self._modules:
            with blamed("Importing the module"):
                self._modules[source] = load_module(source)
        return self._modules.get(source or "")

    def _time(self, request: MoreSteps) -> float:
        assert self._timed
        step, bookmark = self._timed
        if request.goes_back:
            bookmark.go_back()
        began = time.perf_counter()
        with blamed("step()"):
            for _ in range(request.steps):
                step()
            queued = time.perf_counter()
            torch.cuda.synchronize()
        return (queued - began) / (time.perf_counter() - began)


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
