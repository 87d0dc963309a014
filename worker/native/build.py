"""Takes charge of the native builds that a kernel asks PyTorch for."""

import fcntl
import functools
import inspect
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from flopsmith.protocol.failures import Refused
from flopsmith.protocol.machine import Card
from flopsmith.worker.native import no_card, on_card
from flopsmith.worker.native.binaries import canonical, kernels_in
from flopsmith.worker.native.compilers import NoCompiler, find_compiler
from flopsmith.worker.native.import_hook import when_imported
from flopsmith.worker.native.origin import ORIGIN
from flopsmith.worker.native.request import Request
from flopsmith.worker.native.unloaded import stand_in

__all__ = ["Builds", "CompiledOnly", "NoCompiler", "watch_builds"]


class CompiledOnly(BaseException):
    """Native code was called with no card to run it. No `except Exception` can hide that."""


class Builds:
    def __init__(self, card: Card, on_gpu: bool) -> None:
        self.count = 0
        """How many were asked for, failed ones too."""
        self._card, self._on_gpu = card, on_gpu
        self._kernels: set[str] = set()

    def owns(self, traced_name: str) -> bool:
        """Whether a kernel in the GPU's trace was compiled from the kernel file's own source."""
        return canonical(traced_name) in self._kernels

    def _take_over(self, cpp_extension: ModuleType) -> None:
        for name in ("load_inline", "load"):
            setattr(
                cpp_extension, name, self._watched(inspect.unwrap(getattr(cpp_extension, name)))
            )

    def _watched(self, load: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(load)
        def watched(*args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(load).bind(*args, **kwargs)
            call.apply_defaults()
            return self._build(Request(call.arguments), load)

        return watched

    def _build(self, request: Request, load: Callable[..., Any]) -> Any:
        self.count += 1
        compiler = find_compiler(self._card, self._on_gpu)
        folder = request.folder()
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "turn").open("w") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)  # Unlike a lock file, this ends with its process.
            (folder / ORIGIN).write_bytes(_calling_file())
            try:
                if self._on_gpu:
                    library = on_card.build(request, compiler, folder, load)
                else:
                    no_card.compile_only(request, compiler, folder)
                    library = stand_in(request, folder, self._cannot_run)
            except Refused as refusal:
                # An error with no line may be the compiler's own.
                if refusal.line is None and (fault := compiler.fault()):
                    raise NoCompiler(fault) from None
                raise
            self._kernels |= kernels_in(folder)
        return library

    def _cannot_run(self) -> NoReturn:
        if not self._kernels:
            raise Refused(
                "no_launch",
                "the native code has no `__global__` kernel that is ever launched. Its own "
                "kernels must do the work, not ATen, a vendor's library or the host.",
            )
        raise CompiledOnly(f"compiled for {self._card.target}, not run")


def watch_builds(card: Card, on_gpu: bool) -> Builds:
    """For good, and from before the kernel is imported. Builds go under the working folder."""
    builds = Builds(card, on_gpu)
    when_imported("torch.utils.cpp_extension", builds._take_over)
    return builds


def _calling_file() -> bytes:
    """The nearest caller that has a file and is not this one."""
    stack = traceback.walk_stack(inspect.currentframe())
    files = (Path(frame.f_code.co_filename) for frame, _ in stack)
    caller = next((file for file in files if file != Path(__file__) and file.is_file()), None)
    return caller.read_bytes() if caller else b""
