"""A SOL-ExecBench problem: a folder with definition.json and workload.jsonl."""

import ast
import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, StrictBool, StrictFloat, StrictInt

from flopsmith.files import read_text
from flopsmith.formats.problem import (
    MAX_WORKLOADS,
    docstring,
    require_no_example,
    validated,
    with_entry_point,
)
from flopsmith.formats.sol_inputs import READ_STORED, Blobs, StoredInput, TensorSpec, drawn
from flopsmith.formats.task import (
    ORIGINAL,
    Format,
    Origin,
    Shape,
    TaskLocation,
    TaskSources,
    parsed,
)
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.recording import VALUES_FILE, ImportJob, Problem
from flopsmith.pysource.parsing import is_kernel
from flopsmith.pysource.statements import File, names_bound

_DEFINITION, _WORKLOADS = "definition.json", "workload.jsonl"
_MAX_WORKLOAD_BYTES = 4 * 2**20
_ARITHMETIC = (ast.Expression, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.Load)

_HEAD = """{docstring}

import torch
{imports}
reference = "original.py"
SUBMISSION = "sol_execbench"
DEFINITION = {name}
LIBRARY_CALLS = {library_calls}
"""
_BODY = '''
def make_inputs(**shape):
{lines}
    return {{"function": "run", "args": args}}


def accept(shape, args, outputs, expected):
    """The workload's own tolerance. Returns why it is not met, or nothing."""
    default = (0.01, 0.01, 0.99, None)
    atol, rtol, share, cap = next((own for at, own in TOLERANCES if at == shape), default)
    for got, want in zip(outputs, expected):
        got, want = got.float(), want.float()
        gap = torch.where(got == want, 0, (got - want).abs())
        within = float(((gap <= atol + rtol * want.abs()) | (gap == 0)).float().mean())
        if gap.numel() and within < share:
            return f"{{within:.2%}} of an output is within atol={{atol}} and rtol={{rtol}}"
        if gap.numel() and cap is not None and float(gap.max()) > cap:
            return f"an element is off by {{float(gap.max()):.3g}}, where {{cap}} is allowed"


TOLERANCES = [{tolerances}]
'''


class _Constant(BaseModel):
    type: Literal["const"]
    value: NonNegativeInt


class _Variable(BaseModel):
    type: Literal["var"]


class _Derived(BaseModel):
    type: Literal["expr"]
    expression: str = Field(max_length=1000)


class _Definition(BaseModel):
    name: str = Field(min_length=1)
    axes: dict[str, Annotated[_Constant | _Variable | _Derived, Field(discriminator="type")]]
    inputs: dict[str, TensorSpec]
    reference: str
    description: str | None = None
    op_type: str | None = None
    custom_inputs_entrypoint: str | None = None


class _Drawn(BaseModel):
    type: Literal["random", "custom"]


class _Scalar(BaseModel):
    type: Literal["scalar"]
    value: Annotated[StrictFloat, Field(allow_inf_nan=False)] | StrictInt | StrictBool


class _Tolerance(BaseModel, allow_inf_nan=False):
    max_atol: float = 1e-2
    max_rtol: float = 1e-2
    required_matched_ratio: float = 0.99
    max_error_cap: float | None = None


class _Workload(BaseModel):
    axes: dict[str, NonNegativeInt]
    inputs: dict[str, Annotated[_Drawn | _Scalar | StoredInput, Field(discriminator="type")]] = {}
    tolerance: _Tolerance = _Tolerance()

    def source_of(self, name: str) -> str:
        return self.inputs[name].type if name in self.inputs else "random"


def _detect(given: TaskLocation) -> bool:
    path = given.path
    if path.is_dir():
        return (path / _DEFINITION).is_file() and not (path / "task.py").is_file()
    return path.suffix == ".json" or path.name == _WORKLOADS


