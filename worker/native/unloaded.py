"""Stands in for a library that was compiled with no card, so that its file's import can finish."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch

from flopsmith.worker.native.request import Request

_OPERATOR_NAMESPACE = re.compile(r"\bTORCH_LIBRARY(?:_FRAGMENT)?\(\s*(\w+)")


class _Unloaded:
    """A module, a library or any function in one."""

    def __init__(self, on_call: Callable[[], NoReturn]) -> None:
        self._on_call = on_call

    def __getattr__(self, name: str) -> "_Unloaded":
        if name.startswith("__"):
            raise AttributeError(name)
        return _Unloaded(self._on_call)

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        self._on_call()


def stand_in(request: Request, folder: Path, on_call: Callable[[], NoReturn]) -> Any:
    """What PyTorch would return: a module, or a path for ctypes beside operators in `torch.ops`."""
    unloaded = _Unloaded(on_call)
    sources = [*request.listed("cpp_sources"), *request.device_sources().values()]
    for namespace in _OPERATOR_NAMESPACE.findall("\n".join(sources)):
        if namespace != "aten":
            setattr(torch.ops, namespace, unloaded)
    if request.arguments["is_python_module"]:
        return unloaded
    path = str(folder / f"{request.arguments['name']}.so")
    _answer_for(path, unloaded)
    return path


def _answer_for(path: str, unloaded: _Unloaded) -> None:
    open_library = ctypes.CDLL.__init__

    class Library(ctypes.CDLL):
        def __getitem__(self, name: str) -> Any:
            return getattr(unloaded, name)

    # On the class, which every way of opening a library goes through.
    def initialise(self: ctypes.CDLL, name: Any, *args: Any, **kwargs: Any) -> None:
        if str(name) == path:
            self.__class__ = Library
            name = None
        open_library(self, name, *args, **kwargs)

    ctypes.CDLL.__init__ = initialise  # type: ignore[method-assign]
