"""Turns this process over to Triton's interpreter, mended where it would give a wrong verdict."""

import dataclasses
import functools
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from flopsmith.protocol.failures import Refused
from flopsmith.protocol.machine import Card
from flopsmith.worker.triton_api import (
    interpreter_autotune,
    interpreter_folds,
    interpreter_logic,
    interpreter_maths,
)
from flopsmith.worker.triton_api.offline import StandInDriver

_DOUBLE = re.compile(r"(\w+\.)*(fp64|float64)")


def enable(card: Card, tf32: bool) -> None:
    """For good: a process that has interpreted cannot compile."""
    triton.knobs.runtime.interpret = True
    triton.runtime.driver.set_active(StandInDriver(card))
    np.seterr(all="ignore")
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _interpret_library_functions()
    _decline_gluon()
    _patch_language_once()
    interpreter_autotune.mend()
    _answer_warmups()
    _take_other_spellings()
    _pass_floats_as_scalars()
    interpreter_folds.mend()
    interpreter_logic.mend()
    interpreter_maths.mend(tf32)


def _interpret_library_functions() -> None:
    """`tl.sum` and its kin were made for the compiler, when Triton was imported."""

    @functools.cache
    def interpreted(function: Callable[..., Any]) -> Any:
        return interpreter.InterpretedFunction(function)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return interpreted(self.fn)(*args, **kwargs)

    def bind(self: Any, instance: Any, owner: type) -> Any:
        return functools.partial(self, instance) if isinstance(instance, tl.tensor) else self

    JITFunction.__call__ = call
    JITFunction.__get__ = bind


def _decline_gluon() -> None:
    """Only its kernels are still made for the compiler, once the interpreter is on."""

    def run(self: Any, /, *args: Any, **kwargs: Any) -> None:
        raise Refused("not_runnable", f"{self.__name__} is in Gluon, which has no interpreter.")

    JITFunction.run = run


def _patch_language_once() -> None:
    """Triton swaps the language in and out around every call, which takes most of the time."""
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda _: SimpleNamespace(restore=lambda: None)
    # Triton 3.6 calls int() on a 1-D array, which NumPy 2.4 refuses.
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())


class _Compiled:
    """What a launch or a warm-up returns, for host code that sizes its grid by it."""

    n_regs, n_spills = 32, 0
    metadata = SimpleNamespace(shared=1024)

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def _init_handles(self) -> None:
        """There is nothing to load."""

    def __getitem__(self, grid: Any) -> Any:
        return self._kernel[grid]


def _answer_warmups() -> None:
    real_run = interpreter.InterpretedFunction.run

    def run(self: Any, /, *args: Any, **kwargs: Any) -> _Compiled:
        real_run(self, *args, **kwargs)
        return _Compiled(self)

    interpreter.InterpretedFunction.run = run


def _take_other_spellings() -> None:
    """The compiler takes `BLOCK: "tl.constexpr"`, and a list for a grid."""
    real_init = interpreter.GridExecutor.__init__

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        real_init(self, *args, **kwargs)
        annotations = self.fn.__annotations__
        self.constexprs = [n for n in self.arg_names if "constexpr" in str(annotations.get(n))]
        grid = self.grid
        self.grid = lambda meta: tuple(grid(meta) if callable(grid) else grid)

    interpreter.GridExecutor.__init__ = init


def _pass_floats_as_scalars() -> None:
    """Compiled, a float argument is an fp32 scalar: it has `.to`, and it widens fp16."""
    real_convert, real_init = interpreter._implicit_cvt, interpreter.GridExecutor.__init__

    def convert(argument: Any) -> Any:
        if not isinstance(argument, float):
            return real_convert(argument)
        handle = interpreter.TensorHandle(np.array([argument], np.float32), tl.float32)
        return tl.tensor(handle, tl.float32)

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        real_init(self, *args, **kwargs)
        # Triton hands these over as they are, and so a double keeps its digits.
        annotations = self.fn.__annotations__.items()
        self.constexprs += [name for name, kind in annotations if _DOUBLE.fullmatch(str(kind))]

    interpreter._implicit_cvt, interpreter.GridExecutor.__init__ = convert, init
