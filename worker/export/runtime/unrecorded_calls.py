"""Stops a call that does something its op does not declare, which the compiler would get wrong."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from flopsmith.worker.export.runtime.op_arguments import Returned, is_same_constant, leaf_pairs
from flopsmith.worker.tensors import tensors_in

RANDOM_BACKWARD = (
    "it draws random numbers, and the backward pass, which runs it again, would draw others"
)
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_LARGEST_INTEGER_KIND = 16


class UnrecordedCall(RuntimeError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"The exported op cannot stand for this call: {cause}. Call the original, or the "
            "patched file, in its place."
        )


class FirstCalls:
    """Picks the first call of each kind for a check that is too slow to make every time."""

    def __init__(self) -> None:
        self._passed: set[tuple[Any, ...]] = set()

    @contextmanager
    def checking(self, inputs: Sequence[Any]) -> Iterator[bool]:
        """Yields whether the check is due. It is due again unless the block ends well."""
        kind = tuple(map(_kind_of, inputs))
        is_due = kind not in self._passed and _can_be_read(inputs)
        yield is_due
        if is_due:
            self._passed.add(kind)


def require_result(returns: Any, result: Any, inputs: Sequence[Any], names: Sequence[str]) -> None:
    """Raises unless the real result is like `returns`, from which the caller's is built."""
    for leaf, value in leaf_pairs(returns, result):
        is_tensor = isinstance(leaf, Returned)
        if not (isinstance(value, torch.Tensor) if is_tensor else is_same_constant(leaf, value)):
            raise UnrecordedCall("its result has other parts than that of the recorded calls")
        if is_tensor and leaf.is_argument and not _is_same_view(value, inputs[leaf.index]):
            raise UnrecordedCall(
                f"the recorded calls change `{names[leaf.index]}` in place and return it, and "
                "this one returns another tensor, as after `.contiguous()` has made a copy"
            )


def require_apart(named: dict[str, Any], mutates: Sequence[str]) -> None:
    """Raises if a changed argument overlaps another. The compiler would change only a copy."""
    tensors = {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}
    for changed in mutates:
        for name, tensor in tensors.items():
            if name != changed and overlap(named[changed], tensor):
                raise UnrecordedCall(
                    f"`{changed}` is changed in place and shares memory with `{name}`"
                )


@contextmanager
def refusing_other_writes(named: dict[str, Any], mutates: Sequence[str]) -> Iterator[None]:
    """Compares the other arguments before and after, since only values show a kernel's writes."""
    before = {
        name: _bits(value).clone()
        for name, value in named.items()
        if isinstance(value, torch.Tensor)
        and name not in mutates
        and not any(overlap(value, named[changed]) for changed in mutates)
    }
    yield
    for name, bits in before.items():
        if not torch.equal(bits, _bits(named[name])):
            raise UnrecordedCall(f"it changes `{name}` in place, and no recorded call does")


@contextmanager
def refusing_random_numbers() -> Iterator[None]:
    before = random_state()
    yield
    if random_state() != before:
        raise UnrecordedCall(RANDOM_BACKWARD)


@contextmanager
def refusing_to_capture_a_seed(inputs: Sequence[Any]) -> Iterator[None]:
    before = random_state(of_cards=False) if _is_captured(inputs) else None
    yield
    if before is not None and random_state(of_cards=False) != before:
        raise UnrecordedCall("it draws random numbers on the host, which a CUDA graph would repeat")


def random_state(of_cards: bool = True) -> list[Any]:
    generators = [torch.default_generator, *(torch.cuda.default_generators if of_cards else ())]
    with _disable_current_modes():
        return [random.getstate(), *(generator.get_state().tolist() for generator in generators)]


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether they may share an element. The q and k slices of one projection do not."""
    if not shares_memory(first, second) or first.numel() == 0 or second.numel() == 0:
        return False
    gap = _start(second) - _start(first)
    if gap >= _span(first) or -gap >= _span(second):
        return False
    return not any(
        _span(first, row) <= gap % row <= row - _span(second, row)
        for row in (stride * first.element_size() for stride in first.stride())
        if row > 0
    )


def _start(tensor: torch.Tensor) -> int:
    return tensor.storage_offset() * tensor.element_size()  # type: ignore[return-value]


def _span(tensor: torch.Tensor, row: int | None = None) -> int:
    """The bytes from its first element to its last, without steps that are whole `row`s."""
    item = tensor.element_size()
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return item + sum(
        (size - 1) * stride * item for size, stride in steps if row is None or stride * item % row
    )


def _is_same_view(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first is second:
        return True
    if not shares_memory(first, second) or first.dtype != second.dtype:
        return False
    steps = zip(first.shape, first.stride(), second.stride(), strict=False)
    is_placed_alike = first.shape == second.shape and _start(first) == _start(second)
    return is_placed_alike and all(size == 1 or a == b for size, a, b in steps)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """Its values as integers, so that a NaN equals itself, and without what `expand` repeats."""
    tensor = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    once = tuple(slice(None if stride else 1) for stride in tensor.stride())
    return tensor[once].view(_BITS[tensor.element_size()])


def _kind_of(value: Any) -> Any:
    """A coarse class of values, so that a seed, a position or a length makes few kinds of call."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.is_contiguous(), *(int(n).bit_length() for n in value.shape)
    if isinstance(value, float):
        return value if value in (0, 1) else "above" if value > 0 else "below"
    return max(-_LARGEST_INTEGER_KIND, min(value, _LARGEST_INTEGER_KIND))


def _can_be_read(inputs: Sequence[Any]) -> bool:
    return not (any(tensor.is_meta for tensor in tensors_in(inputs)) or _is_captured(inputs))


def _is_captured(inputs: Sequence[Any]) -> bool:
    on_card = any(tensor.device.type == "cuda" for tensor in tensors_in(inputs))
    return on_card and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
