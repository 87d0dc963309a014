"""Follows the calls of modules and Python functions in a step, and changes none of them."""

import inspect
import sys
import sysconfig
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

import numpy
import torch
import triton
from torch import nn

from flopsmith.worker.tensors import dtype_name

_CALL_IMPL = nn.Module._call_impl.__code__
_TORCH = str(Path(torch.__file__).parent)
_LIBRARIES = tuple(
    f"{folder}/"
    for folder in (_TORCH, *numpy.__path__, *triton.__path__, Path(__file__).parents[1])
)
_STANDARD = sysconfig.get_path("stdlib")
_RESUMES = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_BESIDE_THE_MODEL = ("/optim/", "/nn/utils/clip_grad.py", "/nn/functional.py")
"""PyTorch's files with functions that a step calls itself: an optimizer's, or a loss."""

_Role = Literal["module", "forward", "function", "pytorch", "none"]


class Kind(NamedTuple):
    """What the calls of one region have in common, but for the shape of their input."""

    name: str
    code: object
    """The class, or the function's code."""
    weights: tuple[tuple[str, torch.Size, torch.dtype], ...]


@dataclass(eq=False)
class Call:
    kind: Kind
    dtype: str
    shape: tuple[int, ...] | None
    """Both of its first tensor argument."""
    where: str
    module: str | None
    """The path of the innermost module that is running."""
    parent: "Call | None"
    operators: list[int] = field(default_factory=list)
    """Places in the census, with those of its inner calls and its backward pass."""

    @property
    def is_module(self) -> bool:
        return isinstance(self.kind.code, type)

    @property
    def signature(self) -> str:
        return "" if self.shape is None else f"{self.dtype}{list(self.shape)}"

    def outwards(self) -> Iterator["Call"]:
        """Itself, and then each call that encloses it."""
        call: Call | None = self
        while call:
            yield call
            call = call.parent


class _Running(NamedTuple):
    frame: FrameType
    call: Call
    module: nn.Module | None
    is_repeated: bool = False


class CallTracer:
    """Tells `listener` of each call before it runs, with the frame that has its arguments."""

    def __init__(
        self, model: nn.Module, listener: Callable[[Call, FrameType], None] = lambda *_: None
    ) -> None:
        self.calls: list[Call] = []
        self._listener = listener
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._kinds: dict[nn.Module, Kind] = {}
        self._stack: list[_Running] = []
        self._latest: dict[object, Call] = {}

    @property
    def current(self) -> Call | None:
        return self._stack[-1].call if self._stack else None

    @property
    def is_repeating(self) -> bool:
        return bool(self._stack) and self._stack[-1].is_repeated

    @contextmanager
    def tracing(self, step: Callable[..., Any]) -> Iterator[None]:
        """What the app has compiled itself runs uncompiled, and backward on this thread."""
        self._step = getattr(inspect.unwrap(step), "__code__", None)
        with (
            torch.compiler.set_stance("force_eager"),
            torch.autograd.set_multithreading_enabled(False),
        ):
            sys.setprofile(self._notice)
            try:
                yield
            finally:
                sys.setprofile(None)

    def _notice(self, frame: FrameType, event: str, _: object) -> None:
        if event == "return":
            if self._stack and self._stack[-1].frame is frame:
                self._stack.pop()
        elif event == "call" and (role := _role_of(frame.f_code)) != "none":
            if torch._C._current_autograd_node() is not None:
                self._enter_again(frame, role)
            elif frame.f_code is not self._step:
                self._enter(frame, role)

    def _enter_again(self, frame: FrameType, role: _Role) -> None:
        """What a checkpoint computes again counts for the call that it repeats."""
        module = called_in(frame)[0] if role == "module" else None
        if call := self._latest.get((frame.f_code, self.current) if module is None else module):
            self._stack.append(_Running(frame, call, module, is_repeated=True))

    def _enter(self, frame: FrameType, role: _Role) -> None:
        parent, code = self.current, frame.f_code
        path = parent.module if parent else None
        running = self._stack[-1].module if self._stack else None
        if role == "pytorch" and (running is not None or (parent and is_pytorchs(parent))):
            return
        module, args, kwargs = called_in(frame)
        if role in ("module", "forward"):
            if not isinstance(module, nn.Module) or module is running:
                return
            where = path = self._paths.get(id(module), "")
            kind, running = self._kind_of(module), module
        else:
            where = f"{Path(code.co_filename).name}:{code.co_firstlineno}"
            kind = Kind(code.co_qualname, code, ())
        first = next((x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)), None)
        dtype, shape = "", None
        if first is not None and not first.is_nested:
            dtype, shape = dtype_name(first.dtype), tuple(first.shape)
        self.calls.append(call := Call(kind, dtype, shape, where, path, parent))
        self._stack.append(_Running(frame, call, running))
        self._latest[running if call.is_module else (code, parent)] = call
        self._listener(call, frame)

    def _kind_of(self, module: nn.Module) -> Kind:
        if module not in self._kinds:
            weights = module.named_parameters(remove_duplicate=False)
            layouts = tuple((name, weight.shape, weight.dtype) for name, weight in weights)
            self._kinds[module] = Kind(type(module).__name__, type(module), layouts)
        return self._kinds[module]


def called_in(frame: FrameType) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The module or function, and its arguments. None for a method or a function of PyTorch's."""
    code, values = frame.f_code, frame.f_locals
    if code is _CALL_IMPL:
        return values["self"], values["args"], values["kwargs"]
    names, starred, keywords = inspect.getargs(code)
    args = (*(values[name] for name in names[: code.co_argcount]), *values.get(starred or "", ()))
    kwargs = {name: values[name] for name in names[code.co_argcount :]}
    kwargs |= values.get(keywords or "", {})
    role = _role_of(code)
    if role == "forward":
        return args[0] if args else None, args[1:], kwargs
    is_plain = role == "function" and names[:1] != ["self"]
    function = frame.f_globals.get(code.co_qualname) if is_plain else None
    return function, args, kwargs


def is_pytorchs(call: Call) -> bool:
    return isinstance(call.kind.code, CodeType) and call.kind.code.co_filename.startswith(_TORCH)


@cache
def _role_of(code: CodeType) -> _Role:
    if code is _CALL_IMPL:
        return "module"
    if code.co_flags & _RESUMES or code.co_name.startswith(("<", "__")):
        return "none"
    file = code.co_filename
    if code.co_name == "forward" and (is_the_apps(file) or file.startswith(f"{_TORCH}/nn/")):
        return "forward"
    if "<locals>" in code.co_qualname:  # A decorator's wrapper, as a rule.
        return "none"
    if is_the_apps(file):
        return "function"
    return "pytorch" if file.removeprefix(_TORCH).startswith(_BESIDE_THE_MODEL) else "none"


@cache
def is_the_apps(file: str) -> bool:
    """The user's code, or that of a library of models."""
    is_standard = file.startswith(_STANDARD) and "-packages/" not in file
    return not (is_standard or file.startswith(("<", *_LIBRARIES)))


def lines_on_the_stack() -> tuple[int, ...]:
    """As `Origin.lines`, for the code that is running."""
    lines: list[int] = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if is_the_apps(frame.f_code.co_filename):
            lines.append(line_number(frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(reversed(lines))


@cache
def line_number(file: str, line: int) -> int:
    """The same in every runner, though each has the app in a folder of its own."""
    return zlib.crc32(f"{Path(file).name}:{line}".encode())
