"""Runs a PyTorch reference in float64, whichever dtypes it was written for."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from flopsmith.worker.tensors import Arguments, address, map_tensors, tensors_in


def in_float64(
    reference: Callable[..., Any], arguments: Arguments, may_disguise: bool
) -> tuple[Any, Arguments] | None:
    """Its result, and the inputs as it left them. None if it cannot run so."""

    def widen(tensor: Tensor) -> Tensor:
        return tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)

    # The second try is for a reference that insists on its dtypes.
    for hides_width in (False, True) if may_disguise else (False,):
        with suppress(Exception):
            inputs = map_tensors(widen, arguments)
            pairs = zip(tensors_in(inputs), tensors_in(arguments), strict=True)
            given = {address(wide): was.dtype for wide, was in pairs if was.is_floating_point()}
            claimed = [dtype for dtype in given.values() if hides_width and dtype.itemsize > 1]
            disguise = _GivenDtypes(given) if hides_width else nullcontext()
            with _KeepFloat64({torch.float32, *claimed}), disguise:
                return reference(*inputs), inputs
    return None


class _KeepFloat64(TorchDispatchMode):
    """A reference's `.float()` asks for more precision, and must not take any away."""

    def __init__(self, widened: set[torch.dtype]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._widened = widened

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("dtype") in self._widened:
            kwargs["dtype"] = torch.float64
        if func is torch.ops.aten._grouped_mm.default:
            return _grouped_product(*args, **kwargs)
        return func(*args, **kwargs)


def _grouped_product(left: Tensor, right: Tensor, offs: Tensor | None = None, *_: Any) -> Tensor:
    """PyTorch's takes no float64. `offs` has the end of each group."""
    if offs is None:
        return left @ right
    parts = [slice(*ends) for ends in pairwise([0, *offs.tolist()])]
    if left.dim() == right.dim() == 2:
        return torch.stack([left[:, part] @ right[part] for part in parts])
    result = left.new_zeros(left.shape[-2], right.shape[-1])
    for group, part in enumerate(parts):
        if left.dim() == 2:
            result[part] = left[part] @ right[group]
        else:
            result[:, part] = left[group] @ right[:, part]
    return result


class _GivenDtypes(TorchFunctionMode):
    """A float64 input claims the dtype that it had. Other float64 tensors claim the first's."""

    def __init__(self, by_address: dict[int, torch.dtype]) -> None:
        super().__init__()
        self._by_address = by_address

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if result is torch.float64 and getattr(func, "__self__", None) is Tensor.dtype:
            first = next(iter(self._by_address.values()), result)
            return self._by_address.get(address(args[0]), first)
        return result
