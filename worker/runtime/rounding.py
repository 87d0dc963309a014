"""Outputs that come from rounding a float: which they are, and which of their steps are excused."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from flopsmith.worker.no_gpu import real_device
from flopsmith.worker.tensors import Arguments, copy_of, flat, map_tensors, tensors_in

RoundingMode = Literal["nearest", "truncated"]

_NEIGHBOUR_PAIRS, _USUAL_NEIGHBOURS, _FEW_STEPS = 128, 32, 2
"""More than the usual are tried for a last few steps. Where a scale is the largest of several equal
values, few neighbours move a tie away from zero."""
_UNREACHED_SHARE = 0.01
"""Of the steps. Among millions, random neighbours miss a few that rounding explains."""
_LEANING_SHARE = 0.1
_REACH_IN_16_BITS = 1.5
"""Times the dtype's eps: three roundings, each as large as it can be."""
_REACH_IN_FP32, _REACH_IN_TF32 = 3 * 2.0**-18, 3 * 2.0**-10


@dataclass(frozen=True)
class Rounding:
    """How one output came to be integers or fp8."""

    mode: RoundingMode
    neighbours: Callable[[], Iterable[Tensor]] | None = None
    """That output again and again, on inputs that are off by their rounding."""

    def unexplained(self, got: Tensor, want: Tensor, exact: Tensor | None) -> Tensor:
        """The places where integers differ by more than the float's tolerance explains."""
        wrong = (got != want).reshape(-1)
        at = wrong.nonzero()[:, 0]
        mine, theirs, best = (
            _values_at(at, t) for t in (got, want, want if exact is None else exact)
        )
        is_step = ((mine - theirs).abs() == 1) | ((mine - best).abs() <= 1)
        is_packed_step = ~is_step & _nibbles_are_near(mine, theirs, 2 * want.element_size())
        if not bool((is_step | is_packed_step).all()):
            wrong[at] = ~(is_step | is_packed_step)
        elif self.neighbours is None:
            wrong &= _leans(mine, theirs, want.numel())
        elif len(at):
            left = mine != best
            if self.mode == "truncated":  # A maximum that is scaled to 127 may come out as 126.99.
                left &= (theirs.abs() != want.long().max()) | (mine.abs() > theirs.abs())
            excused = int(_UNREACHED_SHARE * len(at))
            for tried, other in enumerate(self.neighbours() if left.sum() > excused else (), 1):
                other = _values_at(at, other)
                left &= torch.where(is_step, ~_reaches(other, mine, theirs), other != mine)
                beyond = int(left.sum()) - excused
                if beyond <= 0 or (tried >= _USUAL_NEIGHBOURS and beyond > _FEW_STEPS):
                    break
            wrong[at] = left & (left.sum() > excused)
        return wrong

    def is_biased(self, got: Tensor, want: Tensor) -> bool:
        """Whether fp8 values lie to one side of the reference's, as with another rounding mode."""
        at = (got.view(torch.uint8) != want.view(torch.uint8)).reshape(-1).nonzero()[:, 0]
        mine, theirs = _values_at(at, got), _values_at(at, want)
        left = mine.isfinite() & theirs.isfinite()
        others = islice(self.neighbours() if self.neighbours else (), _USUAL_NEIGHBOURS)
        while _leans(mine[left], theirs[left], want.numel()):
            if (other := next(others, None)) is None:
                return True
            left &= ~_reaches(_values_at(at, other), mine, theirs)
        return False


def _values_at(places: Tensor, tensor: Tensor) -> Tensor:
    return (tensor.float() if tensor.is_floating_point() else tensor.long()).reshape(-1)[places]


def _reaches(other: Tensor, mine: Tensor, theirs: Tensor) -> Tensor:
    return torch.where(mine > theirs, other >= mine, other <= mine)


def _nibbles_are_near(mine: Tensor, theirs: Tensor, count: int) -> Tensor:
    """For 4-bit codes that are packed into wider integers."""
    near = torch.ones_like(mine, dtype=torch.bool)
    for shift in range(0, 4 * count, 4):
        near &= ((mine >> shift) - (theirs >> shift) + 1) % 16 <= 2
    return near


