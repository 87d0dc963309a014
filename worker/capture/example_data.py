"""The values in an example's tensors: what is remarkable in them, and how they are stored."""

import base64
import functools
import json
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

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
_SENTINELS = (-1, -2, -100)
_OUTLIER = 50
"""Times the mean magnitude."""

Traits = dict[str, int | None]
"""Each with the flat position of an element that shows it, where one element can."""
_Findings = Iterator[tuple[str, Tensor | bool]]
"""A trait, and where it holds: by element, by row (one column), or for the whole tensor."""
ExampleData = dict[str, list[TensorData | None]]
"""By `example_call`, for each tensor in the order of `tensors_in`. None leaves it as drawn."""


def pack(tensor: Tensor, marks: Iterable[int], may_be_whole: bool) -> TensorData | None:
    """Compresses a tensor that is not broadcast. None if it takes too much room even so."""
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
    """Copies stored values into a call. A smaller tensor gets a part of the rows and columns."""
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
    """Codes for the places of special and frequent values; those values; the others' quantiles."""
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
    """The places to keep, by the size of an axis: axes of one size shrink together."""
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
    """The picked elements, with their bytes along one more axis."""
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


def traits_of(tensor: Tensor) -> Traits:
    """Names what is remarkable in the values, to find the calls that bring something new."""
    if not tensor.numel():
        return {}
    width = tensor.shape[-1] if tensor.dim() else 1
    if tensor.is_floating_point():
        findings = _of_floats(tensor.float().reshape(-1, width), torch.finfo(tensor.dtype).tiny)
    elif tensor.dtype == torch.bool:
        findings = _of_places("false", ~tensor.reshape(-1, width))
    else:
        findings = _of_integers(tensor.long().reshape(-1, width), tensor.element_size() == 1)
    traits: Traits = {}
    for trait, where in findings:
        if where is True:
            traits[trait] = None
        elif where is not False and where.any():
            traits[trait] = int(where.view(torch.uint8).argmax()) * (width // where.shape[1])
    return traits


def scalar_trait(value: float) -> str:
    if value in (0, 1, -1) or not math.isfinite(value):
        return repr(value)
    return f"{'-' * (value < 0)}about 1e{round(math.log10(abs(value)) / 2) * 2}"


def _of_floats(rows: Tensor, least_normal: float) -> _Findings:
    low, high = float(rows.min()), float(rows.max())
    yield from _of_places("0", rows == 0)
    if not math.isfinite(high - low):
        yield from _of_places("nan", rows.isnan())
        yield from _of_places("inf", rows.isposinf())
        yield from _of_places("-inf", rows.isneginf())
        rows = rows.nan_to_num(0, 0, 0)
        low, high = float(rows.min()), float(rows.max())
    if low < -_OUTLIER * max(high, 1):  # As -1e9 is, among scores or among zeros.
        yield from _of_places("a mask value", rows < low / 2)
    sizes, peaks = rows.abs(), rows.amax(1, keepdim=True)
    yield f"size {scalar_trait(max(-low, high))}", True
    yield f"signs {low < 0, high > 0}", True
    yield "a small spread", high - low < max(-low, high) / 10
    yield "an outlier", sizes > _OUTLIER * sizes.mean()
    yield "a subnormal", (sizes < least_normal) & (sizes > 0)
    yield "a constant row", peaks == rows.amin(1, keepdim=True)
    yield "a tied maximum", (rows == peaks) & ((rows == peaks).sum(1, keepdim=True) > 1)
    yield "whole numbers", torch.equal(rows, rows.round())
    yield f"ascending {bool((rows[:, 1:] >= rows[:, :-1]).all())}", True


def _of_integers(rows: Tensor, is_narrow: bool) -> _Findings:
    low, high = int(rows.min()), int(rows.max())
    yield from _of_places("negative", rows < 0)
    yield from _of_places("0", rows == 0)
    yield f"lowest {low if low in _SENTINELS else scalar_trait(low)}", rows == low
    yield f"highest of {high.bit_length()} bits", rows == high
    yield "a constant row", rows.amax(1, keepdim=True) == rows.amin(1, keepdim=True)
    if is_narrow:  # Masks and quantised data, in which order and repeats mean nothing.
        return
    values = rows.flatten()
    steps = values.diff()
    yield f"order {bool((steps >= 0).all()), bool((steps <= 0).all())}", True
    yield "consecutive", bool((steps == 1).all())
    indices, counts = values[values >= 0].unique(return_counts=True)
    yield f"distinct {bool((counts == 1).all())}", True
    if len(indices) and counts.max() > 1:
        first, second = (values == indices[counts.argmax()]).nonzero()[:2, 0]
        positions = torch.arange(len(values), device=values.device).view(rows.shape)
        yield "a duplicate", positions == first
        yield "its twin", positions == second


def _of_places(what: str, places: Tensor) -> _Findings:
    """The traits of where a value stands: as padding, in holes or in whole rows."""
    if not places.any():
        yield f"no {what}", True
        return
    whole = places.all(1, keepdim=True)
    partial = places & ~whole
    yield what, places
    yield f"all {what}", bool(whole.all())
    yield f"a row of {what}", whole
    yield f"a row without {what}", ~places.any(1, keepdim=True)
    yield f"a column of {what}", bool(places.all(0).any())
    yield f"{what} at the start of a row", partial[:, :1]
    yield f"{what} at the end of a row", partial[:, -1:]
    yield f"{what} inside a row", (places[:, 1:] != places[:, :-1]).sum(1, keepdim=True) > 1
