"""Alters inputs in a way that referee and runner repeat bit for bit, so that no data travels."""

from itertools import count

from torch import Tensor

from flopsmith.worker.patterns import PATTERNS
from flopsmith.worker.tensors import Arguments, copy_of, flat, laid_out_like, map_tensors

Step = tuple[int, str, float]
"""Which tensor, counted as `tensors_in` does; an action that `_altered` knows; by how much."""
Recipe = list[Step]


def derive(arguments: Arguments, recipe: Recipe) -> Arguments:
    """Tensors that the recipe does not name are shared with `arguments`, not copied."""
    indices = count()

    def alter(tensor: Tensor) -> Tensor:
        own = next(indices)
        for index, action, amount in recipe:
            if index == own:
                tensor = laid_out_like(tensor, _altered(tensor, action, amount).to(tensor.dtype))
        return tensor

    derived: Arguments = map_tensors(alter, arguments)
    return derived


def _altered(tensor: Tensor, action: str, amount: float) -> Tensor:
    if action in PATTERNS:
        return flat(copy_of(tensor).copy_(PATTERNS[action](tensor)))
    if action == "mirror":
        return flat(copy_of(tensor).copy_(tensor.where(tensor != 0, tensor.mT)))
    if action == "roll":
        return flat(tensor).roll(int(amount))
    # PyTorch has no arithmetic on 8-bit floats.
    values = flat(tensor).float() if tensor.element_size() == 1 else flat(tensor)
    if action == "peak":
        wide = values.float()
        typical = wide.nan_to_num(0, 0, 0).square().mean().sqrt().clamp(min=1e-30)
        return wide * (wide.abs() / typical)
    if action == "centre":
        return values - values.max() / 2
    return (values.abs() if action == "sign" else values) * amount
