"""A task in training mode: which of its inputs need gradients, and its random upstream ones."""

import inspect
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from flopsmith.worker.no_gpu import real_device
from flopsmith.worker.runtime.backward import with_options
from flopsmith.worker.runtime.calls import Caller, flatten, learnable, options_of
from flopsmith.worker.tensors import Arguments, map_tensors, tensors_in

UPSTREAM = "upstream gradient"
"""Its name among a call's inputs."""


def needs_gradients(arguments: Arguments) -> bool:
    return bool(options_of(arguments).get("wrt"))


def in_training(shape: dict[str, Any]) -> dict[str, Any]:
    """With `gradients`, which are on unless the shape turns them off."""
    given = shape.get("gradients", True)
    return shape | {"gradients": {"True": True, "False": False}.get(given, given)}


def without_gradients(shape: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in shape.items() if name != "gradients"}


def as_described(reference: Callable[..., Any], prepare: Any = lambda f: f) -> Caller:
    """Makes the described calls of a task that has a `reference` function."""
    return Caller(SimpleNamespace(run=reference), prepare)


def training_inputs(task: ModuleType, original: Caller | None) -> Callable[..., Arguments]:
    """A `make_inputs` that describes each call, and whose shapes may have `gradients`.

    `original` is the user's code, if that can be imported here.
    """
    names = [] if isinstance(task.reference, str) else parameter_names(task.reference)
    fixed = [name for name, domain in getattr(task, "DOMAIN", {}).items() if domain == "fixed"]

    def make_inputs(**shape: Any) -> Arguments:
        if isinstance(task.reference, str) and _chooses_gradients(task, shape):
            return flatten(task.make_inputs(**shape))
        gradients = shape.pop("gradients", False)
        with torch.enable_grad():  # Or `requires_grad` would not outlive a cast.
            made = task.make_inputs(**shape)
        if not isinstance(task.reference, str):
            if not isinstance(made, tuple | list):
                raise TypeError(f"make_inputs must return a tuple, not a {type(made).__name__}")
            unnamed = (f"argument {at}" for at in range(len(names), len(made)))
            made = {"function": "run", "args": dict(zip([*names, *unnamed], made, strict=False))}
        arguments = flatten(made)
        if not gradients or needs_gradients(arguments):
            return arguments if gradients else with_options(arguments, wrt=[])
        wrt = _asked_for(made) or [n for n in learnable(original, arguments) if n not in fixed]
        if not wrt:
            raise ValueError(
                "training mode needs a float input to differentiate, and there is none that "
                'is not "fixed" in DOMAIN'
            )
        return with_options(arguments, wrt=wrt, strided_upstream=gradients == "strided")

    return make_inputs


def parameter_names(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # A built-in, such as `reference = torch.relu`.
        return []
    return [given.name for given in parameters if given.kind < given.VAR_POSITIONAL]


def _chooses_gradients(task: ModuleType, shape: dict[str, Any]) -> bool:
    """Whether the function that makes this call takes `gradients`, as a recorded one may."""
    function = getattr(task, str(shape.get("call")), task.make_inputs)
    return "gradients" in inspect.signature(function).parameters


def _asked_for(call: dict[str, Any]) -> list[str]:
    """The arguments that were made with `requires_grad`, in a call without weights."""
    given = {} if call.get("weights") else call.get("args", {}) | call.get("kwargs", {})
    return [name for name in given if any(t.requires_grad for t in tensors_in(given[name]))]


def forward_only(arguments: Arguments) -> Arguments:
    """The call without its backward pass. It returns one tensor for each of its result's.

    Those that have a gradient keep their graph, and the others are empty masks.
    """
    return with_options(arguments, forward_only=True)


def layouts_of(outputs: list[Tensor]) -> list[Tensor | None]:
    """For what a `forward_only` call returns, the upstream gradients without their values."""
    return [torch.empty_like(t, device="meta") if t.is_floating_point() else None for t in outputs]


def with_upstream(arguments: Arguments, layouts: list[Tensor | None], seed: int = 0) -> Arguments:
    """The call with standard normal upstream gradients, on the device of its other inputs."""
    device = real_device(tensors_in(arguments)[0])
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)

    def draw(layout: Tensor) -> Tensor:
        values = torch.empty_like(layout, dtype=torch.float32, device=device)
        return values.normal_(generator=generator).to(layout.dtype)

    return with_options(arguments, upstream=map_tensors(draw, layouts))


def completed(function: Callable[..., Any], arguments: Arguments) -> Arguments:
    """A call without values, with the upstream gradients that it lacks, if it has a backward."""
    if not needs_gradients(arguments) or "upstream" in arguments[-1]:
        return arguments
    return with_upstream(arguments, layouts_of(function(*forward_only(arguments))))
