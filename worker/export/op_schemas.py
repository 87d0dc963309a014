"""Makes the task's calls on the original, to learn the schema of each op."""

import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

import torch

from flopsmith.protocol.export import (
    DescribeOps,
    FunctionSchema,
    InputType,
    OpCall,
    OpGradients,
    OpReport,
    OpSchema,
    ParameterSpec,
    ShapeIndex,
    ValueSpec,
)
from flopsmith.protocol.referee import shape_text
from flopsmith.worker.export.observing import call_signature, trace_winner
from flopsmith.worker.export.ranges import NoFormula, Values, describe_range
from flopsmith.worker.export.runtime.op_arguments import flags_in
from flopsmith.worker.export.runtime.op_dispatch import settings_of
from flopsmith.worker.export.runtime.task_calls import NoGradient, TaskCall, all_gradients
from flopsmith.worker.export.runtime.unrecorded_calls import random_state
from flopsmith.worker.export.workspace import Workspace
from flopsmith.worker.runtime.calls import Bound, Caller, weights_of
from flopsmith.worker.task import Shape, index_of_largest, is_rare
from flopsmith.worker.tensors import dtype_name, raw_bytes, tensors_in
from flopsmith.worker.triton_api.hooks import given_grids, intercepted

_ANY_ARGUMENTS = inspect.signature(lambda *args: None)

Named = dict[str, Any]
"""A call's arguments by parameter. A module's also has `settings_` and `weights_`."""


class _Unsupported(Exception):
    """Says why a call cannot become an op."""


@dataclass
class _Op:
    """A schema, with what decides whether a further call belongs to it."""

    schema: OpSchema
    signature: str
    signature_without_settings: str
    integers: list[list[int | None]] = field(default_factory=list)
    """The integer inputs of each call that has run."""


def describe_ops(workspace: Workspace, job: DescribeOps) -> OpReport:
    winner = trace_winner(workspace, loaded := workspace.load("winner", job.winner))
    report = OpReport(winner, workspace.module_name, workspace.has_reference, workspace.tf32)
    schemas = _Schemas(workspace, workspace.load("start", job.start))
    stores = dict(enumerate(job.stores))
    try:
        for index in workspace.checks:
            schemas.add(("CHECK", index), stores.get(index, []))
        for index in range(len(workspace.task.BENCH)):
            schemas.add(("BENCH", index), [])
    except _Unsupported as reason:
        return replace(report, unsupported=str(reason))
    if not schemas.functions:
        return replace(report, unsupported="the original takes none of the CHECK shapes")
    report = replace(report, functions=schemas.functions, left_out=schemas.left_out)
    for index, shape in enumerate(getattr(workspace.task, "RANGES", [])):
        try:
            schemas.add_range(index, shape, loaded)
        except NoFormula as reason:
            report.ranges_left_out.append(f"{shape_text(shape)}, because {reason}")
    return report


