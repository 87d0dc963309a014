"""Opens operators that only stand for other work, so that a tracer sees that work itself."""

from collections.abc import Callable
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        with _Unwrap():  # type: ignore[no-untyped-call]
            return function(*arguments)

    return call


class _Unwrap(TorchDispatchMode):
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if custom := OPDEFS.get(func.name()):
            with self:
                return custom._backend_fns.get("cuda", custom._init_fn)(*args, **kwargs)
        # In inference mode `reshape` and `to` arrive whole, and look like views when they copy.
        if func.namespace == "aten" and _is_composite(func):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        return func(*args, **kwargs)


def _is_composite(operator: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE)
