"""Runs a module's `forward` as a function of its weights, which are then inputs of the op."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch


def settings_of(kind: type, args: Iterable[Any], kwargs: dict[str, Any]) -> str:
    """The same for two modules that were built alike, however the arguments were passed."""
    bound = inspect.signature(kind).bind(*args, **kwargs)
    bound.apply_defaults()
    return repr(dict(bound.arguments))


def weight_names(model: torch.nn.Module) -> list[str]:
    names: dict[torch.Tensor, str] = {}
    for prefix, module in model.named_modules():
        for table in (module._parameters, module._buffers, vars(module)):
            for name, each in table.items():
                if isinstance(each, torch.Tensor):
                    names.setdefault(each, f"{prefix}.{name}".lstrip("."))
    return list(names.values())


def weights_of(model: torch.nn.Module, names: list[str]) -> dict[str, Any]:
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
    for args, kwargs in inits:
        model = _empty_module(kind, args, kwargs)
        places = _places_in(model, _empty_module(original, args, kwargs))
        models[settings_of(original, args, kwargs)] = model, places

    def forward(settings: str, weights: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        model, places = models[settings]
        tensors = {place: weights[name] for place, name in places.items()}
        return torch.func.functional_call(model, tensors, args, kwargs)

    return forward


def _empty_module(kind: type, args: Any, kwargs: dict[str, Any]) -> Any:
    with torch.random.fork_rng(devices=[]):
        try:
            with torch.device("meta"):
                return kind(*args, **kwargs).eval()
        except RuntimeError:  # It reads the values that it makes.
            return kind(*args, **kwargs).eval()


def _places_in(model: torch.nn.Module, original: torch.nn.Module) -> dict[str, str]:
    """For each tensor of `model`, the original's of that name, or else the next of its shape."""
    own, theirs = (weights_of(each, weight_names(each)) for each in (model, original))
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