class _Schemas:
    """Sorts the task's calls into functions and ops."""

    def __init__(self, workspace: Workspace, original: ModuleType) -> None:
        self._workspace, self._original = workspace, original
        self._functions: dict[str, tuple[FunctionSchema, list[_Op]]] = {}
        self.left_out: list[str] = []

    @property
    def functions(self) -> list[FunctionSchema]:
        found = self._functions.values()
        return [replace(schema, ops=[op.schema for op in ops]) for schema, ops in found if ops]

    def add(self, at: ShapeIndex, stored_to: list[int]) -> None:
        """Adds one call. One that is too large for the interpreter is made on `meta` tensors."""
        workspace, shape = self._workspace, getattr(self._workspace.task, at[0])[at[1]]
        runs = at[0] == "CHECK" or workspace.on_gpu
        call = workspace.call_at(shape, None if runs else "meta")
        if "grid" in call.how:
            raise _Unsupported(f"`{call.function}` is a raw kernel, whose caller picks its grid")
        if "objects" in call.how:
            raise _Unsupported(f"`{call.function}` has objects or state, which no op can take")
        caller, inputs = call.reference_or(Caller(self._original)), call.arguments()
        written = [tensor for index, tensor in enumerate(tensors_in(inputs)) if index in stored_to]
        with call.surroundings(), torch.no_grad():
            with caller.bound(inputs) as bound:
                signature = self._signature(call, bound)
                ops = self._add_to_function(call, bound, signature)
                arguments = _named_arguments(call, bound, signature)
                record = OpCall(at, _spec_of(arguments), is_rare(shape), bool(call.wrt))
                if runs:
                    op = _op_of_call(ops, bound, arguments, _places_of(written, arguments))
                elif unrun := _op_of_unrun_call(ops, bound, arguments):
                    op = unrun
                else:
                    self.left_out.append(f"{at[0]}[{at[1]}]")
                    return
            if runs:
                op.integers.append(_integers(arguments))
            if runs and not op.schema.calls:
                op.schema.gradients = self._whose_gradients(call, caller)
        op.schema.calls.append(record)
        if call.is_trained:
            learning = [v for name, v in zip(call.names, inputs, strict=False) if name in call.wrt]
            places = _places_of(tensors_in(learning), arguments)
            op.schema.trains = sorted({*op.schema.trains, *places})

    def add_range(self, index: int, shape: Shape, winner: ModuleType) -> None:
        """Gives it to the op of its largest call. Raises `NoFormula`."""
        workspace = self._workspace
        top = "BENCH", index_of_largest(shape, workspace.task.BENCH)
        ops = (op.schema for _, ops in self._functions.values() for op in ops)
        schema = next((op for op in ops if any(call.at == top for call in op.calls)), None)
        if schema is None:
            raise NoFormula("its largest call is left out")
        if not schema.can_fall_back:
            raise NoFormula("its result holds a number")
        names = [name for name, _ in schema.inputs]

        def inputs_at(point: Shape) -> Values:
            call = workspace.call_at(point, "meta")
            caller = call.reference_or(Caller(self._original))
            with call.surroundings(), caller.bound(call.arguments()) as bound:
                found = list(
                    _inputs_in(_named_arguments(call, bound, self._signature(call, bound)))
                )
            if [name for name, _, _ in found] != names:
                raise NoFormula("its arguments change with the sizes")
            return [value for _, _, value in found]

        def outputs_at(point: Shape) -> Values:
            call = workspace.call_at(point, "meta")
            with (
                call.surroundings(),
                torch.no_grad(),
                given_grids(lambda *_: lambda *_, **__: None),
            ):
                results = tensors_in(Caller(winner).forward(call.arguments()))
            kinds = _tensor_kinds(schema.returns)
            return [t for t, kind in zip(results, kinds, strict=True) if kind == "output"]

        schema.ranges[index] = describe_range(shape, inputs_at, outputs_at)

    def _signature(self, call: TaskCall, bound: Bound) -> inspect.Signature:
        if self._workspace.has_reference:
            run = getattr(self._original, "run", None) or self._workspace.task.reference
            plain, count = inspect.Parameter.POSITIONAL_OR_KEYWORD, len(bound.args)
            known = [p.name for p in inspect.signature(run).parameters.values() if p.kind <= plain]
            names = [*known, *(f"input_{at}" for at in range(len(known), count))]
            return inspect.Signature([inspect.Parameter(name, plain) for name in names[:count]])
        if call.function.endswith(".apply"):
            return _ANY_ARGUMENTS
        if "." in call.function:
            raise _Unsupported(f"`{call.function}` is a method, and only functions become ops")
        return inspect.signature(getattr(bound.function, "forward", bound.function))

    def _add_to_function(
        self, call: TaskCall, bound: Bound, signature: inspect.Signature
    ) -> list[_Op]:
        """Notes how the call passes its arguments, and returns its function's ops so far."""
        name = call.function
        function, ops = self._functions.setdefault(name, (FunctionSchema(name), []))
        function.parameters = [
            ParameterSpec(p.name, p.kind, None if p.default is p.empty else _spec_of(p.default))
            for p in signature.parameters.values()
        ]
        function.positional = max(function.positional, len(bound.args))
        function.keywords = list(dict.fromkeys([*function.keywords, *bound.kwargs]))
        if "init" in call.how and (init := _spec_of(_built_with(call))) not in function.inits:
            function.inits.append(init)
        return ops

    def _whose_gradients(self, call: TaskCall, caller: Caller) -> OpGradients:
        unseen_by_autograd: list[bool] = []

        def note(launch: Callable[[], Any]) -> Any:
            unseen_by_autograd.append(torch.is_grad_enabled())
            return launch()

        try:
            with intercepted(self._workspace.on_gpu, note, lambda benchmark: benchmark()):
                all_gradients(caller, call.arguments())
        except Exception as error:
            # A backward of the user's that fails here may work elsewhere, and raises if not.
            if isinstance(error, NoGradient | NotImplementedError) or self._workspace.has_reference:
                return "none"
        if unseen_by_autograd and all(unseen_by_autograd):
            return "none"
        return "reference" if call.has_pytorch_reference else "original"


def _op_of_call(ops: list[_Op], bound: Bound, arguments: Named, written: Sequence[int]) -> _Op:
    """Makes the call, and finds or adds its op. The inputs `written` count as changed."""
    inputs = list(_inputs_in(arguments))
    tensors = {at: value for at, (_, kind, value) in enumerate(inputs) if kind == "torch.Tensor"}
    before = {at: (tensor._version, raw_bytes(tensor).clone()) for at, tensor in tensors.items()}
    randomness = random_state()
    result, signature = bound(), call_signature(arguments)
    is_random = random_state() != randomness
    alike = [op for op in ops if op.signature == signature]
    mutated = [
        at
        for at, (version, data) in before.items()
        if at in written
        or any(at in op.schema.mutated for op in alike)
        or tensors[at]._version != version
        or not (data.is_meta or torch.equal(data, raw_bytes(tensors[at])))
    ]
    outputs = itertools.count()

    def returned(tensor: torch.Tensor) -> ValueSpec:
        at = next((at for at in mutated if tensors[at] is tensor), None)
        return ValueSpec("output", next(outputs)) if at is None else ValueSpec("argument", at)

    returns = _spec_of(result, returned)
    for op in alike:  # A call that was not verified may get any of them.
        op.schema.mutated = mutated
    if same := next((op for op in alike if op.schema.returns == returns), None):
        same.schema.is_random |= is_random
        return same
    can_fall_back = all(kind == "torch.Tensor" for _, kind, _ in _inputs_in(result))
    declared = [(name, kind) for name, kind, _ in inputs]
    schema = OpSchema(declared, mutated, returns, next(outputs), can_fall_back, is_random)
    ops.append(_Op(schema, signature, call_signature(arguments | {"settings_": None})))
    return ops[-1]


