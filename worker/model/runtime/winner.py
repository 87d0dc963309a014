"""A region's winner as its binding calls it: directly in eager mode, and as an op if compiled."""

import linecache
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from flopsmith.worker.export.runtime.op_launches import (
    output_shapes,
    verified_shapes,
    with_direct_launches,
)
from flopsmith.worker.export.runtime.op_prepared import PreparedWeights
from flopsmith.worker.export.runtime.op_step import CompiledStep
from flopsmith.worker.export.runtime.op_training import (
    has_static_sizes,
    under_autograd,
)
from flopsmith.worker.export.runtime.unrecorded_calls import shares_memory
from flopsmith.worker.model.runtime.replays import refresh_before_replays
from flopsmith.worker.tensors import tensors_in


class Winner:
    """The compiler calls it whole, so it runs as it was judged, whatever of Triton it uses."""

    def __init__(
        self,
        op_name: str,
        kernel: Callable[..., Any],
        prepare: Callable[..., Any] | None,
        for_shapes: Callable[[], list[Any]],
        names: Sequence[str],
        mutated: Sequence[str],
        outputs: int,
        trains: bool,
    ) -> None:
        """`names` are its inputs, and it `trains` if its backward pass was verified too.

        `for_shapes` returns a kernel and a `prepare` that may get the compiler's fake tensors.
        """
        self.counts = {"winner": 0, "original": 0}
        self._kernel, self._prepare, self._names, self._outputs = kernel, prepare, names, outputs
        if prepare:
            self._prepared = PreparedWeights(
                wraps(prepare)(lambda **weights: with_direct_launches(prepare, weights))
            )
            self._prepared.refresh()  # From now on a CUDA graph holds only their addresses.
        self._mutated = [names.index(name) for name in mutated]
        self._trains, self._for_shapes = trains, for_shapes
        self._has_other_gpus = torch.cuda.device_count() > 1
        kinds = [f"Tensor(a{at}!)" if at in self._mutated else "Tensor" for at in range(len(names))]
        parameters = ", ".join(f"{kind} input_{at}" for at, kind in enumerate(kinds))
        schema = f"({parameters}) -> ({', '.join(['Tensor'] * outputs)})"
        self._library = torch.library.Library("flopsmith", "FRAGMENT")
        self._op = self._registered(op_name, schema, self._as_an_op, self._shapes)
        if mutated:
            written = ", ".join(f"Tensor(a{at}!) input_{at}" for at in self._mutated)
            self._announce = self._registered(
                f"{op_name}_will_write", f"({written}) -> ()", _nothing, _nothing
            )
        self._step = None
        if trains and not mutated:
            self._compiled_step = CompiledStep(
                f"flopsmith::{op_name}_step",
                schema,
                lambda inputs: tensors_in(self._kernel(*inputs)),
                self.counts,
            )
            self._step = self._compiled_step.op

    def _registered(self, name: str, schema: str, run: Any, shapes: Any) -> Any:
        """`custom_op` would add tens of microseconds of Python to each call."""
        library = self._library
        if not hasattr(torch.ops.flopsmith, name):  # The module may be imported again.
            library.define(name + schema, tags=[torch.Tag.needs_exact_strides])
        library.impl(name, run, "CompositeExplicitAutograd", allow_override=True)
        op = getattr(torch.ops.flopsmith, name).default
        torch.library.register_fake(op, shapes, lib=library, allow_override=True)
        return op

    def run(self, *inputs: Tensor) -> Any:
        """What the kernel returns, or `NotImplemented` for a call that is the original's."""
        if not verified_shapes(inputs[0].device):
            return NotImplemented
        learns = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        if torch.compiler.is_compiling():
            return self._compiled(inputs, learns)
        if _is_watched() or (learns and not self._trains):
            return NotImplemented
        for at in self._mutated:
            torch.autograd.graph.increment_version(inputs[at])
        if learns:
            return under_autograd(self._counted, {"inputs": inputs})
        return with_direct_launches(self._counted, {"inputs": inputs})

    def _compiled(self, inputs: Sequence[Tensor], learns: bool) -> Any:
        if not learns:
            if self._mutated:
                # What Inductor has put off computing from an input, it computes just after an op
                # that writes to that input. So the first such op must leave it as it is.
                self._announce(*[inputs[at] for at in self._mutated])
            results = self._op(*inputs)
            return results if self._outputs else ()
        if self._step and has_static_sizes(inputs):
            return self._step(*inputs)
        return NotImplemented

    def _counted(self, inputs: Sequence[Tensor]) -> Any:
        self.counts["winner"] += 1
        if self._has_other_gpus:  # Triton launches on the current one.
            with torch.cuda.device_of(inputs[0]):
                return self._launched(inputs)
        return self._launched(inputs)

    def _launched(self, inputs: Sequence[Tensor]) -> Any:
        if self._prepare is None:
            return self._kernel(*inputs)
        named = dict(zip(self._names, inputs, strict=True))
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            refresh_before_replays(self._prepared, [named[name] for name in self._prepared.names])
        return self._prepared.call(self._kernel, named)

    def _as_an_op(self, *inputs: Tensor) -> Any:
        return _op_results(with_direct_launches(self._counted, {"inputs": inputs}), inputs)

    def _shapes(self, *inputs: Tensor) -> Any:
        def run(*given: Tensor) -> Any:
            kernel, prepare = self._for_shapes()
            if prepare is None:
                return _op_results(kernel(*given), given)
            weights = {name: given[self._names.index(name)] for name in self._prepared.names}
            return _op_results(kernel(*given, prepared=prepare(**weights)), given)

        return output_shapes(run, *inputs)


def this_line() -> int:
    return sys._getframe(1).f_lineno


def defined_again(module: dict[str, Any], lines: list[int] | None, *names: str) -> list[Any]:
    """Runs the module's code between these lines once more, and returns what the names then hold.

    A winner that allocates a workspace once would otherwise keep a fake tensor as that.
    """
    if lines:
        file, module, (first, last) = module["__file__"], dict(module), lines
        source = "".join(linecache.getlines(file)[first : last - 1])
        exec(compile("\n" * first + source, file, "exec"), module)
    return [module.get(name) for name in names]


def _nothing(*_: Tensor) -> None:
    pass


def _is_watched() -> bool:
    """Whether a mode, a transform or a tracer wants to see PyTorch's own operators."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd.forward_ad._current_level >= 0
    )


def _op_results(results: Any, inputs: Sequence[Tensor]) -> Any:
    """They must start their own memory, which neither an input nor another result shares."""
    owners = list(inputs)
    for result in tensors_in(results):
        is_shared = result.storage_offset() or any(shares_memory(result, one) for one in owners)
        owners.append(result.clone() if is_shared else result)
    outputs = owners[len(inputs) :]
    return tuple(outputs) if len(outputs) > 1 else next(iter(outputs), None)
