"""Registers the winner as a PyTorch op, and the original as a second one to fall back to."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from flopsmith.worker.export.carried.arguments import from_op_inputs, op_outputs, tensors_of
from flopsmith.worker.export.carried.gradients import (
    opaque_backward,
    register_gradients,
    traced_backward,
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

    def register(self, body: Callable[..., Any]) -> Any:
        self.calls: list[dict[str, Any]] = VERIFIED["calls"][self.name]
        self.form = self.calls[0]["arguments"]
        self.function.operators.append(self)
        schema = torch.library.infer_schema(body, mutates_args=self.mutates)
        if INTERPRETING or not self.is_traceable:
            op = self._opaque(self.name, schema, self.run_winner)
        else:
            op = torch.library.triton_op(self.name, body, mutates_args=self.mutates)
        fallback = self._opaque(f"{self.name}_original", schema, self._run_original)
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
        return self._run(self.function.winner, [with_fixed_sizes(each) for each in inputs])

    def _run_original(self, *inputs: Any) -> Any:
        return self._run(self.function.original, inputs)

    def _run(self, version: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        outputs: list[torch.Tensor] = []
        for each in self._outputs(version, inputs):
            # An op's outputs may share memory neither with its inputs nor with each other.
            is_shared = any(_shares_memory(each, e) for e in (*tensors_of(inputs), *outputs))
            outputs.append(each.clone() if is_shared else each)
        return tuple(outputs) if len(outputs) > 1 else next(iter(outputs), None)

    def _outputs(self, version: Callable[..., Any], inputs: Sequence[Any]) -> list[torch.Tensor]:
        return op_outputs(self.returns, version(**from_op_inputs(self.form, iter(inputs))))

    def _opaque(self, name: str, schema: str, run: Callable[..., Any]) -> Any:
        def call(*inputs: Any) -> Any:
            with launches("direct"):
                return run(*inputs)

        op = torch.library.custom_op(name, call, mutates_args=self.mutates, schema=schema)
        op.register_fake(functools.partial(output_shapes, run))
        return op

    def _backward(self, parameters: str) -> Callable[..., list[torch.Tensor]]:
        def forward(inputs: list[Any]) -> list[torch.Tensor]:
            return self._outputs(self.function.reference or self.function.original, inputs)

        if self.gradients == "reference":
            return traced_backward(forward)
        has_backward = self.gradients == "original"
        return opaque_backward(
            f"{self.name}_backward", parameters, forward if has_backward else None
        )


def _shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]
