"""Calls that name their function, its keywords and its weights, for code that has no `run`.

`make_inputs` describes such a call in a dict. Between processes it is a tuple like any other
task's inputs: the values, and last a dict that says how to pass them.
"""

import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import reduce
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from flopsmith.protocol.failures import Refused
from flopsmith.worker.no_gpu import Redirect, real_device
from flopsmith.worker.runtime.backward import ForwardPass, fixed_gradient
from flopsmith.worker.runtime.call_objects import CallObjects, numbers_in
from flopsmith.worker.runtime.passing import held, passed
from flopsmith.worker.tensors import Arguments, copy_of, describe, map_tensors, tensors_in

_GROUPS = ("args", "kwargs", "weights")
_OPTIONS = (
    *("init", "grid", "wrt", "strided_upstream", "seed", "training", "default_device"),
    *("packed", "buffers", "other_settings", "objects"),
)

_Slot = tuple[dict[str, Any], str]
"""Where a module keeps a tensor."""


def draw_inputs(
    make_inputs: Callable[..., Any], shape: dict[str, Any], seed: int, device: str
) -> Arguments:
    seed_all(seed)
    # A seed that the task sets itself would be no secret.
    unseeded = patch.object(torch, "manual_seed", lambda _: torch.default_generator)
    # A distribution that checks its parameters reads them, and so could not draw on `meta`.
    with unseeded, patch.object(torch.distributions.Distribution, "_validate_args", False):
        arguments = _made(make_inputs, shape, device)
    if not isinstance(arguments, tuple | list):
        raise TypeError(f"make_inputs must return a tuple, not a {type(arguments).__name__}")
    return tuple(map_tensors(lambda tensor: copy_of(tensor, device), arguments))


