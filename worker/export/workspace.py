"""Sets a runner up for an export's job: on the GPU, or with a stand-in for one."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch

from flopsmith.protocol.export import ExportSetup, place_in_project
from flopsmith.protocol.recording import DATA_FILE
from flopsmith.worker.capture.example_data import data_from_text
from flopsmith.worker.export.runtime.op_checks import surround
from flopsmith.worker.export.runtime.task_calls import TaskCall
from flopsmith.worker.modules import PROJECT, import_as, import_file, write_files
from flopsmith.worker.no_gpu import Redirect, pretend_gpu
from flopsmith.worker.runtime.calls import flatten
from flopsmith.worker.task import Shape, Task, is_rare
from flopsmith.worker.triton_api import interpreter, startup
from flopsmith.worker.triton_api.offline import stand_in_for

_OP_NAMESPACE = re.compile(r"(?:_op|define)\(\s*[\"'](\w+)::")


class Workspace:
    """A folder with the task's files, from which a job imports code and draws the task's calls."""

    def __init__(self, folder: Path, setup: ExportSetup, interprets: bool) -> None:
        """Without a GPU, Triton `interprets` kernels, or else only compiles them."""
        self._folder, self._files, self.card = folder, setup.files, setup.card
        self.on_gpu, self.device = setup.on_gpu, "cuda" if setup.on_gpu else "cpu"
        write_files(folder, setup.files)
        sys.path += [str(folder / PROJECT), str(folder)]
        torch._inductor.config.compile_threads = 1
        if not self.on_gpu and interprets:
            interpreter.enable(self.card, tf32=False)
        elif not self.on_gpu:
            stand_in_for(self.card)
        with self.surroundings():
            self.task: Any = import_file(folder / "task.py")
        if isinstance(self.task.reference, str):
            torch.set_default_device(None)
        self.module_name: str | None = getattr(self.task, "MODULE", None)
        if self.module_name:  # Its package may import it.
            original = setup.files[self.task.reference]
            write_files(folder, {place_in_project(self.module_name): original})
        self.has_reference = callable(self.task.reference)
        self.original_is_pytorch = bool(getattr(self.task, "LIBRARY_CALLS", False))
        self.tf32 = bool(getattr(self.task, "TF32", False))
        startup.set_precision(self.tf32)
        self._dropped = setup.dropped
        self.checks: dict[int, Shape] = {
            at: shape
            for at, shape in enumerate(self.task.CHECK)
            if ("CHECK", at) not in self._dropped
        }
        """By their place in CHECK, the shapes that the judge checked."""

    def load(self, name: str, source: str) -> ModuleType:
        """Imports `source` in the place of the user's file."""
        return self._import(name, source, self.module_name)

    def load_beside(self, name: str, source: str) -> ModuleType:
        """Like `load`, with other names for its ops, which a second copy would replace."""
        for space in set(_OP_NAMESPACE.findall(source)):
            source = re.sub(rf"\b{space}(?=::)|(?<=\bops\.){space}\b", f"{space}_{name}", source)
        return self.load(name, source)

    def load_exported(self, source: str) -> ModuleType:
        module = self._import("exported", source, None)
        surround(module, self.surroundings)
        return module

    def call_at(self, shape: Shape, device: str | None = None) -> TaskCall:
        device = device or self.device
        return TaskCall(self.task, shape, device, partial(self.surroundings, device))

    def ordinary_calls(self) -> dict[str, list[TaskCall]]:
        """By function, its CHECK calls whose data has no NaNs, mask values or the like."""
        found: dict[str, list[TaskCall]] = {}
        shapes = self.checks.values() or self.task.BENCH[:1]  # As in the judge.
        for call in (self.call_at(shape) for shape in shapes if not is_rare(shape)):
            found.setdefault(call.function, []).append(call)
        return found

    def example_calls(self) -> Iterator[TaskCall]:
        """The task's EXAMPLE_CALLS, with the data that the user's example gave them."""
        if self.has_reference or not getattr(self.task, "EXAMPLE_CALLS", None):
            return
        task = Task(
            reference=None,
            make_inputs=lambda **shape: flatten(self.task.make_inputs(**shape)),
            bench=[],
            check=[],
            names=[],
            example_data=data_from_text(self._files[DATA_FILE]),
        )
        for at, shape in enumerate(self.task.EXAMPLE_CALLS):
            if ("EXAMPLE_CALLS", at) not in self._dropped:
                yield TaskCall(self.task, shape, self.device, self.surroundings, task.draw)

    @contextmanager
    def surroundings(self, device: str = "cpu") -> Iterator[None]:
        """Stands in for a missing GPU. PyTorch's compiler must not run inside this."""
        if self.on_gpu:
            yield
            return
        with patch.dict(vars(torch.cuda)), Redirect(device):
            pretend_gpu(self.card)
            yield

    def _import(self, name: str, source: str, module_name: str | None) -> ModuleType:
        path = self._folder / f"{name}.py"
        path.write_text(source, encoding="utf-8")
        with self.surroundings():
            module = import_as(path, module_name)
        if not self.has_reference:
            torch.set_default_device(None)  # A call says if it needs what the import has set.
        return module
