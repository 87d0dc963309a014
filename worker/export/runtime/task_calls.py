"""The call at one shape of a task, made and compared by the judge's own code."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from flopsmith.protocol.failures import Refused
from flopsmith.worker.runtime.calls import (
    Caller,
    draw_inputs,
    flatten,
    learnable,
    names_in,
    upstream_for,
    with_leaves,
)
from flopsmith.worker.runtime.compare import Inexact, Tolerance
from flopsmith.worker.runtime.expected import (
    Draw,
    Expected,
    Outcome,
    expected_of_pytorch,
    expected_of_triton,
    judge_draws,
    results_of,
)
from flopsmith.worker.tensors import Arguments, copy_of, map_tensors, same_bytes, tensors_in
from flopsmith.worker.training import in_training, training_inputs

Surroundings = Callable[[], AbstractContextManager[Any]]
"""Entered around the user's code. Without a GPU it stands in for one."""
Version = Callable[[Arguments], Any]
"""Makes a call on one version of the code, and returns what is to be compared."""


class WrongNumbers(AssertionError):
    """A result is wrong. That is worse than an error, because nothing would tell the caller."""


class NoGradient(RuntimeError):
    """No output of a call has a gradient."""


class TaskCall:
    """The call that a task makes at one shape, on inputs that are drawn once."""

    def __init__(
        self,
        task: Any,
        shape: dict[str, Any],
        device: str,
        surroundings: Surroundings = nullcontext,
        draw: Callable[[dict[str, Any], int, str], Arguments] | None = None,
    ) -> None:
        """`task` is an imported task.py. `draw(shape, seed, device)` replaces its `make_inputs`."""
        self.device, self._task, self._shape = device, task, shape
        self.surroundings = surroundings
        self._draw_inputs = draw or partial(draw_inputs, partial(_flat_inputs, task))
        self._first = self._draw(seed=0)
        self.how: dict[str, Any] = self._first[-1]
        self.function: str = self.how["function"]
        self.names = names_in(self._first)
        self.wrt: list[str] = self.how.get("wrt") or []
        self.is_trained = bool(self.wrt) and is_training(task)
        """Whether the run timed the backward pass of such a call."""
        library_calls = bool(getattr(task, "LIBRARY_CALLS", False))
        self.has_pytorch_reference = callable(task.reference) or library_calls

    def arguments(self) -> Arguments:
        """The same values each time, in new tensors."""
        return copies_of(self._first)

    def other_arguments(self) -> Arguments:
        """Of another draw."""
        return self._draw(seed=2**16)

    def caller(self, function: Any, prepare: Callable[[Any], Any] = lambda f: f) -> Caller:
        """Calls `function` where the task names its own."""
        for name in reversed(self.function.split(".")):
            function = SimpleNamespace(**{name: function})
        return Caller(function, prepare)

    def reference_or(self, original: Caller) -> Caller:
        """Calls the task's `reference` function, or `original` in a task that has none."""
        return self.caller(self._task.reference) if callable(self._task.reference) else original

    def require(self, version: Version, reference: Version, is_pytorch: bool) -> None:
        """Raises `WrongNumbers` where the judge would refuse. Only `reference` is surrounded."""
        seeds = iter(range(1, 2**16))

        def attempt(arguments: Arguments, nudged: bool) -> Draw:
            expected = self._expected(self.surrounded(reference), arguments, is_pytorch, nudged)
            inputs = copies_of(arguments)
            results = results_of(version(inputs), inputs, expected.mutated)
            if others := set(_changed(inputs, arguments)) - set(expected.mutated):
                raise WrongNumbers(f"it changed input tensor {min(others)}, unlike the reference")
            return expected, results

        try:
            expected, results = first = attempt(self._first, nudged=False)
            try:
                expected.judge(results)
            except Inexact:  # As in the judge, Triton code runs a second time only if need be.
                first = first if is_pytorch else attempt(self._first, nudged=True)
                judge_draws(first, lambda: attempt(self._draw(next(seeds)), nudged=True))
        except Refused as refusal:
            raise WrongNumbers(str(refusal)) from None

    def surrounded(self, version: Version) -> Version:
        return surrounded(version, self.surroundings)

    def _expected(
        self, reference: Version, arguments: Arguments, is_pytorch: bool, nudged: bool
    ) -> Expected:
        declared, tf32 = (getattr(self._task, name, None) for name in ("TOLERANCE", "TF32"))
        limits = declared and Tolerance(declared["atol"], declared["rtol"]), bool(tf32)
        if is_pytorch:
            return expected_of_pytorch(lambda *inputs: reference(inputs), arguments, *limits)
        rounded = getattr(self._task, "ROUNDED", None)
        return expected_of_triton(partial(_outcome, reference), arguments, *limits, nudged, rounded)

    def _draw(self, seed: int) -> Arguments:
        with self.surroundings():
            return self._draw_inputs(self._shape, seed, self.device)


