"""Alters inputs in a way that referee and runner repeat bit for bit, so that no data travels."""

from itertools import count
from typing import Literal

from torch import Tensor

from flopsmith.worker.tensors import Arguments, flat, laid_out_like, map_tensors

Step = tuple[int, Literal["scale", "sign", "roll"], float]
"""Which tensor, counted as `tensors_in` does; what to do to it; by how much."""
Recipe = list[Step]


def derive(arguments: Arguments, recipe: Recipe) -> Arguments:
    """Tensors that the recipe does not name are shared with `arguments`, not copied."""
    steps = {index: (action, amount) for index, action, amount in recipe}
    indices = count()

    def alter(tensor: Tensor) -> Tensor:
        match steps.get(next(indices)):
            case ("scale", factor):
                return laid_out_like(tensor, (_values(tensor) * factor).to(tensor.dtype))
            case ("sign", sign):
                return laid_out_like(tensor, (_values(tensor).abs() * sign).to(tensor.dtype))
            case ("roll", shift):
                return laid_out_like(tensor, flat(tensor).roll(int(shift)))
        return tensor

    derived: Arguments = map_tensors(alter, arguments)
    return derived


def _values(tensor: Tensor) -> Tensor:
    """PyTorch has no arithmetic on 8-bit floats."""
    return flat(tensor).float() if tensor.element_size() == 1 else flat(tensor)
