"""Registers the winner as a PyTorch op, and the original as a second one to fall back to.

Both get the gradients of another function, which runs again in the backward pass.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from flopsmith.worker.export.runtime.op_arguments import (
    RecordedTensor,
    flags_in,
    from_op_inputs,
    op_inputs,
    op_outputs,
)
from flopsmith.worker.export.runtime.op_launches import (
    INTERPRETING,
    VERIFIED,
    launches,
    output_shapes,
    verified_shapes,
    with_fixed_sizes,
)
from flopsmith.worker.export.runtime.op_ranges import sizes_in, sizes_to_compile, tensors_like
from flopsmith.worker.export.runtime.op_step import CompiledStep, autograd_inside_an_op
from flopsmith.worker.export.runtime.op_training import watch_autocast, without_autocast
from flopsmith.worker.export.runtime.unrecorded_calls import (
    RANDOM_BACKWARD,
    FirstCalls,
    UnrecordedCall,
    refusing_other_writes,
    refusing_random_numbers,
    refusing_to_capture_a_seed,
    require_apart,
    require_result,
    shares_memory,
)
from flopsmith.worker.tensors import tensors_in

NO_BACKWARD = (
    "The original gives no gradient for this input, so neither does the exported op. Call it "
    "under torch.no_grad(), or detach its inputs."
)
Forward = Callable[[list[Any]], list[torch.Tensor]]
Backward = Callable[..., list[torch.Tensor]]
"""`backward(upstream, wanted, *inputs)` returns the gradients of the wanted inputs."""


@dataclass
class ExportedFunction:
    """One function of the user's. Its versions all take its arguments by name."""

    winner: Callable[..., Any]
    original: Callable[..., Any]
    reference: Callable[..., Any] | None = None
    """The task's, in plain PyTorch, for an original that has no backward of its own."""
    heeds_autocast: bool = False
    ops: list["ExportedOp"] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=lambda: {"winner": 0, "original": 0})
    routes: dict[Any, "ExportedOp | None"] = field(default_factory=dict)
    """For each plain eager call that has been seen, the op of its winner. None is the original."""
    machines: list[dict[str, Any]] = field(default_factory=list)
    """Those that were verified when the routes were found."""

    @property
    def fallback(self) -> Callable[..., Any]:
        """The version that has every gradient."""
        return self.reference or self.original