def is_training(task: Any) -> bool:
    return getattr(task, "TIMED_MODE", None) == "training"


def _flat_inputs(task: Any, /, **shape: Any) -> Arguments:
    if hasattr(task, "TIMED_MODE"):
        make_inputs = training_inputs(task, Caller(task) if hasattr(task, "ModelNew") else None)
        return make_inputs(**in_training(shape) if is_training(task) else shape)
    made = task.make_inputs(**shape)
    if callable(task.reference):
        made = {"function": "run", "args": {f"input {at}": value for at, value in enumerate(made)}}
    return flatten(made)


def surrounded(function: Callable[..., Any], surroundings: Surroundings) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with surroundings():
            return function(*args, **kwargs)

    return call


def inference(caller: Caller, arguments: Arguments) -> Any:
    with torch.no_grad():
        return caller.forward(arguments)


def _not_a_leaf(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same gaps, or the call would be none that was verified."""
    if not tensor.requires_grad:
        return tensor
    if 0 in tensor.stride():
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


class AutogradCall:
    """A call under autograd, in which the arguments and weights `wrt` need gradients."""

    def __init__(self, caller: Caller, wrt: list[str], arguments: Arguments) -> None:
        self._arguments, self._leaves = with_leaves(copies_of(arguments), wrt)
        with torch.enable_grad():
            # Autograd lets nothing change a leaf in place.
            inputs = map_tensors(_not_a_leaf, self._arguments)
            versions = {tensor: tensor._version for tensor in tensors_in(inputs)}
            outputs = tensors_in(caller.forward(inputs))
        changed = [tensor for tensor, version in versions.items() if tensor._version != version]
        self._untouched = set(versions) - set(changed)
        self.outputs = [t for t in dict.fromkeys([*outputs, *changed]) if t.requires_grad]
        """The outputs that have gradients, and the inputs that were changed in place."""

    @property
    def computes_a_differentiable_output(self) -> bool:
        return bool(set(self.outputs) - self._untouched)

    def gradients(self, other_leaves: Sequence[torch.Tensor] = ()) -> list[torch.Tensor]:
        """The gradient of each leaf, which is zero where none arrives."""
        leaves = [*self._leaves, *other_leaves]
        return self._backward(self.outputs, leaves, upstream_for(self.outputs, self._arguments))

    def second_derivatives(self) -> list[torch.Tensor]:
        """Differentiates twice, with an upstream gradient that depends on the outputs."""
        with torch.enable_grad():
            pairs = zip(self.outputs, upstream_for(self.outputs, self._arguments), strict=True)
            upstream = [output * pattern for output, pattern in pairs]
            first = self._backward(self.outputs, self._leaves, upstream, create_graph=True)
        first = [gradient for gradient in first if gradient.requires_grad]
        return self._backward(first, self._leaves, upstream_for(first, self._arguments))

    @staticmethod
    def _backward(
        outputs: list[torch.Tensor],
        leaves: list[torch.Tensor],
        upstream: list[torch.Tensor],
        create_graph: bool = False,
    ) -> list[torch.Tensor]:
        if not (outputs and leaves):
            raise NoGradient("no output has a gradient")
        found = torch.autograd.grad(
            outputs, leaves, upstream, create_graph=create_graph, materialize_grads=True
        )
        return list(found)


def all_gradients(caller: Caller, arguments: Arguments) -> list[torch.Tensor]:
    """The gradients that the call asks for, or else all that it can have."""
    possible = learnable(caller, arguments)
    wrt = [name for name in arguments[-1].get("wrt") or possible if name in possible]
    return AutogradCall(caller, wrt, arguments).gradients()


def copies_of(arguments: Arguments) -> Arguments:
    return tuple(map_tensors(copy_of, arguments))


def _outcome(version: Version, arguments: Arguments) -> Outcome:
    """Runs Triton code. Only the values of its inputs show which of them it writes."""
    inputs = copies_of(arguments)
    result = version(inputs)
    mutated = _changed(inputs, arguments)
    return Outcome("", results_of(result, inputs, mutated), mutated, [])


def _changed(now: Arguments, before: Arguments) -> list[int]:
    pairs = enumerate(zip(tensors_in(now), tensors_in(before), strict=True))
    return [index for index, pair in pairs if not same_bytes(*pair)]
