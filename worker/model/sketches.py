"""Finds an app's tensors, varies them in secret, and shrinks each to a few numbers to compare."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from flopsmith.protocol.step import Sketch
from flopsmith.worker.runtime.objects import MODULE_TABLES, state_of
from flopsmith.worker.tensors import dtype_name

_SUMS = 251
"""A prime, so that no column of a matrix falls into one sum."""
_ROWS_AT_ONCE = 2**15
_MOST_INTEGERS = 4096
_EXTREME = 1e8
_FIRST_NOISE, _LATER_NOISE, _OFFSET = 0.25, 0.05, 0.02


def named_tensors(value: Any, name: str, deep: bool = True) -> Iterator[tuple[str, Tensor]]:
    """All that it holds but parameters, each once. Unless `deep`, no object is looked into."""
    return (pair for pair in named_objects(value, name, deep) if isinstance(pair[1], Tensor))


def named_objects(value: Any, name: str, deep: bool = True) -> Iterator[tuple[str, Any]]:
    waiting, seen = [(name, value)], set()
    while waiting:
        name, value = waiting.pop()
        if isinstance(value, int | float | str | type | ModuleType | FunctionType | nn.Parameter):
            continue
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield name, value
        inner: list[tuple[str, Any]] = []
        if isinstance(value, Mapping):
            keys = (key if isinstance(key, str) else at for at, key in enumerate(value))
            inner = [(f"{name}[{k!r}]", item) for k, item in zip(keys, value.values(), strict=True)]
        elif isinstance(value, tuple | list):
            inner = [(f"{name}[{at}]", item) for at, item in enumerate(value)]
        elif (deep and not isinstance(value, Tensor)) or hasattr(value, "__dataclass_fields__"):
            for key, item in state_of(value).items():
                is_a_table = key in MODULE_TABLES and isinstance(value, nn.Module)
                held = item.items() if is_a_table else [(key, item)]
                inner += [(f"{name}.{inner_key}", one) for inner_key, one in held]
        waiting += reversed(inner)


def sketch(name: str, tensor: Tensor, seed: int) -> tuple[Sketch, Tensor]:
    """Floats become sums with secret signs: every element counts, and distances are kept."""
    layout = f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"
    with torch._C.DisableTorchFunction(), torch.autocast(tensor.device.type, enabled=False):
        values = tensor.detach().to_dense()
        values = (torch.view_as_real(values) if values.is_complex() else values).reshape(-1)
        if not values.is_floating_point():
            numbers = values[:: len(values) // _MOST_INTEGERS + 1].double().cpu()
            return Sketch(name, layout, False, len(numbers)), numbers
        generator = torch.Generator(values.device).manual_seed(seed)
        width = max(min(len(values), _SUMS), 1)
        sums = values.new_zeros(width, dtype=torch.float64)
        extremes = values.new_zeros((), dtype=torch.int64)
        for chunk in values.split(_SUMS * _ROWS_AT_ONCE):
            rows = sums.new_zeros(-(-len(chunk) // width), width)
            rows.view(-1)[: len(chunk)] = chunk
            is_extreme = ~(rows.abs() < _EXTREME)
            extremes += is_extreme.count_nonzero()
            signs = sums.new_empty(len(rows), 1).bernoulli_(0.5, generator=generator) * 2 - 1
            # A matrix product would add its library's workspace to the step's peak memory.
            sums += rows.masked_fill_(is_extreme, 0).mul_(signs).sum(0)
        return Sketch(name, layout, True, width, int(extremes)), sums.cpu()


def vary_app(built: tuple[Any, ...], seed: int) -> None:
    """Makes every activation one that nobody has seen, even if the app seeds itself.

    Indices stay, since only the app knows which are valid. Embeddings change rows instead, which
    is as if the tokens were others. Weights that start as ones or zeros get values.
    """
    model = built[0]
    with torch.no_grad(), torch._C.DisableTorchFunction():
        noise = _Noise(seed)
        for weight in _weights(model):
            with _writing(weight):
                if bool(weight.amax() == weight.amin()):
                    weight.add_(noise.along_rows(weight, _OFFSET))
                weight.mul_(1 + noise.along_rows(weight, _FIRST_NOISE))
        for table in (m.weight for m in model.modules() if isinstance(m, nn.Embedding)):
            with _writing(table):
                table.copy_(table.roll(seed % max(len(table) - 1, 1) + 1, 0))
        for _, tensor in named_tensors(built[1:], "", deep=False):
            # Whole numbers may be a mask or labels, and an expanded tensor cannot be written.
            is_data = _is_plain_float(tensor) and 0 not in tensor.stride()
            if is_data and not torch.equal(tensor, tensor.round()):
                with _writing(tensor):
                    tensor.mul_(1 - noise.along_rows(tensor, _FIRST_NOISE).abs())


def vary_weights(model: nn.Module, seed: int) -> None:
    """In place and a little: enough for other roundings, and to show weights that went stale."""
    with torch.no_grad(), torch._C.DisableTorchFunction():
        noise = _Noise(seed)
        for weight in _weights(model):
            with _writing(weight):
                weight.mul_(1 + noise.along_rows(weight, _LATER_NOISE))


def _writing(tensor: Tensor) -> AbstractContextManager[Any]:
    return torch.inference_mode() if tensor.is_inference() else nullcontext()


def _weights(model: nn.Module) -> Iterator[Tensor]:
    return filter(_is_plain_float, model.parameters())


def _is_plain_float(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel() > 0


class _Noise:
    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def along_rows(self, tensor: Tensor, size: float) -> Tensor:
        """One value for each column, so that it takes no memory to speak of."""
        values = torch.rand(tensor.shape[-1:], generator=self._generator, device="cpu")
        return ((2 * values - 1) * size).to(tensor.device, tensor.dtype)