def _op_of_unrun_call(ops: list[_Op], bound: Bound, arguments: Named) -> _Op | None:
    """The op of a call on `meta` tensors. Only a like call that has run shows what is written."""
    wanted = call_signature(arguments | {"settings_": None})
    alike = [
        op
        for op in ops
        if op.signature_without_settings == wanted and _has_run_with_its_flags(op, arguments)
    ]
    if not alike:
        return None
    like, signature = alike[0], call_signature(arguments)
    is_only = sum(op.signature == signature for op in alike) == 1
    if is_only and like.signature == signature and like.schema.can_fall_back:
        return like
    try:
        with intercepted(False, lambda launch: None, lambda benchmark: benchmark()):
            op = _op_of_call(ops, bound, arguments, like.schema.mutated)
    except Exception:  # Its host code reads a value.
        return None
    op.schema.gradients = like.schema.gradients
    op.schema.is_random |= like.schema.is_random
    return op


def _named_arguments(call: TaskCall, bound: Bound, signature: inspect.Signature) -> Named:
    given = signature.bind(*bound.args, **bound.kwargs)
    given.apply_defaults()
    arguments = dict(given.arguments)
    if isinstance(model := bound.function, torch.nn.Module):
        settings = settings_of(type(model), *_built_with(call))
        arguments = {"settings_": settings, **arguments, "weights_": weights_of(model)}
    if not tensors_in(arguments):
        raise _Unsupported(f"`{call.function}` takes no tensor")
    return arguments


def _built_with(call: TaskCall) -> tuple[tuple[Any, ...], Named, bool]:
    """A module's args and kwargs, and whether it is in training mode."""
    init = call.how["init"]
    return tuple(init["args"]), init["kwargs"], bool(call.how.get("training"))


def _spec_of(value: Any, returned: Callable[[torch.Tensor], ValueSpec] | None = None) -> ValueSpec:
    """Describes an argument, or a result, whose tensors `returned` describes."""
    if isinstance(value, torch.Tensor) and returned:
        return returned(value)
    if isinstance(value, torch.Tensor):
        return ValueSpec("tensor", None, dtype_name(value.dtype), value.shape, value.stride())
    if type(value) is dict and all(type(key) is str for key in value):
        items = tuple(_spec_of(item, returned) for item in value.values())
        return ValueSpec("dict", keys=tuple(value), items=items)
    if type(value) in (tuple, list, torch.Size):
        items = tuple(_spec_of(item, returned) for item in value)
        return ValueSpec("list" if isinstance(value, list) else "tuple", items=items)
    if isinstance(value, torch.dtype):
        return ValueSpec("dtype", dtype=dtype_name(value))
    if value is None or type(value) in (bool, int, float, str):
        return ValueSpec("scalar", value)
    raise _Unsupported(f"an op can neither take nor return a {type(value).__name__}")


def _inputs_in(value: Any, name: str = "") -> Iterator[tuple[str, InputType, Any]]:
    """The name, type and value of each tensor and number, in the order of `op_inputs`."""
    if isinstance(value, dict | tuple | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            part = re.sub(r"[^A-Za-z0-9_]", "_", str(key))
            yield from _inputs_in(item, f"{name}_{part}" if name else part)
    elif isinstance(value, torch.Tensor):
        yield name, "torch.Tensor", value
    elif type(value) in (int, float):
        yield name, "int" if type(value) is int else "float", value


def _tensor_kinds(returns: ValueSpec) -> Iterator[str]:
    if returns.kind in ("output", "argument"):
        yield returns.kind
    for item in returns.items:
        yield from _tensor_kinds(item)


def _integers(arguments: Named) -> list[int | None]:
    return [value if kind == "int" else None for _, kind, value in _inputs_in(arguments)]


def _has_run_with_its_flags(op: _Op, arguments: Named) -> bool:
    own, flags = _integers(arguments), flags_in(op.integers)
    return bool(op.integers) and all(own[at] in values for at, values in flags if own[at] in (0, 1))


def _places_of(tensors: list[torch.Tensor], arguments: Named) -> list[int]:
    inputs = enumerate(_inputs_in(arguments))
    return [at for at, (_, _, value) in inputs if any(value is tensor for tensor in tensors)]
