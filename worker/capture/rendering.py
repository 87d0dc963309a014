"""Writes the task.py that makes the calls of some `CallSpec`s."""

import json
import math
import textwrap

from flopsmith.protocol import calls
from flopsmith.protocol.calls import CallSpec, TensorSpec, parts
from flopsmith.worker.capture.helpers import HELPERS
from flopsmith.worker.capture.shape_lists import spelled
from flopsmith.worker.task import Shape

_DISPATCH = """
def make_inputs(call, **shape):
    return globals()[call](**shape)
"""


def task_source(
    specs: dict[str, CallSpec], settings: dict[str, object], shapes: dict[str, list[Shape]]
) -> str:
    """`specs` has each function's by its name, and `shapes` such lists as BENCH by theirs."""
    every = tuple(specs.values())
    tensors = list(parts(TensorSpec, every))
    needs = {
        "recorded": any(parts(calls.Recorded, every)),
        "strided": any(tensor.strides for tensor in tensors),
        "strewn": any(tensor.rare for tensor in tensors),
    }
    imports = {
        "import json": needs["recorded"],
        "import math": needs["recorded"] or needs["strewn"],
        "from pathlib import Path": needs["recorded"],
        "import torch": True,
        "import triton.language as tl": any(
            d.library == "triton" for d in parts(calls.DType, every)
        ),
    }
    lines = [
        '"""The calls that an example made of original.py, with fresh random data."""\n',
        *(line for line, is_needed in imports.items() if is_needed),
        "",
        *(f"{k} = {v if v is True else json.dumps(v)}" for k, v in settings.items() if v),
        "",
        *(spelled(name, listed) for name, listed in shapes.items() if listed),
        "",
        *(_function(name, spec) for name, spec in specs.items()),
        *[_DISPATCH] * ("make_inputs" not in specs),
        *(HELPERS[name] for name, is_needed in needs.items() if is_needed),
    ]
    return "\n".join(lines)


def _function(name: str, spec: CallSpec) -> str:
    parameters = [
        *(axis.name for axis in spec.axes),
        *(part.name for part in parts(calls.Coefficient, spec)),
    ]
    lines = [f'"function": {json.dumps(spec.function)},', *['"seed": 0,'] * spec.is_seeded]
    lines += [*_group("args", spec.args), *_group("kwargs", spec.kwargs)]
    if module := spec.module:
        lines.append(f'"init": {{"args": {_text(module.args)}, "kwargs": {_text(module.kwargs)}}},')
        lines += [*_group("weights", module.weights), *['"training": True,'] * module.is_training]
    if spec.grid:
        lines.append(f'"grid": {_text(spec.grid)},')
    if spec.wrt:
        parameters.append("gradients=False")
        lines.append(f'"wrt": {json.dumps(spec.wrt)} if gradients else [],')
        lines.append('"strided_upstream": gradients == "strided",')
    if spec.rare_kinds:
        parameters.append("rare=None")
    body = textwrap.indent("\n".join(lines), " " * 8)
    return f"\ndef {name}({', '.join(parameters)}):\n    return {{\n{body}\n    }}\n"


def _group(name: str, group: calls.Entries) -> list[str]:
    lines = [f"    {json.dumps(key)}: {_text(value)}," for key, value in group.entries]
    return [f'"{name}": {{', *lines, "},"] if lines else []


def _text(value: calls.Value) -> str:
    match value:
        case TensorSpec():
            return _tensor(value)
        case calls.AxisSize(name) | calls.Coefficient(name):
            return name
        case calls.Product(factors):
            return " * ".join(map(_text, factors))
        case calls.Padded(size, padding):
            return f"({_text(size)} + {padding})"
        case calls.Integer(plain) | calls.Flag(plain) | calls.Choice(plain):
            return _literal(plain)
        case calls.DType(library, dtype):
            return f"torch.{dtype}" if library == "torch" else f"tl.dtype({dtype!r})"
        case calls.Items(items, is_list):
            return f"[{', '.join(map(_text, items))}]" if is_list else _tuple(items)
    return f"{{{', '.join(f'{json.dumps(key)}: {_text(item)}' for key, item in value.entries)}}}"


def _tensor(tensor: TensorSpec) -> str:
    sizes = enumerate(tensor.shape)
    drawn = tuple(calls.Integer(1) if axis in tensor.broadcast else size for axis, size in sizes)
    text = _filled(tensor.fill, drawn)
    if tensor.rare:
        text = f"strewn({text}, rare, {json.dumps(tensor.rare)})"
    if tensor.tiny:
        text += f'.mul({tensor.tiny:g} if rare == "tiny" else 1)'
    text += f".to(torch.{tensor.dtype})"
    if tensor.strides:
        text = f"strided({text}, {_tuple(tensor.strides)})"
    return f"{text}.expand({_tuple(tensor.shape)})" if tensor.broadcast else text


def _filled(fill: calls.Fill, sizes: tuple[calls.Size, ...]) -> str:
    shape = _tuple(sizes)
    match fill:
        case calls.Normal(mean, std):
            return _affine(f"torch.randn({shape})", std, mean)
        case calls.Uniform(low, high):
            return _affine(f"torch.rand({shape})", high - low, low)
        case calls.RandomIntegers(least, most):
            return f"torch.randint({least}, {min(most + 1, 2**63 - 1)}, {shape})"
        case calls.Constant(value):
            return f"torch.full({shape}, {_literal(value)})"
        case calls.Counting(is_shuffled):
            count = " * ".join(_text(size) for size in sizes if size != calls.Integer(1))
            return f"torch.{'randperm' if is_shuffled else 'arange'}({count}).view({shape})"
    axes = ", ".join(fill.distinct_below)
    limit = f"min({axes})" if len(fill.distinct_below) > 1 else axes
    return f"recorded({json.dumps(fill.key)}, {shape}{limit and f', distinct_below={limit}'})"


def _affine(drawn: str, scale: float, shift: float) -> str:
    scaled = drawn if scale == 1 else f"{drawn}.mul({scale:g})"
    return f"{scaled}.add({shift:g})" if shift else scaled


def _tuple(items: tuple[calls.Value, ...]) -> str:
    return f"({', '.join(map(_text, items))}{',' * (len(items) == 1)})"


def _literal(value: object) -> str:
    is_special = isinstance(value, float) and not math.isfinite(value)
    return f'float("{value}")' if is_special else repr(value)