def _leans(mine: Tensor, theirs: Tensor, elements: int) -> bool:
    """Whether so many go up, down, towards zero or away from it that chance is no cause."""
    nets = ((mine - theirs).sign().sum(), (mine.abs() - theirs.abs()).sign().sum())
    return max(abs(float(net)) for net in nets) > _LEANING_SHARE * elements + 3 * math.sqrt(
        elements
    )


def neighbouring_inputs(arguments: Arguments, tf32: bool) -> Iterator[Arguments]:
    """Inputs that are off by their rounding, in pairs that are off in opposite directions."""
    reach_in_fp32 = _REACH_IN_TF32 if tf32 else _REACH_IN_FP32
    # A kernel may be compiled anew for each value of a number, so tensors are moved if possible.
    has_floats = any(t.is_floating_point() and t.element_size() > 1 for t in tensors_in(arguments))

    def moved(tensor: Tensor, chance: torch.Generator, sign: int) -> Tensor:
        values = flat(copy := copy_of(tensor))
        if tensor.is_floating_point() and tensor.element_size() > 1:
            eps = torch.finfo(tensor.dtype).eps
            reach = _REACH_IN_16_BITS * eps if tensor.element_size() == 2 else reach_in_fp32
            drawn = torch.rand(len(values), generator=chance, device=chance.device) - 0.5
            values.copy_(values * (1 + sign * reach * (drawn + drawn.sign() / 2)))
        return copy

    for seed in range(_NEIGHBOUR_PAIRS):
        for sign in (1, -1):
            if not has_floats:
                factor = 1 + sign * reach_in_fp32
                yield tuple(one * factor if type(one) is float else one for one in arguments)
                continue
            chance = torch.Generator(real_device(tensors_in(arguments)[0])).manual_seed(seed)
            yield map_tensors(partial(moved, chance=chance, sign=sign), arguments)
        if not has_floats:
            return


_ROUNDS_OR_SHIFTS = ("round", "add", "sub", "rsub")
_SCALES = ("mul", "div")
_COUNTS = ("histc", "sign", "sgn", "heaviside")
_CASTS = ("_to_copy", "copy")
_PLACES_VALUES = ("cat", "stack", "clone", "constant_pad_nd", "repeat", "flip", "roll", "sum")
_VALUES_AT = {
    "index": 0,
    "index_select": 0,
    "gather": 0,
    "index_put": 2,
    "index_copy": 3,
    "scatter": 3,
}
"""For operators that take indices: which argument has the values that they move."""


class RoundingTrace(TorchDispatchMode):
    """Follows floats through PyTorch's operators, to the integers that they are rounded to.

    Comparisons and indices end the trail, so what is counted or chosen stays exact.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Holding a storage keeps its id from being used again.
        self._marks: dict[int, tuple[RoundingMode | None, torch.UntypedStorage]] = {}

    def mode_of(self, tensor: Tensor) -> RoundingMode | None:
        """How it was rounded, or for floats, how a cast would round them."""
        unknown: RoundingMode | None = "truncated" if tensor.is_floating_point() else None
        return self._marks.get(id(tensor.untyped_storage()), (unknown, None))[0]

    def mark(self, tensor: Tensor, mode: RoundingMode | None) -> None:
        storage = tensor.untyped_storage()
        self._marks[id(storage)] = mode, storage

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.note(func, args, result := func(*args, **(kwargs or {})))
        return result

    def note(self, func: Any, args: Any, result: Any) -> None:
        name = func.overloadpacket.__name__.rstrip("_")
        if func.is_view or "empty" in name or name == "_unsafe_view":
            return
        operands = [] if name.endswith("_like") or name.startswith("new_") else tensors_in(args)
        keeps = torch.Tag.pointwise in func.tags or name in _PLACES_VALUES
        if name in _VALUES_AT:
            operands, keeps = tensors_in([args[0], args[_VALUES_AT[name]]]), True
        for tensor in tensors_in(result):
            if tensor.dtype == torch.bool or name in _COUNTS:
                sources = []
            elif tensor.is_floating_point() or name in _CASTS:
                sources = operands
            else:
                sources = [one for one in operands if keeps and one.dtype == tensor.dtype]
            modes = {self.mode_of(source) for source in sources} - {None}
            if tensor.is_floating_point() and name in _SCALES:
                modes = {"truncated"}
            elif modes and tensor.is_floating_point() and name in _ROUNDS_OR_SHIFTS:
                modes = {"nearest"}
            self.mark(tensor, "nearest" if "nearest" in modes else next(iter(modes), None))
