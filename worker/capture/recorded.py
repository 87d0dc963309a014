"""Groups an example's calls into forms, and makes a task's files from those."""

import json
import re
from dataclasses import dataclass, replace

from flopsmith.protocol.calls import (
    Axis,
    CallSpec,
    Counting,
    Normal,
    Recorded,
    TensorSpec,
    Workload,
    parts,
)
from flopsmith.protocol.codec import encode
from flopsmith.protocol.recording import (
    CALLS_FILE,
    VALUES_FILE,
    RecordedCall,
    StoredCalls,
    stamp_of,
)
from flopsmith.worker.capture.rendering import task_source
from flopsmith.worker.task import Shape

MAX_FORMS = 8
MAX_TIMED = 4


@dataclass(eq=False)
class Form:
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

    def shape_of(self, call: RecordedCall) -> Shape:
        return call.shape if self.name == "make_inputs" else {"call": self.name, **call.shape}


def layout_of(spec: CallSpec, with_indices: bool = False) -> CallSpec:
    """Equal for calls that differ only in their tensors' values, or else only in their floats."""

    def blank(tensor: TensorSpec) -> TensorSpec:
        stays = with_indices and isinstance(tensor.fill, Recorded | Counting)
        fill, is_tiny = tensor.fill if stays else Normal(0, 1), with_indices and tensor.tiny > 0
        return replace(tensor, fill=fill, rare=(), tiny=is_tiny)

    return replace(spec.with_tensors(blank), axes=tuple(Axis(a.name) for a in spec.axes), wrt=())


def forms_of(calls: list[RecordedCall]) -> list[Form]:
    """Every function's largest call comes before any function's second.

    Of calls that differ only in their tensors' values, the first speaks for all. Calls that launch
    nothing or change nothing, as a warm-up on padding does, come after those that do.
    """
    repeats: dict[object, list[RecordedCall]] = {}
    for call in sorted(calls, key=lambda c: (not c.behaviour.launches, not c.behaviour.has_effect)):
        repeats.setdefault((layout_of(call.spec), *call.shape.values()), []).append(call)
    by_form: dict[CallSpec, list[RecordedCall]] = {}
    for alike in sorted(repeats.values(), key=lambda alike: -alike[0].elements):
        by_form.setdefault(layout_of(alike[0].spec, with_indices=True), []).extend(alike)
    ranks: dict[str, int] = {}
    ranked = []
    for alike in by_form.values():
        alike.sort(key=lambda call: not call.behaviour.launches)
        function = alike[0].function
        rank = ranks[function] = ranks.get(function, 0) + 1
        name = f"{re.sub(r'[^0-9A-Za-z]', '_', function)}_{rank}"
        ranked.append(
            (rank, Form(name if len(by_form) > 1 else "make_inputs", _merged(alike), alike))
        )
    return [form for _, form in sorted(ranked, key=lambda pair: pair[0])]


def used_by(shapes: list[Shape], forms: list[Form]) -> list[Form]:
    names = {shape.get("call", "make_inputs") for shape in shapes}
    return [form for form in forms if form.name in names]


def task_files(
    forms: list[Form],
    values: dict[str, list[int | float]],
    settings: dict[str, object],
    shapes: dict[str, list[Shape]],
) -> dict[str, str]:
    """`shapes` has BENCH, CHECK and EXAMPLE_CALLS."""
    fixed = sorted({name for form in used_by(shapes["CHECK"], forms) for name in form.spec.fixed})
    settings = {"reference": "original.py", **settings, "DOMAIN": dict.fromkeys(fixed, "fixed")}
    source = task_source({form.name: form.spec for form in forms}, settings, shapes)
    workloads = {f.name: [Workload(f.spec, c.shape, c.sites) for c in f.calls] for f in forms}
    stored = StoredCalls(workloads, stamp_of(source))
    files = {"task.py": source, CALLS_FILE: json.dumps(encode(stored))}
    used = {fill.key: values[fill.key] for form in forms for fill in parts(Recorded, form.spec)}
    return files | ({VALUES_FILE: json.dumps(used)} if used else {})


def _merged(alike: list[RecordedCall]) -> CallSpec:
    """The first call's spec, with the rare values and the gradients of any of them."""
    rare = {(t.name, value) for call in alike for t in call.spec.inputs for value in t.rare}

    def with_rare(tensor: TensorSpec) -> TensorSpec:
        seen = sorted(value for name, value in rare if name == tensor.name)
        return replace(tensor, rare=tuple(seen)) if "float" in tensor.dtype else tensor

    wrt = next((call.spec.wrt for call in alike if call.spec.wrt), ())
    return replace(alike[0].spec.with_tensors(with_rare), wrt=wrt)
