"""Groups recorded calls by signature, and generates the task.py that makes them."""

import hashlib
import json
import math
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, replace

from flopsmith.protocol import calls
from flopsmith.protocol.calls import CallSpec, Site, TensorSpec, Workload, parts
from flopsmith.protocol.codec import encode
from flopsmith.protocol.recording import (
    CALLS_FILE,
    VALUES_FILE,
    RecordedCall,
    StoredCalls,
    stamp_of,
)
from flopsmith.worker.task import Shape

HELPERS = {
    "recorded": '''
def recorded(name, shape, distinct_below=0):
    """The example's values. A larger shape repeats them, unless they have to be distinct."""
    values = torch.tensor(json.loads(Path(__file__).with_name("values.json").read_text())[name])
    count = math.prod(shape)
    if len(values) < count <= distinct_below:
        seeded = torch.Generator().manual_seed(sum(name.encode()))  # What fits once always does.
        values = torch.randperm(distinct_below, generator=seeded, device="cpu").to(values.device)
        return values[:count].view(shape)
    return values.repeat(count // len(values) + 1)[:count].view(shape)
''',
    "strided": """
def strided(tensor, strides):
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides))
    return tensor.new_zeros(span).as_strided(tensor.shape, strides).copy_(tensor)
""",
    "strewn": '''
def strewn(tensor, rare, seen):
    """With the value `rare`, if the example had it there. Some rows get none, unless it is 0."""
    if rare in seen and tensor.numel():
        few = torch.randint(tensor.numel(), (math.prod(tensor.shape[:-1]) // 3 + 1,))
        tensor.view(-1)[slice(0, None, 2) if rare == "0" else few] = float(rare)
    return tensor
''',
}
"""The functions that a generated task.py may need, by name."""
_DISPATCH = """
def make_inputs(call, **shape):
    return globals()[call](**shape)
"""


@dataclass(eq=False)
class Signature:
    """Calls that one function of task.py makes: they differ only in their sizes and data."""

    name: str
    spec: CallSpec
    calls: list[RecordedCall]
    """Those that launch kernels first, and among them the largest."""

    @property
    def call(self) -> RecordedCall:
        return self.calls[0]

    @property
    def shapes(self) -> list[Shape]:
        launches = self.call.behaviour.launches
        return [self.shape_of(call) for call in self.calls if call.behaviour.launches == launches]

    def lacks_an_axis_of(self, others: "list[Signature]") -> bool:
        """Whether another signature of its function has all of its axes, and more."""
        own = self.spec.floors.keys()
        return any(
            s.spec.function == self.spec.function and own < s.spec.floors.keys() for s in others
        )

    def shape_of(self, call: RecordedCall) -> Shape:
        return call.shape if self.name == "make_inputs" else {"call": self.name, **call.shape}


def layout_of(spec: CallSpec, with_indices: bool = False) -> CallSpec:
    """The spec without its tensors' values. `with_indices` leaves out only those of floats."""

    def blank(tensor: TensorSpec) -> TensorSpec:
        stays = with_indices and isinstance(tensor.fill, calls.Recorded | calls.Counting)
        fill = tensor.fill if stays else calls.Normal(0, 1)
        plain = replace(tensor, fill=fill, rare=(), ascends_between=(), is_distribution=False)
        return replace(plain, tiny=with_indices and tensor.tiny > 0)

    axes = tuple(calls.Axis(axis.name) for axis in spec.axes)
    return replace(spec.with_tensors(blank), axes=axes, wrt=())


def signatures_of(made: list[RecordedCall]) -> list[Signature]:
    """Groups the calls. Every function's largest signature comes before any function's second.

    Of calls that differ only in their tensors' values, the first speaks for all. Calls that launch
    nothing or change nothing, as a warm-up on padding does, come after those that do.
    """
    repeats: dict[object, list[RecordedCall]] = {}
    for call in sorted(made, key=lambda c: (not c.behaviour.launches, not c.behaviour.has_effect)):
        repeats.setdefault((layout_of(call.spec), *call.shape.values()), []).append(call)
    groups: dict[CallSpec, list[RecordedCall]] = {}
    for alike in sorted(repeats.values(), key=lambda alike: -alike[0].elements):
        groups.setdefault(layout_of(alike[0].spec, with_indices=True), []).extend(alike)
    ranks: dict[Signature, int] = {}
    for alike in groups.values():
        alike.sort(key=lambda call: not call.behaviour.launches)
        function = alike[0].function
        rank = 1 + sum(earlier.spec.function == function for earlier in ranks)
        name = f"{re.sub(r'[^0-9A-Za-z]', '_', function)}_{rank}"
        ranks[Signature(name if len(groups) > 1 else "make_inputs", _merged(alike), alike)] = rank
    return sorted(ranks, key=ranks.__getitem__)


def _merged(alike: list[RecordedCall]) -> CallSpec:
    """The first call's spec, with the rare values and the gradients of any of them."""
    rare = {(t.name, value) for call in alike for t in call.spec.inputs for value in t.rare}

    def with_rare(tensor: TensorSpec) -> TensorSpec:
        seen = sorted(value for name, value in rare if name == tensor.name)
        return replace(tensor, rare=tuple(seen)) if "float" in tensor.dtype else tensor

    wrt = next((call.spec.wrt for call in alike if call.spec.wrt), ())
    return replace(alike[0].spec.with_tensors(with_rare), wrt=wrt)


def used_by(shapes: list[Shape], signatures: list[Signature]) -> list[Signature]:
    names = {shape.get("call", "make_inputs") for shape in shapes}
    return [signature for signature in signatures if signature.name in names]


