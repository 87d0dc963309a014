"""One shape of the task, as a call that can be made again and again on the same values."""

import functools
import random
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


class Case:
    def __init__(self, task: Any, shape: dict[str, Any], device: str) -> None:
        random.seed(0)
        torch.manual_seed(0)
        try:
            with torch.device(device):
                made = task.make_inputs(**shape)
        except Exception:  # Code that goes through NumPy needs the CPU.
            made = task.make_inputs(**shape)
        call: Any = (
            made if isinstance(made, dict) else {"function": "run", "args": dict(enumerate(made))}
        )
        self.function, self.init, self.device = call["function"], call.get("init"), device
        self.wrt, self.grid, self.seed = call.get("wrt"), call.get("grid"), call.get("seed")
        self._values = {group: call.get(group, {}) for group in ("args", "kwargs", "weights")}

    def bind(self, function: Any, learns: bool = False, wide: bool = False) -> "Call":
        """With fresh inputs: in float64 if `wide`, and with gradients if it `learns`."""

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            if wide and tensor.is_floating_point():
                return tensor.detach().to(self.device, torch.float64, copy=True)
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            span = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
            elements = tensor.detach().as_strided((span,), (1,)).to(self.device, copy=True)
            return elements.as_strided(tensor.shape, tensor.stride()).detach()

        values = tree_map_only(torch.Tensor, copy, self._values)
        if self.init is not None:
            function = self._module(function, values["weights"])
        call = Call(function, list(values["args"].values()), values["kwargs"], self.seed)
        if learns:
            named = values["args"] | values["kwargs"]
            chosen = [named[name] for name in self.wrt if name in named] if self.wrt else named
            for each in leaves_of(chosen):
                each.requires_grad_(each.is_floating_point())
        return call

    def _module(self, kind: Any, weights: dict[str, torch.Tensor]) -> Any:
        torch.manual_seed(0)
        with torch.device(self.device):
            model = kind(*self.init["args"], **self.init["kwargs"]).eval()
        for name, weight in weights.items():
            *path, last = name.split(".")
            owner = functools.reduce(getattr, path, model)
            is_parameter = isinstance(getattr(owner, last), torch.nn.Parameter)
            learns = weight.is_floating_point()
            setattr(owner, last, torch.nn.Parameter(weight, learns) if is_parameter else weight)
        return model


class Call:
    def __init__(
        self,
        function: Callable[..., Any],
        args: list[Any],
        kwargs: dict[str, Any],
        seed: int | None,
    ) -> None:
        self.function, self.args, self.kwargs, self._seed = function, args, kwargs, seed

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    @property
    def inputs(self) -> list[torch.Tensor]:
        return leaves_of([self.args, self.kwargs])

    def reseed(self) -> None:
        if self._seed is not None:
            torch.manual_seed(self._seed)

    def results(self) -> list[torch.Tensor]:
        self.reseed()
        return self.unseeded_results()

    def unseeded_results(self) -> list[torch.Tensor]:
        """Its outputs, and then its inputs, which it may have changed."""
        with torch.no_grad():
            return [*leaves_of(self()), *self.inputs]

    def gradients(self) -> list[torch.Tensor]:
        """Of its outputs and of what it changes in place, for its inputs and its weights."""
        weights: Any = getattr(self.function, "parameters", list)()
        sources = [each for each in (*self.inputs, *weights) if each.requires_grad]
        self.reseed()
        with torch.enable_grad():
            # Autograd lets nothing change a leaf in place.
            args, kwargs = tree_map_only(torch.Tensor, _unless_constant, (self.args, self.kwargs))
            outputs = leaves_of(self.function(*args, **kwargs))
            outputs += [each for each in leaves_of([args, kwargs]) if each._version]
        outputs = [each for each in outputs if each.requires_grad]
        if not outputs:
            raise NotImplementedError("no output has a gradient")
        upstream = [
            (torch.arange(e.numel(), device=e.device) * 37 % 61 / 32 - 1).to(e.dtype).view(e.shape)
            for e in outputs
        ]
        return list(torch.autograd.grad(outputs, sources, upstream, materialize_grads=True))


def leaves_of(value: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def _unless_constant(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor.requires_grad else tensor
