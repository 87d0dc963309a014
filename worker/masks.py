"""Finds the large negative numbers, such as -1e9, that code writes in place of minus infinity."""

from torch import Tensor

_AT_MOST = -9e3
"""The mildest in use is -1e4, which is often added to a score."""
_GAP = 100


def masked_places(tensor: Tensor) -> Tensor | None:
    """None unless there are such numbers, and they dwarf all the other values."""
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        return None
    masked = (tensor <= _AT_MOST) & tensor.isfinite()
    if not masked.any():
        return None
    others = float(tensor.masked_fill(masked, 0).nan_to_num(0, 0, 0).abs().max())
    return masked if 0 < _GAP * others <= -float(tensor[masked].max()) else None
