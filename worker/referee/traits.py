"""What host code can ask of a call's arguments, in order to choose a kernel."""

from collections.abc import Iterator

from torch import Tensor

from flopsmith.protocol.referee import Trait
from flopsmith.worker.runtime.call_objects import is_part_of_an_object, stands_for_an_object
from flopsmith.worker.runtime.calls import options_of
from flopsmith.worker.tensors import Arguments, dtype_name


def function_of(arguments: Arguments) -> str:
    return str(options_of(arguments).get("function", "run"))


def traits_of(arguments: Arguments) -> Iterator[Trait]:
    """In the order of the arguments. Weights, and tensors inside lists, have none."""
    how = options_of(arguments)
    places = [*range(len(how["args"])), *how["kwargs"]] if how else range(len(arguments))
    for place, value in zip(places, arguments, strict=False):
        if is_part_of_an_object(place) or stands_for_an_object(value):
            continue
        if isinstance(value, Tensor):
            if value.dim():
                yield Trait(place, "rows", value.shape[0])
                yield Trait(place, "columns", value.shape[-1])
            yield Trait(place, "elements", value.numel())
            yield Trait(place, "dtype", dtype_name(value.dtype))
        elif isinstance(value, int | str):
            yield Trait(place, "value", value)