def seed_all(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


def _made(make_inputs: Callable[..., Any], shape: dict[str, Any], device: str) -> Any:
    try:
        with torch.device(device), Redirect(device, pretending=False):
            return make_inputs(**shape)
    except Exception:
        # Code that reads its own values, or goes through NumPy, may need the CPU.
        if device == "cpu":
            raise
        return _made(make_inputs, shape, "cpu")


def flatten(call: Any) -> Arguments:
    if not (isinstance(call, dict) and isinstance(call.get("function"), str)):
        raise TypeError('make_inputs must return a dict such as {"function": "f", "args": {...}}')
    if unknown := call.keys() - {"function", *_GROUPS, *_OPTIONS}:
        raise TypeError(f"make_inputs returns the unknown key {min(unknown)!r}")
    if (args := held(call.get("args", {}), call.get("buffers", []))) is not None:
        call = call | {"args": args, "is_held": True}
    how = {**call, **{group: list(call.get(group, {})) for group in _GROUPS}}
    return (*(value for group in _GROUPS for value in call.get(group, {}).values()), how)


def unflatten(arguments: Arguments) -> dict[str, Any]:
    """The call as `make_inputs` described it."""
    values, how = iter(arguments), arguments[-1]
    return {**how, **{group: {name: next(values) for name in how[group]} for group in _GROUPS}}


def options_of(arguments: Arguments) -> dict[str, Any]:
    """The dict that ends a described call. Empty for the inputs of any other task."""
    how = arguments[-1] if arguments else None
    return how if isinstance(how, dict) and {"function", *_GROUPS} <= how.keys() else {}


def names_in(arguments: Arguments) -> list[str]:
    return [name for group in _GROUPS for name in arguments[-1][group]]


def positional(arguments: Arguments) -> list[Any]:
    """The positional arguments, as the function gets them."""
    how, args = arguments[-1], list(_grouped(arguments)[0].values())
    if how.get("is_held"):
        args = passed(args, next(map(real_device, tensors_in(arguments)), torch.device("cpu")))
    return [tuple(args)] if how.get("packed") else args


def signature_of(arguments: Arguments) -> str:
    how, (args, kwargs, _) = arguments[-1], _grouped(arguments)
    args = passed(args, torch.device("meta")) if how.get("is_held") else args
    given = [f"{name}: {describe(value)}" for name, value in args.items()]
    given = [f"data=({', '.join(given)})"] if how.get("packed") else given
    given += [f"{name}={describe(value)}" for name, value in kwargs.items()]
    target = how["function"]
    if "init" in how:
        init = [*map(repr, how["init"]["args"])]
        init += [f"{name}={value!r}" for name, value in how["init"]["kwargs"].items()]
        target += f"({', '.join(init)})"
    if "grid" in how:
        target += f"[{how['grid']}]"
    return f"{target}({', '.join(given)})"


class Bound(NamedTuple):
    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    objects: CallObjects | None = None

    def __call__(self) -> Any:
        result = self.function(*self.args, **self.kwargs)
        return self.objects.outcome(result) if self.objects else result


class Caller:
    """Makes described calls on one module. `prepare` may wrap each function, once."""

    def __init__(self, module: Any, prepare: Callable[[Any], Any] = lambda f: f) -> None:
        self._module, self._prepare = module, prepare
        self._targets: dict[str, tuple[Callable[..., Any], list[list[_Slot]]]] = {}

    def __call__(self, *arguments: Any) -> Any:
        if (how := arguments[-1]).get("numbers_only"):
            return numbers_in(self._without_values(how), how)
        if how.get("wrt"):
            return self._with_gradients(arguments)
        return self.forward(arguments)

    def forward(self, arguments: Arguments) -> Any:
        """The call alone, whatever gradients it asks for."""
        how = arguments[-1]
        with self.bound(arguments) as call:
            if "seed" in how:
                seed_all(how["seed"])
            result = call()
        return None if "grid" in how else result

    @contextmanager
    def bound(self, arguments: Arguments, built_for: str | None = None) -> Iterator[Bound]:
        """The function with its arguments. A module holds the call's weights meanwhile.

        It is built on the arguments' device, or on `built_for`.
        """
        how, (args, kwargs, weights) = arguments[-1], _grouped(arguments)
        device = next(map(real_device, tensors_in(arguments)), torch.device("cpu"))
        device = torch.device(built_for) if built_for else device
        init = map_tensors(describe, how.get("init"))
        # With their shapes, or a module that was built for some weights would take any others.
        shapes = {name: weight.shape for name, weight in weights.items()}
        objects = CallObjects(how, self._module, device) if "objects" in how else None
        key = repr([init, device, shapes, *map(how.get, ("function", "grid", "training"))])
        key += how.get("objects", "")
        if key not in self._targets:
            self._targets[key] = self._target(how, weights, device)
        function, slots = self._targets[key]
        _fill(slots, list(weights.values()))
        try:
            given = objects.arguments(function, args, kwargs) if objects else None
            with device if how.get("default_device") else nullcontext():
                yield Bound(function, *given or (positional(arguments), kwargs), objects)
        finally:
            _fill(slots, [None] * len(slots))

    def _with_gradients(self, arguments: Arguments) -> Any:
        """`interleaved` has further calls, and `retained` asks for a second backward pass.

        With `in_order`, the same results come from one forward and one backward pass at a time,
        in which the `frozen` inputs need gradients too. Any sound original can do that.
        """
        how = arguments[-1]
        if how.get("forward_only"):
            outputs, none = self._recorded(arguments).outputs, tensors_in(arguments)[0].new_empty
            return [none(0, dtype=torch.bool) if one is None else one for one in outputs]
        calls = [arguments, *how.get("interleaved", ())]
        if how.get("in_order"):
            calls *= 2 if how.get("retained") else 1
            results = [self._backward(self._recorded(call), len(calls) > 1) for call in calls]
        else:
            passes = [self._recorded(call) for call in calls]
            results = [self._backward(passes[0], retain_graph=True)] if how.get("retained") else []
            results += map(self._backward, passes)
        return results if len(results) > 1 else results[0]

    def _recorded(self, arguments: Arguments) -> ForwardPass:
        how = arguments[-1]
        arguments, leaves = with_leaves(arguments, how["wrt"])
        arguments, spare = with_leaves(arguments, how.get("frozen", []) * how.get("in_order", 0))
        with torch.enable_grad():
            return ForwardPass(arguments, leaves, spare, self.forward(arguments))

    def _backward(self, recorded: ForwardPass, retain_graph: bool = False) -> Any:
        # A module's backward pass may read its weights again, as under checkpointing.
        has_weights = recorded.arguments[-1]["weights"]
        with self.bound(recorded.arguments) if has_weights else nullcontext():
            return recorded.backward(retain_graph)

    def _target(
        self, how: dict[str, Any], weights: dict[str, Tensor], device: torch.device
    ) -> tuple[Callable[..., Any], list[list[_Slot]]]:
        name = how["function"]
        try:
            found: Any = reduce(getattr, name.split("."), self._module)
        except AttributeError:
            return self._entry_point(how), []
        if "grid" in how:
            return found[how["grid"]], []
        if "init" not in how:
            return self._prepare(found), []
        # Building a module is no part of a call, and must not be counted or timed as one.
        # On a GPU a recurrent layer would move the weights, which are the call's, to new memory.
        in_place = patch.object(nn.RNNBase, "flatten_parameters", lambda _: None)
        with _disable_current_modes(), Redirect(str(device), pretending=False), device, in_place:
            model = self.build(how, device)
            if how.get("other_settings"):
                _fill_new_parameters(model, weights)
        model.train(how.get("training", False))
        for part in model.modules():
            if isinstance(part, nn.RNNBase):
                vars(part)["flatten_parameters"] = lambda: None
        return self._prepare(model), _slots_of(model, weights)

    def build(self, how: dict[str, Any], device: torch.device) -> Any:
        """A new module, with the weights that its constructor gives it."""
        kind: Any = reduce(getattr, how["function"].split("."), self._module)
        if "objects" not in how:
            return kind(*how["init"]["args"], **how["init"]["kwargs"])
        objects = CallObjects(how, self._module, device)
        args, kwargs = objects.constructors()
        objects.prepare(model := kind(*args, **kwargs))
        return model

    def _without_values(self, how: dict[str, Any]) -> Any:
        with suppress(Exception), Redirect("meta"), torch.device("meta") as device:
            return self.build(how, device)
        return self.build(how, torch.device("cpu"))  # It reads the values that it makes.

    def _entry_point(self, how: dict[str, Any]) -> Callable[..., Any]:
        """A translation, or any file in flopsmith's own form, takes the values in order."""
        run = getattr(self._module, "run", None)
        if run is None and hasattr(self._module, "ModelNew") and not how["weights"]:
            run = self._module.ModelNew()
        if not callable(run) or how["weights"]:
            raise Refused("no_entry_point", f"the file does not define `{how['function']}`")
        return lambda *args, **kwargs: run(*args, *kwargs.values())


def with_leaves(arguments: Arguments, wrt: list[str]) -> tuple[Arguments, list[Tensor]]:
    """The call, in which the floats of these arguments and weights need gradients; and those."""
    names, values = names_in(arguments), list(arguments)
    if unknown := set(wrt) - set(names):
        raise TypeError(f'"wrt" names `{min(unknown)}`, which is no argument or weight')
    places = [at for name in wrt for at, known in enumerate(names) if known == name]
    for at in places:
        values[at] = map_tensors(_as_leaf, values[at])
    tensors = tensors_in([values[at] for at in places])
    return tuple(values), [tensor for tensor in tensors if tensor.requires_grad]


def upstream_for(outputs: list[Tensor], arguments: Arguments) -> list[Tensor]:
    strided = arguments[-1].get("strided_upstream", False)
    return [fixed_gradient(output, strided) for output in outputs]


def learnable(caller: Caller | None, arguments: Arguments) -> list[str]:
    """The arguments and weights that hold floats, but no buffer of the module that `caller` has."""
    buffers: list[Tensor] = []
    if caller:
        with caller.bound(arguments) as call:
            model = getattr(call.function, "_orig_mod", call.function)
            buffers += model.buffers() if isinstance(model, nn.Module) else []
    return [
        name
        for name, value in zip(names_in(arguments), arguments, strict=False)
        if not any(value is buffer for buffer in buffers)
        if any(tensor.is_floating_point() for tensor in tensors_in(value))
    ]


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers and plain attributes, each tensor under one name."""
    names = {tensor: name for name, tensor, _ in reversed(list(tensors_held_by(model)))}
    return {name: tensor for tensor, name in reversed(names.items())}


def tensors_held_by(model: nn.Module) -> Iterator[tuple[str, Tensor, _Slot]]:
    for prefix, module in model.named_modules():
        for table in (module._parameters, module._buffers, vars(module)):
            for name, tensor in table.items():
                if isinstance(tensor, Tensor):
                    yield f"{prefix}.{name}".lstrip("."), tensor, (table, name)


def _grouped(arguments: Arguments) -> list[dict[str, Any]]:
    groups = list(map(unflatten(arguments).__getitem__, _GROUPS))
    for name, earlier in arguments[-1].get("same_tensor", {}).items():  # As in `f(x, out=x)`.
        groups[name not in groups[0]][name] = (groups[0] | groups[1])[earlier]
    return groups


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point())


def _fill_new_parameters(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Other settings may add a bias or drop one. Each process gives a new one the same values."""
    for name, parameter in model.named_parameters():
        if name not in weights:
            parameter.data.copy_(fixed_gradient(parameter, strided=False))
    for name in weights.keys() - weights_of(model).keys():
        model.register_buffer(f"unused_{name.replace('.', '_')}", torch.empty_like(weights[name]))


def _fill(slots: list[list[_Slot]], tensors: list[Tensor | None]) -> None:
    for places, tensor in zip(slots, tensors, strict=False):
        for table, name in places:
            table[name] = tensor


def _slots_of(model: nn.Module, weights: dict[str, Tensor]) -> list[list[_Slot]]:
    """For each weight, all places of the model's tensor of that name, or else the next alike."""
    places: dict[Tensor, list[_Slot]] = defaultdict(list)
    named: dict[str, Tensor] = {}
    for name, tensor, slot in tensors_held_by(model):
        places[tensor].append(slot)
        named[name] = tensor
    slots = {
        name: places.pop(named[name])
        for name, weight in weights.items()
        if name in named and named[name] in places and named[name].shape == weight.shape
    }
    for name, weight in weights.items():
        if name not in slots:
            alike = next((place for place in places if place.shape == weight.shape), None)
            if alike is None:
                raise Refused(
                    "rule",
                    f"`{type(model).__name__}` has no place for the weight `{name}`, "
                    f"{describe(weight)}. Keep the original's parameters and buffers",
                )
            slots[name] = places.pop(alike)
    return [slots[name] for name in weights]
