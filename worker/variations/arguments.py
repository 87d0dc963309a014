"""Varies the dtypes and strides of a call's tensors."""

from collections.abc import Iterator
from dataclasses import replace

from flopsmith.worker.variations.call import Input, Layout, Path, VariedCall
from flopsmith.worker.variations.coverage import can_guard
from flopsmith.worker.variations.variation import (
    Alternatives,
    Base,
    Duty,
    Pin,
    Twin,
    Variation,
    name_of,
)

FLOATS = ("float32", "float16", "bfloat16")
_MOST_TENSORS = 6


def dtypes(base: Base) -> Iterator[Alternatives]:
    """All floats in another dtype, then each alone, and the integers in another width."""
    inputs = base.call.inputs
    floats = [path for path, tensor in inputs.items() if tensor.dtype in (*FLOATS, "float64")]
    if floats:
        own = inputs[floats[0]].dtype
        alike = [path for path in floats if inputs[path].dtype == own]
        for dtype in (*FLOATS, "float64", "int32"):
            if dtype != own:
                duty: Duty = "may raise" if base.is_pytorch else "required"
                variation = in_dtype(base.call, alike, dtype)
                yield [replace(variation, duty=duty if dtype in FLOATS else "optional")]
        # Activations in half precision beside one fp32 weight. No change of one tensor gives that.
        for wide in alike[:_MOST_TENSORS] if own == "float32" and len(alike) > 2 else ():
            variation = in_dtype(base.call, [path for path in alike if path != wide], "bfloat16")
            duty = "optional" if base.is_pytorch or _parts_a_pair(base, wide) else "required"
            yield [replace(variation, topic="mixed dtypes", pins=(Pin(wide, "dtype"),), duty=duty)]
    swaps = {"int32": "int64", "int64": "int32", "bool": "uint8", "float32": "bfloat16"}
    for path, tensor in list(inputs.items())[:_MOST_TENSORS]:
        if floats != [path] and (tensor.dtype in swaps or path in floats):
            variation = in_dtype(base.call, [path], swaps.get(tensor.dtype, "float32"))
            variation = replace(variation, topic="mixed dtypes")
            is_rare = base.is_pytorch or tensor.dtype == "bool" or _parts_a_pair(base, path)
            yield [replace(variation, duty="optional") if is_rare else variation]


def _parts_a_pair(base: Base, path: Path) -> bool:
    """A weight often has a dtype of its own. One of two like operands, as q and k are, seldom."""
    own, inputs = base.call.inputs[path], base.call.inputs.items()
    like = [at for at, other in inputs if (other.axes, other.dtype) == (own.axes, own.dtype)]
    return own.is_float and len(like) > 1 and all(can_guard(at) for at, _ in inputs)


def in_dtype(call: VariedCall, paths: list[Path], dtype: str) -> Variation:
    changes = {path: call.inputs[path] for path in paths}
    if "int" in dtype and call.inputs[paths[0]].is_float:
        changes = {p: t.edited("{x} = ({x} * 8).round()") for p, t in changes.items()}
    twin = Twin(call.with_leaves(changes))
    changed = call.with_leaves({path: replace(t, dtype=dtype) for path, t in changes.items()})
    phrase = f"with {', '.join(map(name_of, paths[:_MOST_TENSORS]))} in {dtype}"
    pins = tuple(Pin(path, "dtype") for path in paths)
    return Variation("dtypes", phrase, changed, pins, twin=twin)


def strides(base: Base) -> Iterator[Alternatives]:
    """Each argument as a slice, a transpose or a broadcast, with the same values."""
    call = base.call
    given = [(path, t) for path, t in call.inputs.items() if path[0] in ("args", "kwargs")]
    for path, tensor in given[:_MOST_TENSORS]:
        rank, own = len(tensor.axes), tensor.layout
        layouts = {"contiguous": Layout(broadcast=own.broadcast)}
        if rank:
            layouts["as every second element of a larger tensor"] = replace(own, step=2)
        if rank > 1:
            last = [*range(rank - 2), rank - 1, rank - 2]
            layouts["as a slice of a wider tensor"] = replace(own, gaps=((rank - 1, 8),))
            layouts["transposed"] = replace(own, order=tuple(last), gaps=())
        if rank > 2:
            middle = [*range(rank - 3), rank - 2, rank - 3, rank - 1]
            layouts["with two outer axes swapped"] = replace(own, order=tuple(middle), gaps=())
        if rank > 3:
            layouts["channels-last"] = replace(own, order=(0, *range(2, rank), 1), gaps=())
        pins = (Pin(path, "contiguous"),)
        for phrase, layout in layouts.items():
            if layout != own:
                changed = call.with_leaves({path: replace(tensor, layout=layout)})
                phrase = f"with {name_of(path)} {phrase}"
                yield [Variation("strides", phrase, changed, pins, twin=Twin(call))]
        if rank > 1 and tensor.is_float and not own.broadcast:
            row = replace(tensor, layout=Layout(broadcast=(0,)))
            shape = call.shape_of(tensor)
            fill = str(tensor.fill).format(shape=(1, *shape[1:])) + ".expand({shape}).contiguous()"
            twin = Twin(call.with_leaves({path: replace(tensor, fill=fill, layout=Layout())}))
            phrase = f"with {name_of(path)} expanded along its first axis"
            changed = call.with_leaves({path: row})
            yield [Variation("strides", phrase, changed, pins, "optional", twin)]
    yield from _transposed_together(call, dict(given))


def _transposed_together(call: VariedCall, given: dict[Path, Input]) -> Iterator[Alternatives]:
    """A rewrite may skip its copies where all strides are equal."""
    matrices = {path: tensor for path, tensor in given.items() if len(tensor.axes) > 1}
    if len(matrices) > 1:
        changes = {}
        for path, tensor in matrices.items():
            *outer, rows, columns = range(len(tensor.axes))
            layout = replace(tensor.layout, order=(*outer, columns, rows), gaps=())
            changes[path] = replace(tensor, layout=layout)
        phrase = f"with {', '.join(map(name_of, changes))} transposed"
        pins = tuple(Pin(path, "contiguous") for path in changes)
        yield [Variation("strides", phrase, call.with_leaves(changes), pins, twin=Twin(call))]
