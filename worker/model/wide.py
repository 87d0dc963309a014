"""Two other ways to make an app's step, which show how far rounding alone can move its results."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from flopsmith.worker.tensors import tensors_in

_aten = torch.ops.aten
_GATHERS = (_aten.embedding, _aten.index, _aten.index_select, _aten.gather)
_HALVES = (torch.float16, torch.bfloat16)


def wider_than(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in _HALVES else torch.float64


class Widened(TorchDispatchMode):
    """Computes in the next wider dtype. A weight is cast only while one operator reads it.

    So the model is never held twice, and a weight's gradient is rounded once, at the end.
    """

    def __init__(self, precision: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._precision, self._wide = precision, wider_than(precision)
        self._narrow = {*_HALVES, precision}

    def widen_in_place(self, state: Iterable[Tensor]) -> None:
        """Caches and inputs. Those that shared memory still do."""
        copies: dict[Any, Tensor] = {}
        for tensor in state:
            if tensor.dtype in self._narrow and tensor.layout == torch.strided:
                with torch.inference_mode(tensor.is_inference()):
                    if (storage := tensor.untyped_storage()) not in copies:
                        whole = tensor.detach().new_empty(0).set_(storage)
                        copies[storage] = whole.to(self._wide)
                    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
                    tensor.data = copies[storage].as_strided(*layout)

    def widened(self, values: Any) -> Any:
        return self._as(self._wide, values)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):  # In inference mode.
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view or self._rounds_a_gradient(func, args):
            return func(*args, **kwargs)
        if func.overloadpacket in _GATHERS:
            return self.widened(func(*args, **kwargs))
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.name():
            return self._random(func, args, kwargs)
        written = self._written(func, args, kwargs)
        dtype = next((t.dtype for t in written if t.dtype in self._narrow), self._wide)
        args, kwargs = self._as(dtype, (args, kwargs), kept=written)
        return func(*args, **kwargs)

    def _rounds_a_gradient(self, func: Any, args: Any) -> bool:
        """Autograd gives a weight's gradient the weight's dtype, and then only moves or adds it."""
        if torch._C._current_graph_task_id() < 0 or torch.is_grad_enabled():
            return False
        is_wide = any(tensor.dtype == self._wide for tensor in tensors_in(args))
        return func is _aten._to_copy.default or not is_wide

    def _random(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Which numbers are drawn depends on the dtype."""
        result = func(*self._as(self._precision, args), **kwargs)
        if written := self._written(func, args, kwargs):
            return written[0].copy_(result)
        return self.widened(result)

    @staticmethod
    def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        parameters = func._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        names = (p.name for p in parameters if p.alias_info and p.alias_info.is_write)
        return tensors_in([given.get(name) for name in names])

    def _as(self, dtype: torch.dtype, values: Any, kept: Iterable[Tensor] = ()) -> Any:
        floats, unchanged = {*self._narrow, self._wide}, set(map(id, kept))

        def cast(value: Any) -> Any:
            if isinstance(value, Tensor) and value.dtype in floats and id(value) not in unchanged:
                return value.to(dtype)
            return dtype if isinstance(value, torch.dtype) and value in floats else value

        return tree_map(cast, values)


class WidenedCalls(TorchFunctionMode):
    """For the few functions, such as a convolution, that compare dtypes above their operators."""

    def __init__(self, operators: Widened) -> None:
        super().__init__()
        self._operators = operators

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError as error:
            if "type" not in str(error) or getattr(func, "__name__", "") == "backward":
                raise
        args, kwargs = self._operators.widened((args, kwargs or {}))
        return func(*args, **kwargs)


class NearTies(TorchDispatchMode):
    """Notices a router's top-k. If it `flips`, the runner-up wins where rounding could decide."""

    def __init__(self, precision: torch.dtype, flips: bool, applies: Callable[[], bool]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._eps, self._flips, self._applies = torch.finfo(precision).eps, flips, applies
        self.seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (
            func not in (_aten.topk.default, _aten.max.dim, _aten.argmax.default)
            or not self._applies()
        ):
            return result
        names = (parameter.name for parameter in func._schema.arguments)
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        scores, k = given["self"], given.get("k", 1)
        dim = given.get("dim", None if func is _aten.argmax.default else -1)
        if dim is None or not (scores.is_floating_point() and scores.dim()):
            return result
        if not 0 < k < scores.size(dim):
            return result
        self.seen = True
        if not self._flips:
            return result
        chosen = self._with_ties_flipped(scores, k, dim, given.get("largest", True))
        if func is _aten.argmax.default:
            return chosen.view_as(result)
        return scores.gather(dim, chosen).view_as(result[0]), chosen.view_as(result[1])

    def _with_ties_flipped(self, scores: Tensor, k: int, dim: int, largest: bool) -> Tensor:
        values, indices = scores.topk(k + 1, dim, largest)
        last, next_best = (values.narrow(dim, at, 1).double() for at in (k - 1, k))
        unmasked = scores.where(scores.abs() < 1e4, values.narrow(dim, 0, 1)).double()
        spread = unmasked.amax(dim, True) - unmasked.amin(dim, True)
        margin = self._eps * spread + torch.finfo(scores.dtype).eps * last.abs()
        is_near = (last - next_best).abs() <= margin
        final = indices.narrow(dim, k, 1).where(is_near, indices.narrow(dim, k - 1, 1))
        return torch.cat([indices.narrow(dim, 0, k - 1), final], dim)
