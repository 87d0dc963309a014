"""Numbers an example's calls, keeps those that are most worth a check, and lists all the others."""

import functools
import inspect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map

from flopsmith.protocol.calls import Site
from flopsmith.protocol.recording import (
    NEW_LAYOUT,
    NEW_VALUES,
    NOTHING_NEW,
    Behaviour,
    RecordedCall,
    SkippedCall,
    TensorData,
)
from flopsmith.worker.arena import outline
from flopsmith.worker.capture.example_data import Traits, pack, scalar_trait, traits_of, unbroadcast
from flopsmith.worker.capture.specs import CallDescriber, LiveCall
from flopsmith.worker.runtime.calls import flatten, names_in
from flopsmith.worker.tensors import (
    address,
    describe,
    dimension_order,
    flat,
    raw_bytes,
    same_bytes,
    span,
    tensors_in,
)

_MOST_CALLS = (32, 48, 48, 24)
_MOST_BYTES = (12 * 2**20, 10 * 2**20, 8 * 2**20, 2 * 2**20)
"""By rank, so that a late call with a sentinel finds room after any number of ordinary ones."""
_MOST_SIGNATURES = 256
_LONGEST_TEXT = 300
_CHECKSUM_WORDS = 2**20


class Observed(NamedTuple):
    """What the recorder saw of a call that has returned."""

    result: Any
    seconds: float
    launches: bool
    is_idle: bool
    is_random: bool
    caveats: Sequence[str]


