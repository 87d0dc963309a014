"""Finds out what a problem's inputs are for: which are output buffers, and which may be altered."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from flopsmith.worker.operators import name_of, role_of
from flopsmith.worker.referee.oracle import OriginalFailed, expect
from flopsmith.worker.referee.steadiness import are_alike
from flopsmith.worker.task import Shape, Task
from flopsmith.worker.tensors import Arguments, address, copy_of, map_tensors, tensors_in

_Origin = Literal["blank", "random", "derived"]
_DRAWS = re.compile(r"rand(n|int)?(_like)?|(normal|uniform|cauchy|exponential|random)_?")
_KEEPS_RANDOM = re.compile(r"(mul|div|add|sub|copy)_?|_to_copy|clone|contiguous")


@dataclass(frozen=True)
class Roles:
    buffers: list[str]
    """Those that are there to be written, and whose values make no difference."""
    fixed: list[str]
    """Those that may have a structure on which a kernel can rely, such as that of a mask."""
    has_free: bool
    """Whether any input may be altered."""


def roles_of(task: Task, shapes: list[Shape], device: str, has_buffers: bool) -> Roles:
    """What holds at all `shapes`. `task` has no buffers yet, and its original takes these."""
    inputs: dict[str, None] = {}
    no_buffers, not_random, read = set[str](), set[str](), set[str]()
    for shape in shapes:
        with _Origins() as origins:
            arguments = task.draw(shape, 0, device)
        named = dict(zip(task.names_of(arguments), arguments[:-1], strict=False))
        named = {name: value for name, value in named.items() if tensors_in(value)}
        inputs |= dict.fromkeys(named)
        not_random |= {name for name, value in named.items() if origins.of(value) != {"random"}}
        buffers = _buffers(task, arguments, origins) if has_buffers else set()
        no_buffers |= named.keys() - buffers
        read |= _read_by_the_reference(task, arguments) if task.reference else named.keys()
    kept = [name for name in inputs if name in no_buffers]
    # One that the reference never reads may be another in a second layout, and must stay equal.
    fixed = [name for name in kept if name in not_random or not read.issuperset(kept)]
    return Roles([name for name in inputs if name not in kept], fixed, fixed != kept)


def _buffers(task: Task, arguments: Arguments, origins: "_Origins") -> set[str]:
    tensors = tensors_in(arguments)
    written = [tensors[index] for index in expect(task, arguments, own_error=False).mutated]
    found = set()
    for at, (name, value) in enumerate(zip(task.names_of(arguments), arguments, strict=True)):
        if not isinstance(value, Tensor):
            continue
        if origins.of(value) == {"blank"} or any(value is tensor for tensor in written):
            fills = (
                (*arguments[:at], copy_of(value).fill_(n), *arguments[at + 1 :]) for n in (0, 3)
            )
            try:
                one, other = (expect(task, filled, own_error=False) for filled in fills)
            except OriginalFailed:
                continue
            found |= {name} if are_alike(one, other) else set()
    return found


def _read_by_the_reference(task: Task, arguments: Arguments) -> set[str]:
    assert task.reference
    copies = map_tensors(copy_of, arguments)
    with _Origins() as seen:
        returned = tensors_in(task.reference(*copies))
    used = seen.operands | set(map(address, returned))
    named = zip(task.names_of(copies), copies, strict=True)
    return {name for name, value in named if used & set(map(address, tensors_in(value)))}


class _Origins(TorchDispatchMode):
    """Follows where the values in each storage come from.

    `random` values are independent draws, at most scaled, shifted or cast.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operands: set[int] = set()
        # The tensor is kept, so that no later one gets its address.
        self._known: dict[int, tuple[_Origin, Tensor]] = {}

    def __enter__(self) -> "_Origins":
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def of(self, value: Any) -> set[_Origin]:
        return {self._known.get(address(one), ("derived", one))[0] for one in tensors_in(value)}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if role_of(func) != "view":
            operands = tensors_in([args, kwargs or {}])
            self.operands.update(map(address, operands))
            for tensor in tensors_in(result):
                self._known[address(tensor)] = self._origin(func, operands, tensor), tensor
        return result

    def _origin(self, func: Any, operands: list[Tensor], result: Tensor) -> _Origin:
        name = name_of(func)
        if (
            result.nbytes < result.untyped_storage().nbytes()
        ):  # It wrote a part, such as a diagonal.
            return "derived"
        if role_of(func) == "allocate" or name in ("zeros", "zeros_like", "new_zeros", "zero_"):
            return "blank"
        if _DRAWS.fullmatch(name):
            return "random"
        sources = operands[name == "copy_" :]
        sources = [tensor for tensor in sources if tensor.numel() > 1] or sources[:1]
        if not (_KEEPS_RANDOM.fullmatch(name) and len(sources) == 1):
            return "derived"
        # Integers that become floats are a mask or a code, and a broadcast repeats its values.
        is_alike = sources[0].is_floating_point() == result.is_floating_point()
        is_alike &= sources[0].numel() == result.numel()
        origin = self.of(sources).pop()
        return origin if is_alike and (origin == "random" or role_of(func) == "copy") else "derived"
