"""Runs a module's `forward` as a function of its weights, which are then inputs of the op."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch

from flopsmith.worker.runtime.calls import weights_of


def settings_of(kind: type, args: Iterable[Any], kwargs: dict[str, Any], training: bool) -> str:
    """The same for two modules that were built alike, however the arguments were passed."""
    bound = inspect.signature(kind).bind(*args, **kwargs)
    bound.apply_defaults()
    return repr(dict(bound.arguments)) + ", in training mode" * training


def weights_named(model: torch.nn.Module, names: list[str]) -> dict[str, Any]:
    """In a way that `torch.compile` can trace."""
    weights = {}
    for name in names:
        found: Any = model
        for part in name.split("."):
            found = getattr(found, part)
        weights[name] = found
    return weights


def functional(kind: type, original: type, inits: list[Any]) -> Callable[..., Any]:
    """`kind`'s forward, as `f(settings, weights, *args, **kwargs)` with the original's weights."""
    models = {}
    for args, kwargs, training in inits:
        model = _empty_module(kind, args, kwargs).train(training)
        places = _places_in(model, _empty_module(original, args, kwargs))
        models[settings_of(original, args, kwargs, training)] = model, places

    def forward(settings: str, weights: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        model, places = models[settings]
        tensors = {place: weights[name] for place, name in places.items()}
        return torch.func.functional_call(model, tensors, args, kwargs)

    return forward


def _empty_module(kind: type, args: Any, kwargs: dict[str, Any]) -> Any:
    with torch.random.fork_rng(devices=[]):
        try:
            with torch.device("meta"):
                return kind(*args, **kwargs)
        except RuntimeError:  # It reads the values that it makes.
            return kind(*args, **kwargs)


def _places_in(model: torch.nn.Module, original: torch.nn.Module) -> dict[str, str]:
    """For each tensor of `model`, the original's of that name, or else the next of its shape."""
    own, theirs = weights_of(model), weights_of(original)
    places = {
        name: name for name in own if name in theirs and own[name].shape == theirs[name].shape
    }
    for name in (each for each in own if each not in places):
        free = (each for each in theirs if each not in places.values())
        alike = next((each for each in free if theirs[each].shape == own[name].shape), None)
        if alike is None:
            raise TypeError(f"the winner keeps a tensor of its own, {name}, which is no op input")
        places[name] = alike
    return places