class CallLog:
    """All calls of one example."""

    def __init__(self, example: Path) -> None:
        """`example` is the file whose lines make the calls."""
        self.calls: list[RecordedCall] = []
        self.tensors: dict[str, TensorData | None] = {}
        """Of the calls that are kept, by checksum."""
        self.values: dict[str, list[int | float]] = {}
        self.count = 0
        self.undescribed: str | None = None
        """Why the first call that could not be described could not."""
        self._example = str(example)
        self._skipped: dict[tuple[str, str, str], list[Site]] = {}
        self._identical: dict[str, list[Site]] = {}
        self._first_at: dict[str, int] = {}
        self._traits: dict[str, Traits] = {}
        self._seen: set[tuple[str, str]] = set()
        self._bytes = 0

    @property
    def skipped(self) -> list[SkippedCall]:
        return [SkippedCall(*key, sites) for key, sites in self._skipped.items()]

    def next_site(self) -> Site:
        self.count += 1
        frame = inspect.currentframe()
        while frame and frame.f_code.co_filename != self._example:
            frame = frame.f_back
        return self.count, frame.f_lineno if frame else None

    def skip(self, site: Site, name: str, call: LiveCall, reason: str) -> list[Site]:
        """Lists a call without reading its tensors. Returns the sites of all calls like it."""
        key = name, _description(name, call), reason
        if key not in self._skipped and len(self._skipped) >= _MOST_SIGNATURES:
            key = name, f"{name}(...)", reason
        self._skipped.setdefault(key, []).append(site)
        return self._skipped[key]

    def cannot_describe(self, site: Site, name: str, call: LiveCall, error: TypeError) -> None:
        self.undescribed = self.undescribed or f"`{name}`: {error}"
        self.skip(site, name, call, str(error))

    def add(
        self, site: Site, name: str, call: LiveCall, before: dict[int, Tensor], seen: Observed
    ) -> None:
        """`before` has a copy of each tensor from before the call, by its id."""
        tensors = _named_tensors(flatten({"function": name, **call}))
        if any(tensor.is_complex() for _, tensor in tensors):
            raise TypeError("complex tensors are not supported")
        behaviour = _behaviour(call, tensors, before, seen)
        wanted = [key for key, value in (call["args"] | call["kwargs"]).items() if _learns(value)]
        learnable = [key for key, weight in call.get("weights", {}).items() if _learns(weight)]
        wrt = (*wanted, *learnable) if wanted and _learns(seen.result) else ()
        mode = repr([name, wrt, behaviour, _learns(seen.result)])
        layout = mode + repr(outline(call))
        copies = [unbroadcast(before[id(tensor)]) for _, tensor in tensors]
        checksums = [_checksum(copy) for copy in copies]
        if (identity := layout + repr(checksums)) not in self._identical:
            by_checksum = dict(zip(checksums, copies, strict=True))
            self._traits |= {
                k: traits_of(v) for k, v in by_checksum.items() if k not in self._traits
            }
            traits = self._call_traits(call, tensors, checksums)
            rank = self._rank(name, call, mode, layout, traits)
            is_full = sum(kept.rank == rank for kept in self.calls) >= _MOST_CALLS[rank]
            if is_full or self._bytes > _MOST_BYTES[rank]:
                self._identical[identity] = self.skip(site, name, call, _why_not_kept(rank))
            else:
                describer = CallDescriber(call, before)
                kept = RecordedCall(
                    describer.spec(name, seen.is_random, wrt),
                    describer.shape,
                    self._identical.setdefault(identity, [site]),
                    _description(name, call),
                    behaviour,
                    rank,
                    seen.seconds,
                    sum(tensor.numel() for _, tensor in describer.inputs),
                    learnable,
                    describer.without_zero,
                    [(key, sum_) for (key, _), sum_ in zip(tensors, checksums, strict=True)],
                    has_graph=_learns(seen.result),
                )
                self._first_at.setdefault(layout, len(self.calls))
                self._keep(kept, describer.values, by_checksum)
        else:
            self._identical[identity].append(site)
        # Weights ask for gradients in inference too, so for them alone it takes a backward pass.
        for output in (tensor for tensor in tensors_in(seen.result) if tensor.requires_grad):
            output.register_hook(lambda _: self._note_backward(layout, (*wanted, *learnable)))

    def _note_backward(self, layout: str, wrt: tuple[str, ...]) -> None:
        if (at := self._first_at.get(layout)) is not None:
            spec = replace(self.calls[at].spec, wrt=wrt)
            self.calls[at] = replace(self.calls[at], spec=spec, ran_backward=True)

    def _keep(
        self, call: RecordedCall, values: dict[str, list[int | float]], copies: dict[str, Tensor]
    ) -> None:
        self.calls.append(call)
        self.values |= values
        self._bytes += len(repr([call, values]))
        for checksum, copy in sorted(copies.items(), key=lambda pair: pair[1].numel()):
            room = _MOST_BYTES[call.rank] - self._bytes
            if checksum not in self.tensors:
                marks = (at for at in self._traits[checksum].values() if at is not None)
                data = pack(copy, marks, may_be_whole=room > _MOST_BYTES[call.rank] / 2)
                self.tensors[checksum] = data if data and len(data.packed) < room else None
                self._bytes += len(repr(self.tensors[checksum]))

    def _call_traits(
        self, call: LiveCall, tensors: list[tuple[str, Tensor]], checksums: list[str]
    ) -> set[str]:
        sizes = {size for _, tensor in tensors for size in tensor.shape}
        traits = {
            f"{keystr(path)}: {scalar_trait(leaf)}"
            for path, leaf in tree_leaves_with_path(call)
            if type(leaf) in (int, float)
        }
        for at, (_, tensor) in enumerate(tensors):
            traits |= {f"{at}: {trait}" for trait in self._traits[checksums[at]]}
            traits |= {f"{at}.{axis}: size {n}" for axis, n in enumerate(tensor.shape) if n < 2}
            if tensor.numel() and tensor.dtype in (torch.int32, torch.int64):
                high = int(tensor.max())  # The last index, a full length, or one past every axis.
                traits.add(
                    f"{at}: ends {high + 1 in sizes, high in sizes, high > max(sizes | {0})}"
                )
        return traits

    def _rank(self, name: str, call: LiveCall, mode: str, layout: str, traits: set[str]) -> int:
        """From `NEW_TRAIT` to `NEW_VALUES`, by what it has that no earlier call had."""
        signature = mode + repr(tree_map(_without_sizes, call))
        scale = sum(tensor.numel() for tensor in tensors_in(call)).bit_length()
        news = [
            {(name, trait) for trait in traits},
            {(signature, trait) for trait in (*traits, f"2^{scale} elements")},
            {(layout, "")},
        ]
        rank = next((rank for rank, new in enumerate(news) if new - self._seen), NEW_VALUES)
        self._seen.update(*news)
        return rank


