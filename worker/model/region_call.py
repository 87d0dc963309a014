"""One call of a region, as it was before it ran."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from flopsmith.protocol.model import Setting
from flopsmith.worker.runtime.objects import Parts, Unsupported, take_apart
from flopsmith.worker.tensors import copy_of

TARGET = "self"
"""The name of the module or function, among a call's arguments."""
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_MOST_COPIED = 2**16

Caller = tuple[str, str]
"""A Python module's name, and a function's qualified name in it."""


class Unfit(Exception):
    """Why a region cannot become a task, as a phrase that begins with "it"."""


@dataclass(frozen=True)
class RegionCall:
    parts: Parts
    """Of `TARGET`, and of each argument by its parameter's name."""
    signature: inspect.Signature
    by_position: int
    """How many of the arguments were given so."""
    parameters: frozenset[str]
    """The paths of the tensors that are an `nn.Parameter`."""
    need_gradients: frozenset[str]
    hooked: frozenset[str]
    """The paths of the inner modules that have hooks of the user's."""
    autocast: torch.dtype | None
    callers: tuple[Caller, ...]
    """Of a function: the frames from the innermost module's `forward` down to its caller."""
    widths: frozenset[int]
    """Of a function: the integer attributes of that module."""

    @property
    def is_module(self) -> bool:
        return "node" in self.parts.skeleton["root"][TARGET]


def record(
    target: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> RegionCall:
    """For a forward pre-hook, or a function's wrapper. It runs no code of the region's.

    Large tensors are held and not copied. Raises `Unfit`.
    """
    is_module = isinstance(target, nn.Module)
    try:
        signature = inspect.signature(type(target).forward.__get__(target) if is_module else target)  # type: ignore[attr-defined]
        given = signature.bind(*args, **kwargs).arguments
        skeleton, tensors = take_apart({TARGET: target, **given}, lenient=True)
    except (TypeError, ValueError, RecursionError) as error:
        why = error if isinstance(error, Unsupported) else f"{type(error).__name__}: {error}"
        raise Unfit(f"its arguments cannot be recorded: {why}") from error
    inner = list(target.named_modules(prefix=TARGET))[1:] if isinstance(target, nn.Module) else []
    kinds = [kind for kind in ("cuda", "cpu") if torch.is_autocast_enabled(kind)]
    flowing = tensors if torch.is_grad_enabled() else {}
    return RegionCall(
        Parts(skeleton, {path: _held(tensor) for path, tensor in tensors.items()}),
        signature,
        len(args),
        frozenset(path for path, tensor in tensors.items() if isinstance(tensor, nn.Parameter)),
        frozenset(path for path, tensor in flowing.items() if tensor.requires_grad),
        frozenset(path for path, module in inner if _has_hooks(module)),
        torch.get_autocast_dtype(kinds[0]) if kinds else None,
        *(((), frozenset()) if is_module else _callers(target)),
    )


@contextmanager
def as_under(setting: Setting, ours: Sequence[str] = ()) -> Iterator[None]:
    """An eager step makes the calls that it would make in that setting.

    Models ask whether they are being compiled or captured, and then pass a mask in place of None.
    `ours` names further modules that get the true answer.
    """

    def claiming(real: Callable[[], bool]) -> Callable[[], bool]:
        def answer() -> bool:
            asker = str(sys._getframe(1).f_globals.get("__name__"))
            is_a_library = asker.partition(".")[0] in ("torch", "triton", "flopsmith")
            return real() if is_a_library or asker in ours else True

        return answer

    questions: list[tuple[Any, str]] = []
    questions += [(torch.compiler, "is_compiling")] * (setting.compiler != "eager")
    questions += [(torch.cuda, "is_current_stream_capturing")] * (setting.graphs == "captured")
    with ExitStack() as stack:
        for owner, name in questions:
            stack.enter_context(patch.object(owner, name, claiming(getattr(owner, name))))
        yield


def _held(tensor: Tensor) -> Tensor:
    """Counters and masks must keep their present values. Of data, statistics are enough."""
    is_data = tensor.is_floating_point() or tensor.layout != torch.strided
    return tensor.data if is_data or tensor.numel() > _MOST_COPIED else copy_of(tensor)


def _has_hooks(module: nn.Module) -> bool:
    hooks = (getattr(hook, "func", hook) for kind in _HOOKS for hook in vars(module)[kind].values())
    return any(not str(getattr(hook, "__module__", "")).startswith("flopsmith.") for hook in hooks)


def _callers(function: Any) -> tuple[tuple[Caller, ...], frozenset[int]]:
    found: list[Caller] = []
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = str(frame.f_globals.get("__name__"))
        if module == nn.Module.__module__:
            held = getattr(frame.f_locals.get("self"), "__dict__", {}).values()
            return tuple(reversed(found)), frozenset(one for one in held if type(one) is int)
        is_its_own = frame.f_code is getattr(inspect.unwrap(function), "__code__", None)
        if not (is_its_own or module.startswith("flopsmith.")):
            found.append((module, frame.f_code.co_qualname))
    return (), frozenset()
