"""The winner's training step as two ops, for the compiler.

The first returns the outputs and whatever the winner saves, so that the compiler owns that memory,
and can recompute it or put it into a CUDA graph. The second takes those tensors, and runs the
winner's autograd graph, which was emptied of them.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode

from flopsmith.worker.export.runtime.op_launches import launches, with_fixed_sizes
from flopsmith.worker.export.runtime.op_training import (
    Outputs,
    made_up,
    on_a_new_thread,
    refuse_second_order,
    without_autocast,
)
from flopsmith.worker.tensors import copy_of, dtype_name, same_bytes, span, tensors_in


class _Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "_Layout":
        return cls(tensor.dtype, tuple(map(int, tensor.shape)), tuple(map(int, tensor.stride())))

    def dense(self) -> "_Layout":
        """With the axes in the same order, and no gaps or repeats."""
        strides, step = [1] * len(self.shape), 1
        for axis in sorted(range(len(self.shape)), key=lambda at: (self.strides[at], -at)):
            strides[axis], step = step, step * max(self.shape[axis], 1)
        return self._replace(strides=tuple(strides))

    def empty(self, like: Tensor) -> Tensor:
        return like.new_empty_strided(self.shape, self.strides, dtype=self.dtype)

    def holding(self, tensor: Tensor) -> Tensor:
        """The tensor, or a copy of it if it has other strides."""
        steps = zip(self.shape, self.strides, tensor.stride(), strict=True)
        if all(size < 2 or own == theirs for size, own, theirs in steps):
            return tensor
        return self.empty(tensor).copy_(tensor)


class _Call(NamedTuple):
    """A call without its tensors' values. The two ops get it as text."""

    device: str
    inputs: list[_Layout | int | float]
    learning: list[int]
    """The inputs that need gradients."""

    @staticmethod
    def text_of(inputs: Sequence[Any]) -> str:
        learning = [at for at, value in enumerate(inputs) if getattr(value, "requires_grad", 0)]
        values = [
            [dtype_name(value.dtype), *_Layout.of(value)[1:]]
            if isinstance(value, Tensor)
            else value
            for value in with_fixed_sizes(tuple(inputs))
        ]
        return json.dumps([str(tensors_in(inputs)[0].device), values, learning], default=float)

    def with_tensors(self, tensors: Sequence[Tensor]) -> list[Any]:
        rest = iter(tensors)
        return [next(rest) if isinstance(value, _Layout) else value for value in self.inputs]


@cache
def _call_in(text: str) -> _Call:
    device, values, learning = json.loads(text)
    inputs = [
        _Layout(getattr(torch, v[0]), tuple(v[1]), tuple(v[2])) if isinstance(v, list) else v
        for v in values
    ]
    return _Call(device, inputs, learning)


class _Graph:
    """One forward pass of the winner, as an autograd graph that holds no tensor."""

    def __init__(self, winner: Outputs, call: _Call, tensors: Sequence[Tensor]) -> None:
        """`results` are the outputs and then what else was saved, until the caller takes them."""
        inputs = call.with_tensors([tensor.detach() for tensor in tensors])
        # The hooks live as long as the graph, and must not hold this object in a cycle.
        self._saved = saved = list[Tensor]()

        def pack(tensor: Tensor) -> int:
            saved.append(tensor.detach())
            return len(saved) - 1

        with autograd_inside_an_op(), torch.enable_grad():
            anchor = tensors[0].new_empty(0, dtype=torch.float32).requires_grad_()
            for at in call.learning:
                inputs[at] = _Learning.apply(anchor, [inputs[at]])  # type: ignore[no-untyped-call]
            self._leaves = [get_gradient_edge(inputs[at]) for at in call.learning]
            hooks = saved_tensors_hooks(pack, saved.__getitem__)
            with hooks, launches("direct"), without_autocast(tensors):
                outputs = winner(inputs)
            self.roots = [get_gradient_edge(t) if t.requires_grad else None for t in outputs]
        owners = list(tensors)
        for output in outputs:
            owners.append(_as_new(output.detach(), owners))
        self._views = [_view_of(tensor, owners) for tensor in saved]
        self.needed = sorted({view[0] for view in self._views})
        """Among the input tensors and the results, those that the backward pass reads."""
        self.results = owners[len(tensors) :]
        saved.clear()

    def take_results(self) -> list[Tensor]:
        results, self.results = self.results, []
        return results

    def backward(self, needed: Sequence[Tensor], upstream: Sequence[Tensor]) -> list[Any]:
        owners = dict(zip(self.needed, needed, strict=True))
        self._saved += [
            owners[at].as_strided(shape, strides, owners[at].storage_offset() + offset)
            for at, shape, strides, offset in self._views
        ]
        try:
            with autograd_inside_an_op(), launches("direct"):
                roots = [root for root in self.roots if root is not None]
                return run_backward(roots, self._leaves, list(upstream))
        finally:
            self._saved.clear()

    def keeps_only_plain_values(self) -> bool:
        """False if a `ctx` has a tensor that did not go through `save_for_backward`."""

        def is_plain(value: Any) -> bool:
            if isinstance(value, tuple | list | dict):
                return all(map(is_plain, value.values() if isinstance(value, dict) else value))
            kinds = (int, float, str, torch.dtype, torch.device)
            return value is None or isinstance(value, kinds) or type(value).__name__ == "dtype"

        waiting: list[Any] = [root.node for root in self.roots if root is not None]
        seen = set()
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]
        return all(is_plain(getattr(node, "__dict__", {})) for node in seen)


