"""Registers the winner as a PyTorch op, and the original as a second one to fall back to."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from flopsmith.worker.export.carried.arguments import (
    flags_in,
    from_op_inputs,
    op_inputs,
    op_outputs,
    tensors_of,
)
from flopsmith.worker.export.carried.gradients import (
    opaque_backward,
    register_gradients,
    traced_backward,
)
from flopsmith.worker.export.carried.guarding import (
    FirstCalls,
    random_gradients,
    refusing_other_writes,
    refusing_random_numbers,
    refusing_to_capture_a_seed,
    require_apart,
    require_result,
    shares_memory,
)
from flopsmith.worker.export.carried.launching import launches
from flopsmith.worker.export.carried.machines import INTERPRETING, VERIFIED
from flopsmith.worker.export.carried.shapes import output_shapes, with_fixed_sizes


@dataclass
class Exported:
    """One function of the user's. Its versions all take its arguments by name."""

    winner: Callable[..., Any]
    original: Callable[..., Any]
    reference: Callable[..., Any] | None = None
    """The task's, in plain PyTorch, for an original that has no backward of its own."""
    heeds_autocast: bool = False
    operators: list["Operator"] = field(default_factory=list)


@dataclass
class Operator:
    """The calls of one function that differ only in their tensors and numbers."""

    name: str
    function: Exported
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

    def register(self, body: Callable[..., Any]) -> Any:
        self.calls: list[dict[str, Any]] = VERIFIED["calls"][self.name]
        self.form = self.calls[0]["arguments"]
        self.flags = flags_in([op_inputs(self.form, each["arguments"]) for each in self.calls])
        self._names = list(inspect.signature(body).parameters)
        self._forwards, self._backwards = FirstCalls(), FirstCalls()
        self.function.operators.append(self)
        schema = torch.library.infer_schema(body, mutates_args=self.mutates)
        if INTERPRETING or not self.is_traceable or self.is_random:
            op = self._opaque(self.name, schema, self.run_winner, self.run_winner)
        else:
            op = torch.library.triton_op(self.name, body, mutates_args=self.mutates)
        fallback = self._opaque(
            f"{self.name}_original", schema, self._watch_original, self._run_original
        )
        if not self.mutates:
            backward = self._backward(schema[1 : schema.rindex(") ->")])
            register_gradients(op, backward)
            register_gradients(fallback, backward)
        namespace, _, name = self.name.partition("::")
        self.winner_op, self.original_op = (
            getattr(getattr(torch.ops, namespace), each).default
            for each in (name, f"{name}_original")
        )
        return op

    def run_winner(self, *inputs: Any) -> Any:
        fixed = [with_fixed_sizes(each) for each in inputs]
        self._require_apart_if_compiling(fixed)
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
        if self.mutates and isinstance(tensors_of(inputs)[0], FakeTensor):
            require_apart(self._named(inputs), self.mutates)

    def _named(self, inputs: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self._names, inputs, strict=True))

    def _as_outputs(self, result: Any, inputs: Sequence[Any]) -> Any:
        outputs: list[torch.Tensor] = []
        for each in op_outputs(self.returns, result):
            # An op's outputs may share memory neither with its inputs nor with each other.
            is_shared = any(shares_memory(each, e) for e in (*tensors_of(inputs), *outputs))
            outputs.append(each.clone() if is_shared else each)
        return tuple(outputs) if len(outputs) > 1 else next(iter(outputs), None)

    def _result(self, version: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        return version(**from_op_inputs(self.form, iter(inputs)))

    def _opaque(
        self, name: str, schema: str, run: Callable[..., Any], run_for_shapes: Callable[..., Any]
    ) -> Any:
        def call(*inputs: Any) -> Any:
            guard = refusing_to_capture_a_seed(inputs) if self.is_random else nullcontext()
            with launches("direct"), guard:
                return run(*inputs)

        def shapes(*inputs: Any) -> Any:
            self._require_apart_if_compiling(inputs)
            return output_shapes(run_for_shapes, *inputs)

        op = torch.library.custom_op(name, call, mutates_args=self.mutates, schema=schema)
        op.register_fake(shapes)
        if self.is_random and not self.mutates:  # Or the compiler merges two like calls into one.
            op.register_effect(torch._library.effects.EffectType.ORDERED)
        return op

    def _backward(self, parameters: str) -> Callable[..., list[torch.Tensor]]:
        def forward(inputs: list[Any]) -> list[torch.Tensor]:
            if self.is_random:
                raise random_gradients()
            version = self.function.reference or self.function.original
            return op_outputs(self.returns, self._result(version, inputs))

        def watched_forward(inputs: list[Any]) -> list[torch.Tensor]:
            with self._backwards.checking(inputs) as is_due, ExitStack() as checks:
                if is_due:
                    checks.enter_context(refusing_random_numbers())
                return forward(inputs)

        if self.gradients == "reference":
            return traced_backward(forward)
        has_backward = self.gradients == "original"
        return opaque_backward(
            f"{self.name}_backward", parameters, watched_forward if has_backward else None
        )
