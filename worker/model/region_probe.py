"""Runs a copy of a region's call, and notes all that it reads, writes and computes."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flopsmith.worker.model.region_accesses import (
    TRACKING,
    Reads,
    Tracked,
    Write,
    contents,
    noting_attributes,
    undo,
)
from flopsmith.worker.model.region_call import TARGET, RegionCall, Unfit
from flopsmith.worker.model.region_listing import Listing
from flopsmith.worker.modules import summary
from flopsmith.worker.no_gpu import Redirect, real_device
from flopsmith.worker.operators import name_of, only_moves
from flopsmith.worker.referee.device_asserts import CheckedOperands, operand_ranges
from flopsmith.worker.runtime.objects import Unsupported, rebuild
from flopsmith.worker.tensors import copy_of, flat, same_bytes

_MOST_COPIED = 2**16
_NEEDS_VALUES = ("nonzero", "_local_scalar_dense", "masked_select", "_unique2", "tolist", "equal")


@dataclass
class Indexing:
    """What an integer input was seen to index."""

    limit: int
    """The size of the shortest axis."""
    reach: int = 0
    """How far the indices went beyond its own largest value."""
    ignored: int | None = None
    """The label that a loss leaves out."""
    writes: bool = False
    """A repeated index would leave the result to chance."""


@dataclass
class Probe:
    """What one call did. Its objects are again as they were before it."""

    tensors: dict[str, Tensor]
    named: dict[str, Any] = field(default_factory=dict)
    result: Any = None
    reads: Reads = field(default_factory=dict)
    writes: list[Write] = field(default_factory=list)
    used: set[str] = field(default_factory=set)
    mutated: set[str] = field(default_factory=set)
    operators: list[tuple[str, str, str]] = field(default_factory=list)
    """Each with its floats, and with all its other operands."""
    indexing: dict[str, Indexing] = field(default_factory=dict)
    choices: list[tuple[Tensor, int]] = field(default_factory=list)
    """The indices from each `topk`, and its count of candidates."""
    steering: set[int] = field(default_factory=set)
    """The places in `choices` of those that were used."""

    @property
    def needs_values(self) -> bool:
        """Whether the values in its tensors may decide what code runs."""
        return any(name in _NEEDS_VALUES for name, _, _ in self.operators)

    @property
    def computation(self) -> object:
        """The same for two calls that compute the same function."""
        if self.needs_values:
            return {(name, floats) for name, floats, _ in self.operators}
        return self.operators


def probe(
    call: RegionCall,
    tensors: Mapping[str, Tensor],
    listing: Listing | None = None,
    change: Callable[[dict[str, Any]], None] = lambda named: None,
) -> Probe:
    """`tensors` replace some of the call's, and all keep their values. Raises `Unfit`.

    `change` may alter the copied arguments first.
    """
    given = call.parts.tensors | dict(tensors)
    if any(tensor.is_meta for tensor in given.values()):  # Indices may still have values.
        given = {path: tensor.to("meta") for path, tensor in given.items()}
    own = {path: _own(tensor, path in call.need_gradients) for path, tensor in given.items()}
    found, objects = Probe(own), list[Any]()
    device = max(own.values(), key=Tensor.numel).device if own else torch.device("cpu")

    def convert(value: Any) -> Any:
        if isinstance(value, torch.device | torch.dtype):
            return device if device.type != "cuda" and isinstance(value, torch.device) else value
        objects.append(TRACKING[type(value)]() if type(value) in TRACKING else value)
        return objects[-1]

    found.named = rebuild(call.parts.skeleton, own, convert)
    change(found.named)
    arguments = inspect.BoundArguments(call.signature, dict(found.named))
    args, kwargs = positions_and_keywords(call, arguments)
    target = found.named[TARGET]
    function = type(target).forward.__get__(target) if call.is_module else target
    before, operators = [contents(thing) for thing in objects], _Operators(found)
    try:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(bool(call.need_gradients)))
            stack.enter_context(nullcontext() if device.type == "cuda" else Redirect(device.type))
            if call.autocast and device.type != "meta":
                stack.enter_context(torch.autocast(device.type, call.autocast))
            for mode in (CheckedOperands(), operators, _Functions(found, listing)):  # type: ignore[no-untyped-call]
                stack.enter_context(mode)
            assigned = stack.enter_context(noting_attributes(objects, found.reads))
            stack.enter_context(listing.following(own) if listing else nullcontext())
            found.result = function(*args, **kwargs)
    except Unfit:
        raise
    except Unsupported as error:
        raise Unfit(f"it calls what cannot be put into a task: {error}") from error
    except Exception as error:
        raise Unfit(f"it fails when it is called again: {summary(error)[:300]}") from error
    finally:
        for tensor, saved in operators.saved.values():
            flat(tensor.data).copy_(flat(saved))
    for path in found.used:  # Batch norm does not declare that it writes its statistics.
        if (
            _is_copied(own[path])
            and not own[path].is_meta
            and not same_bytes(own[path], given[path])
        ):
            found.mutated.add(path)
    for thing, was in zip(objects, before, strict=True):
        found.writes += undo(thing, was, assigned[id(thing)])
    return found


def positions_and_keywords(
    call: RegionCall, bound: inspect.BoundArguments
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments, passed as the call passed them."""
    args = bound.args
    by_name = zip(list(call.signature.parameters), args, strict=False)
    return list(args[: call.by_position]), dict(list(by_name)[call.by_position :]) | bound.kwargs