class _Learning(torch.autograd.Function):
    """Makes a tensor need a gradient. A leaf would be kept alive by the graph."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, held: list[Tensor]) -> Tensor:
        return held[0].detach()


def run_backward(
    roots: list[GradientEdge], leaves: list[GradientEdge], upstream: list[Tensor]
) -> list[Any]:
    with torch.autograd.set_multithreading_enabled(False):
        return list(
            torch.autograd.grad(roots, leaves, upstream, retain_graph=True, allow_unused=True)
        )


def autograd_inside_an_op() -> AbstractContextManager[Any]:
    """Turns autograd on. PyTorch runs an op's code below it, where `enable_grad` does nothing."""
    stack, keys = ExitStack(), torch._C.DispatchKey
    for name in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
        stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(getattr(keys, name), False))
    return stack


def _shares_memory(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage() is other.untyped_storage()


def _as_new(tensor: Tensor, others: Sequence[Tensor]) -> Tensor:
    """An op's results must start their own memory."""
    is_shared = tensor.storage_offset() or any(_shares_memory(tensor, other) for other in others)
    return copy_of(tensor) if is_shared else tensor


def _view_of(tensor: Tensor, owners: list[Tensor]) -> tuple[int, torch.Size, tuple[int, ...], int]:
    """Its place in one of `owners`. If it has none, it is added to them."""
    for at, owner in enumerate(owners):
        offset = int(tensor.storage_offset() - owner.storage_offset())
        room = span(owner.shape, owner.stride()) - span(tensor.shape, tensor.stride())
        if _shares_memory(tensor, owner) and tensor.dtype == owner.dtype and 0 <= offset <= room:
            return at, tensor.shape, tensor.stride(), offset
    owners.append(_as_new(tensor, owners))
    return len(owners) - 1, tensor.shape, tensor.stride(), 0


class _HostReads(TorchDispatchMode):
    """Notes whether a tensor's values reach Python, where a graph could remember them."""

    seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        leaves_the_gpu = any(t.is_cpu for t in tensors_in(result)) and not all(
            t.is_cpu for t in tensors_in(args)
        )
        self.seen |= leaves_the_gpu or torch.Tag.data_dependent_output in func.tags
        return result


@dataclass(frozen=True)
class _Plan:
    """What the two ops return for one call, from a real step on made-up values."""

    results: list[_Layout]
    has_gradient: list[bool]
    """For each output."""
    needed: list[int]
    gradients: list[_Layout]
    """Of the second op's results."""
    sources: list[int | None]
    """For each learning input, its gradient among the upstream ones and then those results."""
    reruns: bool
    """Its graph depends on the values, so the second op runs the forward pass again."""
    overwrites: bool
    """Its backward pass writes to what it is given."""


class CompiledStep:
    """Registers the op `name`, which the compiler takes apart into a forward and a backward op."""

    def __init__(self, name: str, schema: str, winner: Outputs, counts: dict[str, int]) -> None:
        self._winner, self._counts = winner, counts
        self._graphs: dict[str, _Graph] = {}
        """The latest for each call, so that its nodes belong to the current stream."""
        self._plans: dict[str, _Plan] = {}
        self.forward_op = self._op(f"{name}_forward", "Tensor[] inputs", self._forward)
        self.backward_op = self._op(
            f"{name}_backward", "Tensor[] needed, Tensor[] upstream", self._backward
        )
        self.forward_op.register_fake(
            lambda call, inputs: [layout.empty(inputs[0]) for layout in self.plan(call).results]
        )
        self.backward_op.register_fake(
            lambda call, _, given: [layout.empty(given[0]) for layout in self.plan(call).gradients]
        )
        namespace, _, bare = name.partition("::")
        self._library = torch.library.Library(namespace, "FRAGMENT")
        if not hasattr(getattr(torch.ops, namespace), bare):  # The module may be imported again.
            self._library.define(bare + schema)
        self._library.impl(bare, self._step, "CompositeImplicitAutograd", allow_override=True)
        self.op = getattr(getattr(torch.ops, namespace), bare).default

    def plan(self, call: str) -> _Plan:
        if call not in self._plans:
            found = _call_in(call)
            self._plans[call] = on_a_new_thread(found.device, lambda: self._try_out(found))
        return self._plans[call]

    @staticmethod
    def _op(name: str, parameters: str, run: Callable[..., Any]) -> Any:
        schema = f"(str call, {parameters}) -> Tensor[]"
        return torch.library.custom_op(name, run, mutates_args=(), schema=schema)

    def _step(self, *inputs: Any) -> Any:
        call, tensors = _Call.text_of(inputs), tensors_in(inputs)
        outputs = _Step.apply(self, call, *tensors)  # type: ignore[no-untyped-call]
        return outputs if len(outputs) > 1 else outputs[0]

    def _forward(self, call: str, inputs: list[Tensor]) -> list[Tensor]:
        self._counts["winner"] += 1
        plan, graph = self.plan(call), _Graph(self._winner, _call_in(call), inputs)
        if not plan.reruns:
            self._graphs[call] = graph
        return list(map(_Layout.holding, plan.results, graph.take_results()))

    def _backward(self, call: str, needed: list[Tensor], upstream: list[Tensor]) -> list[Tensor]:
        plan, given = self.plan(call), [*needed, *upstream]
        if plan.overwrites:
            needed, upstream = (list(map(copy_of, tensors)) for tensors in (needed, upstream))
        if plan.reruns:
            graph = _Graph(self._winner, _call_in(call), needed)
            owners = [*needed, *graph.take_results()]
            needed = [owners[at] for at in graph.needed]
        else:
            graph = self._graphs[call]
        found = dict(zip(plan.sources, graph.backward(needed, upstream), strict=True))
        results: list[Tensor] = []
        for at, layout in enumerate(plan.gradients, len(upstream)):
            results.append(layout.holding(_as_new(found[at], [*given, *results])))
        return results

    def _try_out(self, call: _Call) -> _Plan:
        tensors = tensors_in(made_up(call.inputs, call.device))
        with _HostReads() as reads:  # type: ignore[no-untyped-call]
            graph = _Graph(self._winner, call, tensors)
        reruns = reads.seen or not graph.keeps_only_plain_values()
        results, has_gradient = graph.take_results(), [root is not None for root in graph.roots]
        layouts = list(map(_Layout.of, results))
        learning = (t for t, has in zip(results, has_gradient, strict=False) if has)
        upstream = made_up([_Layout.of(t).dense() for t in learning], call.device)
        needed = [[*tensors, *results][at] for at in graph.needed]
        before = list(map(copy_of, [*needed, *upstream]))
        gradients = graph.backward(needed, upstream)
        overwrites = not all(map(same_bytes, before, [*needed, *upstream]))
        known, sources = [None if overwrites else tensor for tensor in upstream], []
        for gradient in gradients:
            alike = (at for at, other in enumerate(known) if _is_same(gradient, other))
            sources.append(None if gradient is None else next(alike, len(known)))
            known += [gradient] * (sources[-1] == len(known))
        return _Plan(
            layouts[: len(has_gradient)] if reruns else layouts,
            has_gradient,
            list(range(len(tensors))) if reruns else graph.needed,
            [_Layout.of(t).dense() for t in tensors_in(known[len(upstream) :])],
            sources,
            reruns,
            overwrites,
        )


def _is_same(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None or not _shares_memory(one, other):
        return False
    return (one.storage_offset(), _Layout.of(one)) == (other.storage_offset(), _Layout.of(other))


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: CompiledStep, call: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        plan, results = step.plan(call), step.forward_op(call, list(tensors))
        outputs = results[: len(plan.has_gradient)]
        ctx.step, ctx.call = step, call
        ctx.save_for_backward(*([*tensors, *results][at] for at in plan.needed))
        pairs = zip(outputs, plan.has_gradient, strict=True)
        ctx.mark_non_differentiable(*(output for output, has in pairs if not has))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        plan, call = ctx.step.plan(ctx.call), _call_in(ctx.call)
        triples = zip(given, plan.results, plan.has_gradient, strict=False)
        upstream = [layout.dense().holding(one) for one, layout, has in triples if has]
        known = [*upstream, *ctx.step.backward_op(ctx.call, list(ctx.saved_tensors), upstream)]
        sources = dict(zip(call.learning, plan.sources, strict=True))
        found = (sources.get(at) for at, one in enumerate(call.inputs) if isinstance(one, _Layout))
        return None, None, *(None if at is None else known[at] for at in found)
