"""Writes how a task draws each input: with the real tensor's statistics, and valid."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flopsmith.worker.model.region_axes import Layouts, Size, is_mask
from flopsmith.worker.model.region_probe import Indexing, Probe
from flopsmith.worker.model.region_support import as_text
from flopsmith.worker.tensors import sample

_SAMPLES = 2**16
_QUANTILES = 9
_MOST_RECORDED_CHARS = 60_000
_MOST_RECORDED_INTEGERS = 4096
_MOST_SHOWN = 8
_MOST_HEADS = 256
_TELLING_POSITIVES, _TELLING_NEGATIVES = 1024, 12
"""Fewer values may have one sign in this call, and not in the next, as cosines do."""
_USUAL_STD = 0.02


@dataclass(frozen=True)
class Draw:
    function: str
    """Of `region_support`."""
    arguments: tuple[object, ...]
    """After the shape and the dtype, as source."""
    domain: object = None
    recorded: str = ""
    """The real values, for the timed shape."""
    remark: str = ""
    """About those."""
    is_spread: bool = False


def draw_of(path: str, is_weight: bool, layouts: Layouts, real: Probe, usual: Probe | None) -> Draw:
    """`real` is the call at its own sizes, and `usual` at the checks'."""
    tensor = layouts.tensors[path]
    tensor = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    if not is_weight and path not in real.indexing and is_mask(path, tensor):
        draw = _of_mask(tensor)
        return (
            replace(draw, arguments=("empty_rows=True",)) if path in layouts.may_be_empty else draw
        )
    if tensor.is_floating_point():
        is_short = is_weight and 0 < tensor.numel() == max(tensor.shape, default=1) <= _MOST_HEADS
        return replace(_of_floats(tensor, is_weight), is_spread=is_short)
    draw = _of_integers(path, tensor, layouts, real.indexing.get(path), usual)
    if tensor.is_meta or not 0 < tensor.numel() <= _MOST_RECORDED_INTEGERS or is_weight:
        return draw
    shown = f"it is {tensor.tolist()}" if tensor.numel() <= _MOST_SHOWN else ""
    return replace(draw, recorded=as_text(tensor), remark=shown)


def _of_floats(tensor: Tensor, is_weight: bool) -> Draw:
    if tensor.is_meta or not tensor.numel():
        is_gain = is_weight and tensor.dim() == 1
        return Draw(
            *(
                ("between", (0.5, 1.5))
                if is_gain
                else ("normal", (0, _USUAL_STD if is_weight else 1))
            )
        )
    values = sample(tensor, 0, _SAMPLES).float()
    # A cache is zeros beyond what is filled, and a fresh bias is all zeros.
    values = values[values.isfinite() & (values != 0)]
    if not len(values):
        return Draw("normal", (0, _USUAL_STD if is_weight else 1))
    low, high = float(values.min()), float(values.max())
    if low < 0 < high:
        mean, std = float(values.mean()), float(values.std())
        return Draw("normal", (_rough(mean) if abs(mean) > std / 4 else 0, _rough(std)))
    is_chance = is_weight or len(values) < (_TELLING_POSITIVES if low > 0 else _TELLING_NEGATIVES)
    domain = None if is_chance else (0, None) if low > 0 else (None, 0)
    if low == high:  # A weight of ones would hide a kernel that ignores it.
        return Draw("between", tuple(sorted((_rough(low / 2), _rough(1.5 * low)))), domain)
    marks = torch.linspace(0, 1, _QUANTILES, device="cpu")
    return Draw("between", tuple(map(_rough, values.cpu().quantile(marks).tolist())), domain)


def _of_mask(tensor: Tensor) -> Draw:
    if tensor.is_meta:
        ends = (0, torch.finfo(tensor.dtype).min) if tensor.is_floating_point() else ()
        return Draw("mask", ends, "fixed")
    is_added = tensor.is_floating_point() and float(tensor.max()) <= 0
    off = float(tensor.min()) or torch.finfo(tensor.dtype).min if is_added else 0
    kept = (tensor == 0) if is_added else (tensor != 0)
    remark = f"{int(kept.sum())} of its {kept.numel()} elements let through"
    if bool(kept.all()):
        remark = "it lets all through"
    elif kept.dim() > 1 and kept.shape[-2] > 1 and torch.equal(kept, torch.ones_like(kept).tril()):
        remark = "it lets the lower triangle through"
    elif not bool((kept[..., 1:] > kept[..., :-1]).any()):
        remark += ", the first ones of each row"
    text = as_text(tensor)
    values = (0, 'float("-inf")' if off == -torch.inf else off) if is_added else ()
    fits = len(text) <= _MOST_RECORDED_CHARS
    return Draw("mask", values, "fixed", text * fits, remark * fits)


def _of_integers(
    path: str, tensor: Tensor, layouts: Layouts, seen: Indexing | None, usual: Probe | None
) -> Draw:
    has_values = bool(tensor.numel()) and not tensor.is_meta
    low, high = (int(tensor.min()), int(tensor.max())) if has_values else (0, 0)
    rows = tensor.sort().values if has_values and tensor.dim() and tensor.itemsize > 1 else None
    is_distinct = rows is not None and rows.shape[-1] > 1 and bool(rows.diff().all())
    if seen is None:
        is_sorted = rows is not None and tensor.dim() == 1 and torch.equal(rows, tensor)
        if is_sorted and len(tensor) > 1 and high - low != len(tensor) - 1:
            return Draw("offsets", (low, high), "fixed")
        is_distinct = is_distinct and not layouts.shape(path)[-1].axis
        high = 1 if tensor.dtype == torch.bool else high
        return Draw("distinct" if is_distinct else "integers", (min(low, 0), high), "fixed")
    small = (usual.indexing.get(path) if usual else None) or seen
    limit = _size(layouts, seen.limit - 1, small.limit - 1)
    reach = _size(layouts, seen.reach, small.reach)
    most = (
        f"{limit} - ({reach})" if reach.axis else limit._replace(number=limit.number - reach.number)
    )
    if seen.ignored is not None:
        return Draw("integers", (0, most, f"also={seen.ignored} if varied else None"), "fixed")
    # Tokens may be distinct by chance. The few choices of a router are so by rule.
    is_distinct = is_distinct and (seen.writes or not layouts.shape(path)[-1].axis)
    return Draw("distinct" if is_distinct else "integers", (0, most), "fixed")


def _size(layouts: Layouts, real: int, usual: int) -> Size:
    """What has these two values, at the real sizes and at the usual ones."""
    following = (axis for axis in layouts.axes if axis.real - axis.usual == real - usual)
    return next((Size(real - axis.real, axis.name) for axis in following), Size(min(real, usual)))


def _rough(number: float) -> float:
    return float(f"{number:.2g}")