def _is_copied(tensor: Tensor) -> bool:
    """By its span, since a copy keeps the gaps of a slice."""
    return tensor.layout == torch.strided and flat(tensor).numel() <= _MOST_COPIED


def _own(tensor: Tensor, needs_gradient: bool) -> Tensor:
    if type(tensor) is not Tensor or tensor.layout != torch.strided:
        return tensor
    own = copy_of(tensor) if _is_copied(tensor) else tensor.data
    return own.requires_grad_(needs_gradient)


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tracked):
        value.is_read_whole = True
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def memory_of(tensor: Tensor) -> int:
    """The same for all views of a tensor, with values or without."""
    with torch._C.DisableTorchFunction():
        return int(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else 0


class _Functions(TorchFunctionMode):
    """Sees every use of a tensor, also of its shape or dtype alone."""

    def __init__(self, found: Probe, listing: Listing | None) -> None:
        super().__init__()
        self._found, self._listing = found, listing
        self._paths = {id(tensor): path for path, tensor in found.tensors.items()}
        self._known = set(map(memory_of, found.tensors.values()))

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        found = self._found
        for tensor in _tensors([args, kwargs]):
            if memory_of(tensor) not in self._known:
                raise Unfit("it uses a tensor that is in none of its arguments or attributes")
            if id(tensor) in self._paths:
                found.used.add(self._paths[id(tensor)])
            found.steering |= {at for at, (one, _) in enumerate(found.choices) if one is tensor}
        result = func(*args, **(kwargs or {}))
        self._known.update(map(memory_of, made := _tensors(result)))
        if func is Tensor.tolist:  # On the CPU it calls no operator.
            found.operators.append(("tolist", "", ""))
        if self._listing and func in (Tensor.__bool__, Tensor.item, Tensor.tolist, torch.equal):
            self._listing.note_value()
        if made and self._listing:
            self._listing.note_work()
        if func in (torch.topk, Tensor.topk):
            named = dict(zip(("input", "k", "dim"), args, strict=False)) | (kwargs or {})
            found.choices.append((result[1], named["input"].shape[named.get("dim", -1)]))
        return result


class _Operators(TorchDispatchMode):
    def __init__(self, found: Probe) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._found = found
        self.saved: dict[str, tuple[Tensor, Tensor]] = {}
        """The app's own tensors that were written, each with its earlier values."""
        self._holders: dict[int, list[str]] = defaultdict(list)
        self._integers: dict[int, tuple[set[str], Tensor]] = {}
        """The inputs that integers come from. Holding them keeps their memory from being reused."""
        for path, tensor in found.tensors.items():
            self._holders[memory_of(tensor)].append(path)
            if not tensor.is_floating_point():
                self._integers.setdefault(memory_of(tensor), (set(), tensor))[0].add(path)
        small = {p: t for p, t in found.tensors.items() if t.numel() and not t.is_meta}
        self._largest = {p: int(t.max()) for p, t in small.items() if _is_index(t)}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, schema = name_of(func), func._schema.arguments
        named = dict(zip((one.name for one in schema), args, strict=False)) | (kwargs or {})
        chance = {one.name: one.default_value for one in schema} | named
        is_idle = chance.get("dropout_p") == 0 or chance.get("train") is False
        if torch.Tag.nondeterministic_seeded in func.tags and not is_idle:
            raise Unfit(
                f"it draws random numbers, in `{name}`, and no kernel would draw the same. With "
                "dropout, set its probability to 0 or put the model in eval mode"
            )
        for one in schema:
            if one.alias_info and one.alias_info.is_write:
                self._note_write(_tensors(named.get(one.name)))
        self._note_indexing(name, args)
        result = func(*args, **(kwargs or {}))
        leaves = tree_leaves(list(named.values()))
        others = [tuple(one.shape) if isinstance(one, Tensor) else one for one in leaves]
        floats = [one for one in others if isinstance(one, float)]
        self._found.operators.append((name, repr(floats), repr(others)))
        is_pointwise = torch.Tag.pointwise in func.tags
        if is_pointwise or only_moves(name) or name == "sort":
            sources = self._origins(args if is_pointwise else args[:1])
            for tensor in _tensors(result)[:1] if sources else ():
                self._integers.update(
                    {memory_of(tensor): (sources, tensor)} if _is_index(tensor) else {}
                )
        return result

    def _origins(self, value: Any) -> set[str]:
        marks = (self._integers.get(memory_of(t)) for t in _tensors(value) if _is_index(t))
        return {path for mark in marks if mark for path in mark[0]}

    def _note_write(self, written: list[Tensor]) -> None:
        for tensor in written:
            sharing = self._holders.get(memory_of(tensor), ())
            for path in (p for p in sharing if overlap(self._found.tensors[p], tensor)):
                self._found.mutated.add(path)
                if not _is_copied(held := self._found.tensors[path]):
                    self.saved.setdefault(path, (held, copy_of(held)))

    def _note_indexing(self, name: str, args: Any) -> None:
        for indices, _, most in operand_ranges(name, args):
            is_loss = name.startswith("nll_loss")
            for path in self._origins(args[1] if is_loss else indices):
                seen = self._found.indexing.setdefault(path, Indexing(int(most) + 1))
                seen.limit, seen.ignored = (
                    min(seen.limit, int(most) + 1),
                    args[4] if is_loss else None,
                )
                seen.writes |= any(word in name for word in ("put", "copy", "scatter"))
                if path in self._largest and indices.numel():
                    seen.reach = max(seen.reach, int(indices.max()) - self._largest[path])
                elif indices.is_meta and self._found.tensors[path].numel() == 1:  # A counter.
                    seen.reach = max(seen.reach, indices.numel() - 1)


def _is_index(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.int32)


def overlap(one: Tensor, other: Tensor) -> bool:
    """Whether their spans in memory meet."""
    ends = [(t.storage_offset() * t.itemsize, flat(t).nbytes) for t in (one, other)]
    (first, length), (second, _) = sorted(ends)
    is_shared = memory_of(one) == memory_of(other) and real_device(one) == real_device(other)
    return is_shared and second < first + length
