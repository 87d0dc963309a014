"""Sets a runner up as the judge's are: on the GPU, or with the interpreter in its place."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch

from flopsmith.protocol.codec import Message, decode
from flopsmith.protocol.machine import Card
from flopsmith.worker.export.carried.cases import Case
from flopsmith.worker.export.carried.surrounding import surround
from flopsmith.worker.export.layout import place_in_project
from flopsmith.worker.modules import PROJECT, import_as, import_file, write_files
from flopsmith.worker.no_gpu import Redirect, pretend_gpu
from flopsmith.worker.task import is_rare
from flopsmith.worker.triton_api import interpreter, startup
from flopsmith.worker.triton_api.offline import stand_in_for

_OP_NAMESPACE = re.compile(r"(?:_op|define)\(\s*[\"'](\w+)::")


class Stage:
    def __init__(
        self, folder: Path, interprets: bool, files: dict[str, str], absent_card: Message | None
    ) -> None:
        """`absent_card` is the one to pretend to have, if there is no GPU."""
        card = decode(Card, absent_card) if absent_card else None
        self._folder, self._absent_card = folder, card
        self.device = "cpu" if absent_card else "cuda"
        write_files(folder, files)
        sys.path += [str(folder), str(folder / PROJECT)]
        startup.renew_thread_pool()
        startup.use_cache(folder)
        torch._inductor.config.compile_threads = 1
        if card and interprets:
            interpreter.enable(card, tf32=False)
        elif card:
            stand_in_for(card)
        with self.surroundings():
            self.task: Any = import_file(folder / "task.py")
        if module := getattr(self.task, "MODULE", None):  # Its package may import it.
            write_files(folder, {place_in_project(module): files[self.task.reference]})
        self.tf32 = bool(getattr(self.task, "TF32", False))
        startup.set_precision(self.tf32)

    def load(self, name: str, source: str, as_the_users: bool = False) -> ModuleType:
        path = self._folder / f"{name}.py"
        path.write_text(source, encoding="utf-8")
        with self.surroundings():
            return import_as(path, getattr(self.task, "MODULE", None) if as_the_users else None)

    def load_beside(self, name: str, source: str) -> ModuleType:
        """As the user's file, with other names for its ops: a second copy would replace them."""
        for space in set(_OP_NAMESPACE.findall(source)):
            source = re.sub(rf"\b{space}(?=::)|(?<=\bops\.){space}\b", f"{space}_{name}", source)
        return self.load(name, source, as_the_users=True)

    def load_exported(self, source: str) -> ModuleType:
        module = self.load("exported", source)
        surround(module, self.surroundings)
        return module

    def case(self, shape: Message, device: str | None = None) -> Case:
        device = device or self.device
        return Case(self.task, shape, device, lambda: self.surroundings(device))

    def ordinary_cases(self) -> dict[str, list[Case]]:
        """By function, its CHECK calls whose data has no NaNs, mask values or the like."""
        found: dict[str, list[Case]] = {}
        for case in (self.case(shape) for shape in self.task.CHECK if not is_rare(shape)):
            found.setdefault(case.function, []).append(case)
        return found

    @contextmanager
    def surroundings(self, device: str = "cpu") -> Iterator[None]:
        """Only for the user's code: PyTorch's compiler must not believe in a GPU."""
        if self._absent_card is None:
            yield
            return
        with patch.dict(vars(torch.cuda)), Redirect(device):
            pretend_gpu(self._absent_card)
            yield
