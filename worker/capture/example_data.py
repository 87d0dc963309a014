"""The values that an example's tensors held: packed for a task folder, and put back into a call."""

import base64
import functools
import json
import math
import zlib
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from flopsmith.protocol.codec import decode, encode
from flopsmith.protocol.recording import DATA_FILE, StoredData, TensorData
from flopsmith.worker.tensors import Arguments, describe, dtype_name, raw_bytes, sample, tensors_in

_MOST_WHOLE_FLOATS = 2**16
_MOST_PACKED_BYTES = 2**20
_SAMPLE = 2**14
_FREQUENT = 0.05
_QUANTILES = 129


ExampleData = dict[str, list[TensorData | None]]
"""By `example_call`, for each tensor in the order of `tensors_in`. None leaves it as drawn."""


def pack(tensor: Tensor, marks: Iterable[int], may_be_whole: bool) -> TensorData | None:
    """None if it takes too much room even so. `tensor` is not broadcast."""
    elements, is_pattern, specials, quantiles = tensor, True, list[float](), list[float]()
    if tensor.is_floating_point():
        some = sample(tensor, 0, _SAMPLE).float().cpu()
        is_pattern = len(some.nan_to_num().unique()) == 2 < len(some)
        if tensor.numel() > (_MOST_WHOLE_FLOATS if may_be_whole else _QUANTILES):
            elements, specials, quantiles = _sketch(tensor.float(), some)
    compressor, packed = zlib.compressobj(1), b""
    for chunk in raw_bytes(elements.contiguous()).split(_MOST_PACKED_BYTES):
        packed += compressor.compress(chunk.cpu().numpy().tobytes())
        if len(packed) > _MOST_PACKED_BYTES:
            return None
    return TensorData(
        dtype_name(tensor.dtype),
        tuple(tensor.shape),
        base64.b64encode(packed + compressor.flush()).decode(),
        is_pattern,
        tuple(sorted(set(marks))),
        tuple(map(repr, specials)),
        tuple(quantiles),
    )


def put_into(arguments: Arguments, data: Sequence[TensorData | None], patterns_only: bool) -> None:
    """Where a tensor is smaller than the example's, it gets a part of the rows and columns."""
    tensors = [unbroadcast(tensor) for tensor in tensors_in(arguments)]
    if len(tensors) != len(data):
        raise ValueError(f"the call has {len(tensors)} tensors, and {DATA_FILE} has {len(data)}")
    marked = _marked(data)
    for tensor, kept in zip(tensors, data, strict=True):
        if kept is None or not tensor.numel() or (patterns_only and not kept.is_pattern):
            continue
        is_alike = (kept.dtype, len(kept.shape)) == (dtype_name(tensor.dtype), tensor.dim())
        if not is_alike or any(now > was for now, was in zip(tensor.shape, kept.shape)):  # noqa: B905
            raise ValueError(
                f"the call has {describe(tensor)} for {kept.dtype}{list(kept.shape)} in {DATA_FILE}"
            )
        sizes = zip(kept.shape, tensor.shape, strict=True)
        picks = tuple(_picks(was, now, marked.get(was, set())) for was, now in sizes)
        tensor.copy_(_values(kept, _elements(kept, picks)))


def least_sizes(data: Sequence[TensorData | None]) -> dict[int, int]:
    """How far an axis of each size may shrink, so that its marks stay and indices stay valid."""
    least = {size: min(size, len(marked)) for size, marked in _marked(data).items()}
    for kept in data:
        if kept and kept.dtype in ("int16", "int32", "int64") and math.prod(kept.shape):
            values = _values(kept, _elements(kept, (None,) * len(kept.shape))).long()
            # A value beyond every axis is a sentinel, or no index at all.
            high = int(values.where(values <= max(least, default=0), 0).max())
            targets = [size for size in least if size >= high]
            for size in [size for size in targets if size not in kept.shape] or targets:
                least[size] = min(size, max(least[size], high + 1))
    return least


def unbroadcast(tensor: Tensor) -> Tensor:
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.as_strided([n if stride else min(n, 1) for n, stride in sizes], tensor.stride())


def data_as_text(data: Mapping[str, Sequence[TensorData | None]]) -> str:
    tensors = list(dict.fromkeys(kept for call in data.values() for kept in call))
    calls = {name: [tensors.index(kept) for kept in call] for name, call in data.items()}
    return json.dumps(encode(StoredData(calls, tensors)))


def data_from_text(text: str) -> ExampleData:
    stored = decode(StoredData, json.loads(text))
    return {name: [stored.tensors[at] for at in call] for name, call in stored.calls.items()}


def _sketch(values: Tensor, some: Tensor) -> tuple[Tensor, list[float], list[float]]:
    """Non-finite values, zeros, the extremes and frequent values keep their places."""
    distinct, counts = some[some.isfinite()].unique(return_counts=True)
    frequent = distinct[counts >= _FREQUENT * len(some)].tolist()
    extremes = map(float, values.nan_to_num(0, 0, 0).aminmax())
    specials = [math.nan, *dict.fromkeys([math.inf, -math.inf, 0.0, *extremes, *frequent])]
    codes = values.isnan().to(torch.uint8)
    for code, value in enumerate(specials[1:], start=2):
        codes.masked_fill_(values == value, code)
    ordinary = some[some.isfinite() & ~torch.isin(some, torch.tensor(specials, device="cpu"))]
    steps = torch.linspace(0, 1, _QUANTILES, device="cpu")
    return codes, specials, ordinary.quantile(steps).tolist() if len(ordinary) else []


def _marked(data: Sequence[TensorData | None]) -> dict[int, set[int]]:
    """By the size of an axis, since axes of one size shrink together."""
    marked: dict[int, set[int]] = {}
    for kept in filter(None, data):
        places = np.unravel_index(np.array(kept.marks, int), kept.shape or (1,))
        for size, along in zip(kept.shape, places, strict=False):
            marked.setdefault(size, {0, size - 1}).update(along.tolist())
    return marked


def _picks(size: int, count: int, marked: set[int]) -> tuple[int, ...] | None:
    """`count` places along an axis: the marked ones, and others spread evenly. None for all."""
    if count == size:
        return None
    spread = sorted({at * size // count for at in range(count)} - marked)
    others = np.linspace(0, len(spread) - 1, max(count - len(marked), 0)).astype(int).tolist()
    return tuple(sorted([*marked, *(spread[at] for at in others)])[:count])


@functools.lru_cache(maxsize=16)
def _elements(kept: TensorData, picks: tuple[tuple[int, ...] | None, ...]) -> Tensor:
    """As bytes, along one more axis."""
    data = np.frombuffer(zlib.decompress(base64.b64decode(kept.packed)), np.uint8)
    data = data.reshape(*kept.shape, -1)
    for axis, places in enumerate(picks):
        data = data if places is None else data.take(places, axis)
    return torch.from_numpy(data.copy())


def _values(kept: TensorData, elements: Tensor) -> Tensor:
    if not kept.specials:
        return elements.view(getattr(torch, kept.dtype))[..., 0]
    codes = elements[..., 0].int()
    values = torch.tensor([0.0, *map(float, kept.specials)])[codes]
    if not kept.quantiles:
        return values
    quantiles, shares = torch.tensor(kept.quantiles), torch.rand(codes.shape) * (_QUANTILES - 1)
    below = shares.int().clamp(max=_QUANTILES - 2)
    return values.where(codes > 0, quantiles[below].lerp(quantiles[below + 1], shares - below))