def shape_list(name: str, shapes: list[Shape]) -> str:
    """The statement that defines a list such as BENCH."""

    def entry(key: str, value: object) -> str:
        return f"{json.dumps(key)}: {json.dumps(value) if isinstance(value, str) else repr(value)}"

    rows = (", ".join(entry(*pair) for pair in shape.items()) for shape in shapes)
    return "\n".join([f"{name} = [", *dict.fromkeys(f"    {{{row}}}," for row in rows), "]"])


def task_files(
    signatures: list[Signature],
    values: dict[str, list[int | float]],
    settings: dict[str, object],
    shapes: dict[str, list[Shape]],
    bench: str = "",
    sites_of: Callable[[RecordedCall], list[Site]] = lambda call: call.sites,
) -> dict[str, str]:
    """task.py and the JSON files beside it. `shapes` has its lists, and `bench` states BENCH."""
    domains = _domains([signature.spec for signature in used_by(shapes["CHECK"], signatures)])
    settings = {"reference": "original.py", **settings, "DOMAIN": domains}
    specs = {signature.name: signature.spec for signature in signatures}
    source = _task_source(specs, settings, shapes, bench)
    workloads = {
        s.name: [Workload(s.spec, c.shape, sites_of(c)) for c in s.calls] for s in signatures
    }
    stored = StoredCalls(workloads, stamp_of(source))
    files = {"task.py": source, CALLS_FILE: json.dumps(encode(stored))}
    used = {fill.key: values[fill.key] for fill in parts(calls.Recorded, tuple(specs.values()))}
    return files | ({VALUES_FILE: json.dumps(used)} if used else {})


def _domains(specs: list[CallSpec]) -> dict[str, object]:
    tensors = [tensor for spec in specs for tensor in spec.inputs]
    plain = {tensor.name for tensor in tensors if not tensor.is_distribution}
    ranges = {tensor.name: (0, 1) for tensor in tensors if tensor.name not in plain}
    fixed = sorted({name for spec in specs for name in spec.fixed})
    return {**ranges, **dict.fromkeys(fixed, "fixed")}


def _task_source(
    specs: dict[str, CallSpec],
    settings: dict[str, object],
    shapes: dict[str, list[Shape]],
    bench: str,
) -> str:
    every = tuple(specs.values())
    tensors = list(parts(TensorSpec, every))
    libraries = {dtype.library for dtype in parts(calls.DType, every)}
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
        "import triton.language as tl": "triton" in libraries,
    }
    lines = [
        '"""The calls that an example made of original.py, with fresh random data."""\n',
        *(line for line, is_needed in imports.items() if is_needed),
        "",
        *(f"{k} = {v if v is True else json.dumps(v)}" for k, v in settings.items() if v),
        "",
        *[bench] * bool(bench),
        *(shape_list(name, listed) for name, listed in shapes.items() if listed),
        "",
        *(_function(name, spec) for name, spec in specs.items()),
        *[_DISPATCH] * ("make_inputs" not in specs),
        *(HELPERS[name] for name, is_needed in needs.items() if is_needed),
        # Last, because prompts cut a long file short.
        *{f"\n{_name_of_objects(s)} = {s.objects!r}\n": None for s in every if s.objects},
    ]
    return "\n".join(lines)


def _name_of_objects(spec: CallSpec) -> str:
    return f"OBJECTS_{hashlib.sha256(spec.objects.encode()).hexdigest()[:6].upper()}"


def _function(name: str, spec: CallSpec) -> str:
    parameters = [axis.name for axis in spec.axes]
    parameters += [coefficient.name for coefficient in parts(calls.Coefficient, spec)]
    lines = [f'"function": {json.dumps(spec.function)},', *['"seed": 0,'] * spec.is_seeded]
    lines += ['"default_device": True,'] * spec.has_default_device
    lines += [f'"objects": {_name_of_objects(spec)},'] * bool(spec.objects)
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
            return literal(plain)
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
            return affine(f"torch.randn({shape})", std, mean)
        case calls.Uniform(low, high, is_sorted):
            return affine(f"torch.rand({shape}){'.sort().values' * is_sorted}", high - low, low)
        case calls.RandomIntegers(least, most, is_sorted=True):
            # The two ends are always there, and `sort` puts them in their places.
            count = " * ".join(map(_text, sizes))
            ends = f"torch.tensor([{least}, {most}])"
            drawn = f"torch.cat([{ends}, torch.randint({least}, {most + 1}, ({count},))])"
            return f"{drawn}[: {count}].sort().values.view({shape})"
        case calls.RandomIntegers(least, most):
            return f"torch.randint({least}, {min(most + 1, 2**63 - 1)}, {shape})"
        case calls.Constant(value):
            return f"torch.full({shape}, {literal(value)})"
        case calls.Counting(is_shuffled):
            count = " * ".join(_text(size) for size in sizes if size != calls.Integer(1))
            return f"torch.{'randperm' if is_shuffled else 'arange'}({count}).view({shape})"
    axes = ", ".join(fill.distinct_below)
    limit = f"min({axes})" if len(fill.distinct_below) > 1 else axes
    return f"recorded({json.dumps(fill.key)}, {shape}{limit and f', distinct_below={limit}'})"


def affine(drawn: str, scale: float, shift: float) -> str:
    scaled = drawn if scale == 1 else f"{drawn}.mul({scale:g})"
    return f"{scaled}.add({shift:g})" if shift else scaled


def _tuple(items: tuple[calls.Value, ...]) -> str:
    return f"({', '.join(map(_text, items))}{',' * (len(items) == 1)})"


def literal(value: object) -> str:
    is_special = isinstance(value, float) and not math.isfinite(value)
    return f'float("{value}")' if is_special else repr(value)