@dataclass
class ExportedOp:
    """The calls of one function that differ only in their tensors and numbers."""

    name: str
    function: ExportedFunction
    mutates: tuple[str, ...]
    returns: Any
    gradients: str
    """Whose they are: "reference", "original" or "none"."""
    can_fall_back: bool
    """False if the result holds a number, which other shapes would change."""
    is_traceable: bool
    """False if the compiler cannot follow the winner's host code, and must call it whole."""
    is_random: bool = False
    """It is then called whole too, since the compiler would draw other numbers."""
    trains: tuple[int, ...] = ()
    """The inputs whose gradients the winner's own backward pass gives. Others' are `gradients`."""

    def register(self, body: Callable[..., Any]) -> Any:
        """A decorator for the function whose parameters are the op's schema."""
        calls = VERIFIED["calls"][self.name]
        self.signature = calls[0]["arguments"]
        self.calls = [(c["shapes"], op_inputs(self.signature, c["arguments"]) or []) for c in calls]
        self.flags = flags_in([inputs for _, inputs in self.calls])
        self.ranges = VERIFIED["ranges"].get(self.name, [])
        self._names = list(inspect.signature(body).parameters)
        self._forwards, self._backwards = FirstCalls(), FirstCalls()
        self.function.ops.append(self)
        schema = torch.library.infer_schema(body, mutates_args=self.mutates)
        self.is_opaque = INTERPRETING or not self.is_traceable or self.is_random
        winner_shapes = partial(output_shapes, self.run_winner)
        if self.is_opaque:
            op = self._custom_op("", schema, self.run_winner, winner_shapes)
        else:
            op = torch.library.triton_op(self.name, body, mutates_args=self.mutates)
        fallback = self._custom_op(
            "_original", schema, self._watch_original, partial(output_shapes, self._run_original)
        )
        # Called whole, so that one compiled graph serves a range, whatever its host code decides.
        ranged = self.ranges and self._custom_op(
            "_ranged", schema, self.run_winner, self._shapes_in_range
        )
        if not self.mutates:
            backward = self._backward(schema[1 : schema.rindex(") ->")])
            for registered in (op, fallback, *[ranged] * bool(self.ranges)):
                register_gradients(registered, backward)
        if self.trains:
            self._register_step(schema)
        namespace, _, name = self.name.partition("::")
        self.winner_op = getattr(getattr(torch.ops, namespace), name).default
        self.original_op = getattr(getattr(torch.ops, namespace), f"{name}_original").default
        if self.ranges:
            self.ranged_op = getattr(getattr(torch.ops, namespace), f"{name}_ranged").default
        return op

    def compile_ahead(self, device: torch.device) -> None:
        """Launches the winner on zeros, at the timed shapes and throughout each range."""
        timed = [
            [(v.dtype, v.shape, v.strides) if isinstance(v, RecordedTensor) else v for v in inputs]
            for shapes, inputs in self.calls
            if shapes == "BENCH" and shapes in verified_shapes(device)
        ]
        ranged = (r["inputs"](*sizes) for r in self.ranges for sizes in sizes_to_compile(r))
        for layouts in chain(timed, ranged):
            inputs = tensors_like(layouts, device)
            for tensor in tensors_in(inputs):
                tensor.untyped_storage().fill_(0)  # type: ignore[attr-defined]
            with launches("direct"):
                self.run_winner(*inputs)

    def _shapes_in_range(self, *inputs: Any) -> Any:
        for record in self.ranges:
            if record["outputs"] and (sizes := sizes_in(record, inputs)) is not None:
                outputs = tensors_like(record["outputs"](*sizes), tensors_in(inputs)[0].device)
                return tuple(outputs) if len(outputs) > 1 else next(iter(outputs), None)
        return output_shapes(self.run_winner, *inputs)

    def _register_step(self, schema: str) -> None:
        def outputs_of(version: Callable[..., Any], inputs: Sequence[Any]) -> list[torch.Tensor]:
            return op_outputs(self.returns, self._result(version, inputs))

        function, recorded = self.function, [inputs for _, inputs in self.calls]
        watch_autocast(self.name, recorded, lambda inputs: outputs_of(function.fallback, inputs))
        if not (self.mutates or self.is_random):
            name = f"{self.name}_step"
            self._step = CompiledStep(
                name, schema, lambda given: outputs_of(function.winner, given), function.counts
            )
            self.step_op = self._step.op

    def run_winner(self, *inputs: Any) -> Any:
        fixed = with_fixed_sizes(inputs)
        self._require_apart_if_compiling(fixed)
        with without_autocast(fixed) if self.trains else nullcontext():
            return self._as_outputs(self._result(self.function.winner, fixed), fixed)

    def _run_original(self, *inputs: Any) -> Any:
        result = self._result(self.function.original, inputs)
        require_result(self.returns, result, inputs, self._names)
        return self._as_outputs(result, inputs)

    def _watch_original(self, *inputs: Any) -> Any:
        with self._forwards.checking(inputs) as is_due, ExitStack() as checks:
            if is_due:
                checks.enter_context(refusing_other_writes(self._named(inputs), self.mutates))
            # A traced backward pass has no real run in which to notice.
            if is_due and self.gradients == "reference" and not (self.is_random or self.mutates):
                checks.enter_context(refusing_random_numbers())
            return self._run_original(*inputs)

    def _require_apart_if_compiling(self, inputs: Sequence[Any]) -> None:
        if self.mutates and isinstance(tensors_in(inputs)[0], FakeTensor):
            require_apart(self._named(inputs), self.mutates)

    def _named(self, inputs: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self._names, inputs, strict=True))

    def _as_outputs(self, result: Any, inputs: Sequence[Any]) -> Any:
        outputs: list[torch.Tensor] = []
        for output in op_outputs(self.returns, result):
            # An op's outputs may share memory neither with its inputs nor with each other.
            is_shared = any(shares_memory(output, other) for other in tensors_in([inputs, outputs]))
            outputs.append(output.clone() if is_shared else output)
        return tuple(outputs) if len(outputs) > 1 else next(iter(outputs), None)

    def _result(self, version: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        return version(**from_op_inputs(self.signature, inputs))

    def _custom_op(
        self, suffix: str, schema: str, run: Callable[..., Any], shapes_of: Callable[..., Any]
    ) -> Any:
        name, version = self.name + suffix, "original" if suffix == "_original" else "winner"

        def call(*inputs: Any) -> Any:
            self.function.counts[version] += 1
            guard = refusing_to_capture_a_seed(inputs) if self.is_random else nullcontext()
            with launches("direct"), guard:
                return run(*inputs)

        def shapes(*inputs: Any) -> Any:
            self._require_apart_if_compiling(inputs)
            return shapes_of(*inputs)

        op = torch.library.custom_op(name, call, mutates_args=self.mutates, schema=schema)
        op.register_fake(shapes)
        if self.is_random and not self.mutates:  # Or the compiler merges two like calls into one.
            op.register_effect(torch._library.effects.EffectType.ORDERED)
        return op

    def _backward(self, parameters: str) -> Backward:
        def forward(inputs: list[Any]) -> list[torch.Tensor]:
            if self.is_random:
                raise UnrecordedCall(RANDOM_BACKWARD)
            return op_outputs(self.returns, self._result(self.function.fallback, inputs))

        def watched_forward(inputs: list[Any]) -> list[torch.Tensor]:
            watch = self._backwards.checking(inputs)
            with watch as is_due, refusing_random_numbers() if is_due else nullcontext():
                return forward(inputs)

        if self.gradients == "reference":
            return traced_backward(forward)
        original = watched_forward if self.gradients == "original" else None
        return opaque_backward(f"{self.name}_backward", parameters, original)


def register_gradients(op: Any, backward: Backward) -> None:
    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.numbers = [None if isinstance(value, torch.Tensor) else value for value in inputs]
        ctx.save_for_backward(*tensors_in(inputs))

    def restore(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tensors = iter(ctx.saved_tensors)
        inputs = [next(tensors) if number is None else number for number in ctx.numbers]
        found = iter(backward(list(upstream), list(ctx.needs_input_grad), *inputs))
        return tuple(next(found) if wanted else None for wanted in ctx.needs_input_grad)

    op.register_autograd(restore, setup_context=save)


def traced_backward(forward: Forward) -> Backward:
    """Differentiates plain PyTorch, which a compiler can fuse, to any order."""

    def leaf(tensor: torch.Tensor) -> torch.Tensor:
        keeps_graph = torch.is_grad_enabled()
        return tensor.view_as(tensor) if keeps_graph else tensor.detach().requires_grad_()

    def backward(upstream: list[torch.Tensor], wanted: list[bool], *inputs: Any) -> list[Any]:
        values = [leaf(value) if wanted[at] else value for at, value in enumerate(inputs)]
        return differentiate(forward, values, wanted, upstream)

    return backward


def opaque_backward(name: str, parameters: str, forward: Forward | None) -> Backward:
    """Differentiates Triton code, which may change its arguments, inside an op of its own."""
    dense_copy = partial(torch.clone, memory_format=torch.contiguous_format)

    def backward(upstream: list[torch.Tensor], wanted: list[bool], *inputs: Any) -> list[Any]:
        if forward is None:
            raise RuntimeError(NO_BACKWARD)
        with autograd_inside_an_op():
            values = [
                value.detach().clone().requires_grad_() if wanted[at] else value
                for at, value in enumerate(inputs)
            ]
            gradients = differentiate(forward, values, wanted, list(map(dense_copy, upstream)))
        return list(map(dense_copy, gradients))

    def shapes(upstream: list[torch.Tensor], wanted: list[bool], *inputs: Any) -> list[Any]:
        return [value.new_empty(value.shape) for at, value in enumerate(inputs) if wanted[at]]

    schema = f"(Tensor[] upstream_, bool[] wanted_, {parameters}) -> Tensor[]"
    op = torch.library.custom_op(name, backward, mutates_args=(), schema=schema)
    op.register_fake(shapes)
    return op


def differentiate(
    forward: Forward, values: list[Any], wanted: list[bool], upstream: list[Any]
) -> list[Any]:
    """Runs `forward` under autograd, and returns the gradients of the wanted values."""
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        pairs = zip(forward(values), upstream, strict=True)
    recorded = [(output, gradient) for output, gradient in pairs if output.requires_grad]
    if not recorded:
        raise RuntimeError(NO_BACKWARD)
    outputs, gradients = zip(*recorded, strict=True)
    inputs = [value for at, value in enumerate(values) if wanted[at]]
    options = {"create_graph": keeps_graph, "materialize_grads": True}
    return list(torch.autograd.grad(outputs, inputs, gradients, **options))
