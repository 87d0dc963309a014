"""What one PyTorch operator has to read and compute, from its arguments."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from flopsmith.worker.operators import flop_counter, name_of
from flopsmith.worker.tensors import dtype_name, span

_FORMULAS = flop_counter().flop_registry
_GATHERS = {"embedding": "weight", "index_select": "self", "index": "self", "gather": "self"}
_SCATTERS = ["index_copy_", "index_put_", "_index_put_impl_", "index_add_", "scatter_"]
_SCATTERS += ["scatter_add_", "scatter_reduce_"]
_OVERWRITES = ("copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_")
_PICKS = ("nll_loss_forward", "nll_loss2d_forward")
_FUSED_REDUCTIONS = ("softmax", "norm", "cumsum", "nll_loss", "var_mean", "pool")
_OWN_KERNELS = ["sort", "topk", "histc", "bincount", "nonzero", "unique", "linalg", "triangular"]
_OWN_KERNELS += ["multinomial", "fft", "rnn", "::"]


class Invocation:
    """An operator with its arguments, before it has run."""

    def __init__(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.name = name_of(operator)
        self._operator, self._args, self._kwargs = operator, args, kwargs
        parameters = operator._schema.arguments
        self._given = dict(zip((p.name for p in parameters), args, strict=False)) | kwargs
        self._written = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
        self.inputs = plain_tensors(list(self._given.values()))
        self.mutated = plain_tensors([self._given.get(name) for name in self._written])

    @property
    def is_reduction(self) -> bool:
        tag = getattr(torch.Tag, "reduction", None)
        return tag in self._operator.tags or any(word in self.name for word in _FUSED_REDUCTIONS)

    @property
    def gathers(self) -> bool:
        return self.name in _GATHERS

    @property
    def has_own_kernel(self) -> bool:
        """Whether Inductor leaves it to a library, as it does all products of matrices too."""
        return any(word in self.name for word in _OWN_KERNELS)

    @property
    def waits_for_the_gpu(self) -> bool:
        tags = self._operator.tags
        if self.name == "index":
            return any(index.dtype == torch.bool for index in self.inputs[1:])
        is_sized = self._given.get("output_size") is not None
        is_dynamic = torch.Tag.dynamic_output_shape in tags and not is_sized
        return is_dynamic or torch.Tag.data_dependent_output in tags

    def reads(self) -> Iterator[tuple[Tensor, int]]:
        """Each tensor with the bytes of it that are needed. It may look at indices' values."""
        if self.name.endswith("_like") or self.name.startswith("new_"):
            return
        for name, value in self._given.items():
            is_target = name in self._written and self.name in (*_SCATTERS, *_OVERWRITES)
            if not (is_target or name == "out"):
                for tensor in plain_tensors(value):
                    yield tensor, round(bytes_of(tensor) * self._share_read(name, tensor))

    def bytes_written(self, tensor: Tensor) -> int:
        if self.name in _SCATTERS:
            return min(bytes_of(tensor), self.inputs[-1].numel() * tensor.element_size())
        return bytes_of(tensor)

    def matrix_flops(self, result: Any) -> int:
        given = self._given
        if "attention" in self.name and {"query", "key", "value"} <= given.keys():
            return _attention_flops(given, self.name)
        if self.name == "_grouped_mm":
            left, right = self.inputs[:2]
            return (
                2 * left.numel() * right.shape[-1]
                if left.dim() == 2
                else 2 * left.shape[-2] * right.numel()
            )
        formula = _FORMULAS.get(self._operator._overloadpacket)
        return int(formula(*self._args, **self._kwargs, out_val=result)) if formula else 0

    @property
    def precision(self) -> str:
        """Of its products, as `Rates.matrix_flops` names it."""
        floats = (tensor.dtype for tensor in self.inputs if tensor.is_floating_point())
        dtype = next(floats, torch.int8)
        backend = torch.backends.cudnn.conv if "conv" in self.name else torch.backends.cuda.matmul  # type: ignore[attr-defined]
        is_tf32 = dtype == torch.float32 and backend.fp32_precision == "tf32"
        return "tf32" if is_tf32 else dtype_name(dtype)

    def _share_read(self, name: str, tensor: Tensor) -> float:
        """An embedding's rows, or the experts that were chosen, are a part of their tensor."""
        given = self._given
        if self.name == "_grouped_mm" and tensor.dim() == 3 and given.get("offs") is not None:
            ends = given["offs"].tolist()
            return sum(a != b for a, b in zip([0, *ends], ends, strict=False)) / max(len(ends), 1)
        if self.name in _PICKS and name == "self" and tensor.dim() > 1:
            return 1 / max(tensor.shape[1], 1)
        if _GATHERS.get(self.name) != name or not tensor.numel():
            return 1
        indices = given["indices" if "indices" in given else "index"]
        if self.name == "gather":
            return float(min(indices.numel() / tensor.numel(), 1))
        by_axis = indices if self.name == "index" else {given.get("dim", 0): indices}
        pairs = by_axis.items() if isinstance(by_axis, dict) else enumerate(by_axis)
        return math.prod(_share_chosen(ix, tensor, axis) for axis, ix in pairs if ix is not None)


def _share_chosen(index: Tensor, tensor: Tensor, axis: int) -> float:
    if index.dtype == torch.bool:
        return float(index.float().mean()) if index.numel() else 0
    return min(len(index.unique()) / (tensor.shape[axis] if tensor.dim() else 1), 1)


def _attention_flops(given: dict[str, Any], name: str) -> int:
    query, key, value = given["query"], given["key"], given["value"]
    length_axis = -2 if "scaled_dot_product" in name else 1
    rows, columns = query.shape[length_axis], key.shape[length_axis]
    scores = query.numel() // max(query.shape[-1], 1) * columns
    if given.get("is_causal") and rows == columns:
        scores //= 2
    flops = 2 * scores * (query.shape[-1] + value.shape[-1])
    return int(flops * 2.5 if "backward" in name else flops)


def plain_tensors(value: Any) -> list[Tensor]:
    """Those that have a storage."""
    leaves = [value] if isinstance(value, Tensor) else tree_leaves(value)
    tensors = (leaf for leaf in leaves if isinstance(leaf, Tensor))
    return [tensor for tensor in tensors if tensor.layout == torch.strided and not tensor.is_nested]


def bytes_of(tensor: Tensor) -> int:
    """A broadcast axis counts once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return min(math.prod(sizes), span(tensor.shape, tensor.stride())) * tensor.element_size()