def _read(given: TaskLocation) -> TaskSources:
    require_no_example(given, "a SOL-ExecBench problem")
    path = given.path
    if path.suffix != ".json":
        path = path / _DEFINITION if path.is_dir() else path.with_name(_DEFINITION)
    definition = validated(_Definition, _json(read_text(path), str(path)), str(path))
    start = re.sub(r"\r\n?", "\n", definition.reference).rstrip() + "\n"
    tree = parsed(Path(f"The reference in {path}"), start)
    needed = {"run", definition.custom_inputs_entrypoint or "run"}
    if missing := needed - names_bound(File.of(start).body):
        raise UsageError(f"The reference in {path} defines no function {min(missing)!r}.")
    definition.inputs = _in_the_order_of_run(definition.inputs, tree, path)
    workloads, blobs = _read_workloads(path.with_name(_WORKLOADS), definition), Blobs(path.parent)
    shapes = [_shape(definition, workload, blobs) for workload in workloads.values()]
    entry = definition.custom_inputs_entrypoint
    imports = f"\nfrom original import {entry} as custom_inputs\n" * bool(entry)
    tolerances = [
        f"\n    ({shape!r}, {tuple(workload.tolerance.model_dump().values())!r}),"
        for shape, workload in zip(shapes, workloads.values(), strict=True)
        if workload.tolerance != _Tolerance()
    ]
    lines = _input_lines(definition, list(workloads.values()), path)
    problem = Problem(
        head=_HEAD.format(
            docstring=docstring("A SOL-ExecBench problem.", definition.description),
            imports=imports,
            name=json.dumps(definition.name),
            library_calls=not any(map(is_kernel, tree.body)),
        ),
        body=READ_STORED * bool(blobs.tensors)
        + _BODY.format(
            lines="\n".join(f"    {line}" for line in lines),
            tolerances="".join(tolerances) + "\n" * bool(tolerances),
        ),
        tests=shapes,
        benchmarks=shapes,
        free=[name for name, axis in definition.axes.items() if axis.type == "var"],
    )
    name = re.sub(r"[^\w.-]", "_", definition.name)[-100:]
    return TaskSources(
        name=name,
        files={ORIGINAL: start}
        | ({VALUES_FILE: json.dumps(blobs.tensors)} if blobs.tensors else {}),
        start=start,
        origin=Origin.of(FORMAT.name, path),
        pending=ImportJob("problem", name, problem=problem),
    )


def _in_the_order_of_run(
    inputs: dict[str, TensorSpec], reference: ast.Module, path: Path
) -> dict[str, TensorSpec]:
    """They are passed by position, and a tool that sorts the file's keys would swap them."""
    runs = [n.args for n in reference.body if isinstance(n, ast.FunctionDef) and n.name == "run"]
    names = [given.arg for run in runs[-1:] for given in (*run.posonlyargs, *run.args)]
    if sorted(names) != sorted(inputs):
        raise UsageError(
            f"{path} has the inputs {', '.join(inputs)}, but its `run` takes {', '.join(names)}."
        )
    return {name: inputs[name] for name in names}


def _json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where} is not JSON: {error}.") from None


def _read_workloads(path: Path, definition: _Definition) -> dict[int, _Workload]:
    """By line."""
    workloads: dict[int, _Workload] = {}
    variable = {name for name, axis in definition.axes.items() if axis.type == "var"}
    for number, line in enumerate(read_text(path, _MAX_WORKLOAD_BYTES).split("\n"), start=1):
        if line.strip():
            if len(workloads) == MAX_WORKLOADS:
                raise UsageError(f"{path} has over {MAX_WORKLOADS:,} workloads. Keep fewer.")
            where = f"{path}, line {number},"
            workloads[number] = workload = validated(_Workload, _json(line, where), where)
            if missing := variable - workload.axes.keys():
                raise UsageError(f"{where} gives no size for the axis {min(missing)!r}.")
            if unknown := workload.inputs.keys() - definition.inputs.keys():
                raise UsageError(f"{where} names {min(unknown)!r}, which is no input.")
    if not workloads:
        raise UsageError(f"{path} holds no workload. Give one a line.")
    return workloads