def _why_not_kept(rank: int) -> str:
    if rank == NEW_VALUES:
        return NOTHING_NEW
    new = "sizes or numbers" if rank == NEW_LAYOUT else "signatures or kinds of value"
    room = f"{_MOST_CALLS[rank]} calls and {_MOST_BYTES[rank] >> 20} MB"
    return f"the recording has room for {room} with new {new}"


def _behaviour(
    call: LiveCall, tensors: list[tuple[str, Tensor]], before: dict[int, Tensor], seen: Observed
) -> Behaviour:
    changed = [tensor for _, tensor in tensors if not same_bytes(tensor, before[id(tensor)])]
    same = _same_tensors(call["args"] | call["kwargs"], changed)
    apart = [(name, tensor) for name, tensor in tensors if name not in same]
    has_effect = bool(changed or tensors_in(seen.result))
    is_empty = seen.is_idle or not tensors[0][1].numel()
    caveats = [*seen.caveats, *_caveats(apart, changed)]
    return Behaviour(seen.launches, has_effect, is_empty, same, caveats)


def _named_tensors(arguments: tuple[Any, ...]) -> list[tuple[str, Tensor]]:
    named = zip([*names_in(arguments), "the constructor's tensor"], arguments, strict=True)
    return [(name, tensor) for name, value in named for tensor in tensors_in(value)]


def _same_tensors(arguments: LiveCall, changed: list[Tensor]) -> dict[str, str]:
    """Each changed argument that is an earlier one over again, with the name of that one."""
    first: dict[tuple[int, str], str] = {}
    written = (k for k, value in arguments.items() if any(value is tensor for tensor in changed))
    earlier = {
        name: first.setdefault((arguments[name].data_ptr(), describe(arguments[name])), name)
        for name in written
    }
    return {name: other for name, other in earlier.items() if name != other}


def _caveats(tensors: list[tuple[str, Tensor]], changed: list[Tensor]) -> Iterator[str]:
    """What a check cannot repeat, since each of its tensors gets new memory."""
    for (name, tensor), (other_name, other) in itertools.combinations(tensors, 2):
        is_written = any(written is tensor or written is other for written in changed)
        if is_written and address(tensor) == address(other) and _overlap(tensor, other):
            yield f"`{name}` and `{other_name}` share memory in the example, and not in the check"
    if shifted := [name for name, tensor in tensors if tensor.numel() and tensor.data_ptr() % 16]:
        yield f"`{shifted[0]}` is aligned to 16 bytes in the check, and not in the example"


def _overlap(one: Tensor, other: Tensor) -> bool:
    ends = (t.data_ptr() + span(t.shape, t.stride()) * t.element_size() for t in (one, other))
    return max(one.data_ptr(), other.data_ptr()) < min(ends)


def _checksum(tensor: Tensor) -> str:
    """Computed on the tensor's device, as an example may pass a large one thousands of times."""
    words = flat(tensor).view(torch.int32) if tensor.element_size() >= 4 else raw_bytes(tensor)
    weights = _weights(tensor.device)
    sums = [(chunk * weights[: len(chunk)]).sum() for chunk in words.split(_CHECKSUM_WORDS)]
    return f"{describe(tensor)} {hash(tuple(torch.stack(sums).tolist())):x}"


@functools.cache
def _weights(device: torch.device) -> Tensor:
    seeded = torch.Generator().manual_seed(0)
    return torch.randint(2**62, (_CHECKSUM_WORDS,), generator=seeded, device="cpu").to(device)


def _without_sizes(value: Any) -> Any:
    if isinstance(value, Tensor):
        order = dimension_order(value.shape, value.stride())
        return value.dtype, order, value.is_contiguous(), [not step for step in value.stride()]
    return type(value) if type(value) in (int, float) else value


def _learns(value: Any) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(value))


def _description(name: str, call: LiveCall) -> str:
    given = [f"{key}: {_shown(value)}" for key, value in call["args"].items()]
    given += [f"{key}={_shown(value)}" for key, value in call["kwargs"].items()]
    text = ", ".join(given)
    return f"{name}({text[:_LONGEST_TEXT]}{'...' * (len(text) > _LONGEST_TEXT)})"


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_shown, value))})"
    if isinstance(value, Tensor) and value.layout != torch.strided:
        return str(value.layout)
    is_plain = isinstance(value, Tensor | int | float | str | torch.dtype | None)
    return describe(value) if is_plain else type(value).__name__