def _shape(definition: _Definition, workload: _Workload, blobs: Blobs) -> Shape:
    """The sizes, the scalars, and for each stored tensor its key in `VALUES_FILE`."""
    shape: Shape = {}
    for name, axis in definition.axes.items():
        if not isinstance(axis, _Derived):
            shape[name] = axis.value if isinstance(axis, _Constant) else workload.axes[name]
    for name in definition.inputs:
        if isinstance(source := workload.inputs.get(name), _Scalar):
            shape[name] = source.value
        elif isinstance(source, StoredInput):
            shape[name] = blobs.add(source)
    return shape


def _input_lines(definition: _Definition, workloads: list[_Workload], path: Path) -> list[str]:
    """The body of `make_inputs`, which leaves the call's arguments in `args`."""

    def size(text: str) -> str:
        if text in definition.axes:
            return f"shape[{json.dumps(text)}]"
        return _arithmetic(text, set(definition.axes), path)

    lines = [
        f"{size(name)} = {_arithmetic(axis.expression, set(definition.axes), path)}"
        for name, axis in definition.axes.items()
        if isinstance(axis, _Derived)
    ]
    sources = {name: {one.source_of(name) for one in workloads} for name in definition.inputs}
    if any("custom" in kinds for kinds in sources.values()):
        if not definition.custom_inputs_entrypoint:
            raise UsageError(f"{path} has no custom_inputs_entrypoint for its custom inputs.")
        lines.append("custom = custom_inputs(shape, torch.empty(0).device)")
    lines.append("args = {}")
    for name, spec in definition.inputs.items():
        key, sizes = json.dumps(name), f"[{', '.join(map(size, spec.shape or []))}]"
        if {"custom", "random"} <= sources[name]:
            raise UsageError(f"The workloads of {path} make {name!r} both custom and random.")
        value = f"shape[{key}]"
        if "safetensors" in sources[name]:
            value = f"stored(shape[{key}], {sizes}, torch.{spec.torch_dtype})"
        if otherwise := sources[name] & {"custom", "random"}:
            made = f"custom[{key}]"
            if otherwise == {"random"}:
                made = drawn(name, spec, sizes, definition.op_type)
            value = made if otherwise == sources[name] else f"{value} if {key} in shape else {made}"
        lines.append(f"args[{key}] = {value}")
    return lines


def _arithmetic(text: str, axes: set[str], path: Path) -> str:
    """An expression of axes, as Python that reads them from `shape`."""
    try:
        tree = ast.parse(text.strip(), mode="eval")
    except (SyntaxError, ValueError, RecursionError):
        tree = None
    for node in ast.walk(tree) if tree else [None]:
        if isinstance(node, ast.Name) and node.id in axes:
            node.id = f'shape["{node.id}"]'
        elif not isinstance(node, _ARITHMETIC) and not (
            isinstance(node, ast.Constant) and type(node.value) in (int, float)
        ):
            raise UsageError(
                f"{path} has the size {text!r}: neither an axis nor arithmetic on axes."
            )
    assert tree
    return f"int({ast.unparse(tree)})"


def _submission(task: TaskSources, winner: str, about: str) -> tuple[str, str]:
    named = re.search(r'^DEFINITION = (".*")$', task.files["task.py"], re.MULTILINE)
    name = _json(named[1], "DEFINITION in task.py") if named else task.name
    has_triton = any(is_kernel(statement.node) for statement in File.of(winner).body)
    solution = {
        "name": f"{name}_flopsmith",
        "definition": name,
        "author": "flopsmith",
        "description": about,
        "spec": {
            "languages": ["triton" if has_triton else "pytorch"],
            "target_hardware": ["LOCAL"],
            "entry_point": "kernel.py::run",
            "dependencies": ["torch", *["triton"] * has_triton],
            "destination_passing_style": False,
        },
        "sources": [{"path": "kernel.py", "content": with_entry_point(winner, "run")}],
    }
    return "solution.json", json.dumps(solution, indent=2) + "\n"


FORMAT = Format("sol_execbench", _detect, _read, answer_is_added=True, submission=_submission)
