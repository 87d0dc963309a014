"""Lists the operators of one eager step: who called each, and the memory that it touched."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from flopsmith.protocol.failures import Refused
from flopsmith.worker.model.app import App, tensors_of
from flopsmith.worker.model.calls import Call, CallTracer, is_pytorchs, lines_on_the_stack
from flopsmith.worker.model.markers import mark
from flopsmith.worker.model.operator_work import Invocation, bytes_of, plain_tensors
from flopsmith.worker.no_gpu import has_gpu
from flopsmith.worker.operators import role_of
from flopsmith.worker.triton_api import hooks

MOST_OPERATORS = 200_000
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@dataclass(eq=False)
class Buffer:
    bytes: int
    maker: int | None
    """The operator that made it. None for one from before the step, such as a weight."""
    storage: StorageWeakRef
    readers: list[int] = field(default_factory=list)
    outlives_the_step: bool = False


class Access(NamedTuple):
    buffer: Buffer
    offset: int
    bytes: int


class Site(NamedTuple):
    """Where an operator was called. One of the backward pass has that of its forward one."""

    call: Call | None
    lines: tuple[int, ...]


@dataclass(frozen=True)
class Operator:
    site: Site
    in_backward: bool
    reads: list[Access]
    writes: list[Access]
    elements: int
    matrix_flops: int = 0
    precision: str = ""
    is_library: bool = False
    """Whether it keeps a kernel of its own when the step is compiled."""
    is_reduction: bool = False
    waits_for_the_gpu: bool = False

    @property
    def launches(self) -> bool:
        """An allocation does not."""
        return self.elements > 0


@dataclass(frozen=True)
class Census:
    operators: list[Operator]
    calls: list[Call]
    returns_tensors: bool

    def bytes_needed(self, places: list[int], whole: set[int] | None = None) -> int:
        """What one kernel for these operators would move. Results within `whole` cost nothing."""
        own = whole or set(places)
        reads: dict[Buffer, dict[int, int]] = {}
        writes: dict[Buffer, dict[int, int]] = {}
        leaves: dict[Buffer, bool] = {}
        for place in places:
            operator = self.operators[place]
            for access in operator.reads:
                if access.buffer.maker not in own:
                    _add(reads, access)
            for access in operator.writes:
                if (buffer := access.buffer) not in leaves:
                    stays = buffer.maker in own and own.issuperset(buffer.readers)
                    leaves[buffer] = buffer.outlives_the_step or not stays
                if leaves[buffer]:
                    _add(writes, access)
        touched = (*reads.items(), *writes.items())
        return sum(min(sum(pieces.values()), buffer.bytes) for buffer, pieces in touched)


def _add(touched: dict[Buffer, dict[int, int]], access: Access) -> None:
    pieces = touched.setdefault(access.buffer, {})
    pieces[access.offset] = max(pieces.get(access.offset, 0), access.bytes)


def take_census(app: App) -> Census:
    """Makes one step. Under PyTorch's profiler, it marks where each operator begins."""
    tracer = CallTracer(app.model)
    listing = _Listing(tracer)
    with listing.watching(), tracer.tracing(app.function):
        outputs = app.step()
    for buffer in listing.buffers.values():
        buffer.outlives_the_step = not buffer.storage.expired()
    for place, operator in enumerate(listing.operators):
        for call in operator.site.call.outwards() if operator.site.call else ():
            call.operators.append(place)
    return Census(listing.operators, tracer.calls, bool(tensors_of(outputs)))


class OnPlainOperators(TorchDispatchMode):
    """A mode that sees the operators which have kernels, on tensors that have memory."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Launches of the app's own Triton kernels too."""

        def launcher(real: Any, kernel: Any, grid: Any) -> Callable[..., Any]:
            def launch(*args: Any, **kwargs: Any) -> Any:
                given = map(hooks.tensor_behind, (*args, *kwargs.values()))
                run = partial(real(kernel, grid), *args, **kwargs)
                with torch._C.DisableTorchFunction():
                    return self.launch(run, [tensor for tensor in given if tensor is not None])

            return launch

        with self, hooks.given_grids(launcher):
            yield

    def launch(self, run: Callable[[], Any], tensors: list[Tensor]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        if not isinstance(func, torch._ops.OpOverload) or func.namespace == "prim":
            return func(*args, **kwargs)
        # In inference mode, autograd is not there to take `linear` and its like apart.
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if role_of(func) == "view":
            self.view()
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            return self.run(func, args, kwargs)

    def view(self) -> None:
        pass

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class _Listing(OnPlainOperators):
    def __init__(self, tracer: CallTracer) -> None:
        super().__init__()
        self.operators: list[Operator] = []
        self.buffers: dict[int, Buffer] = {}
        """By the address of its storage's record, which a weak reference keeps from reuse."""
        self._tracer, self._device = tracer, "cuda" if has_gpu() else "cpu"
        self._node_sites: dict[int, Site] = {}
        self._filled: set[Buffer] = set()
        self._last_backward = Site(None, ())
        self._sites_until = torch._C._autograd._get_sequence_nr()

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        place, invocation = len(self.operators), Invocation(func, args, kwargs)
        if place >= MOST_OPERATORS:
            message = f"its step runs over {MOST_OPERATORS:,} operators. Make it do less."
            raise Refused("runtime", message)
        mark("")
        reads = list(self._accesses(invocation.reads()))
        mark(str(place))
        result = func(*args, **kwargs)
        outputs = plain_tensors(result)
        tensors = [t for t in (*invocation.inputs, *outputs) if t.device.type == self._device]
        if not tensors or (self._device == "cpu" and self._is_an_optimizers_counter(tensors)):
            return result
        known = {id(tensor) for tensor in invocation.inputs}
        made = [(tensor, bytes_of(tensor)) for tensor in outputs if id(tensor) not in known]
        writes = list(self._accesses(made, place))
        writes += self._accesses((t, invocation.bytes_written(t)) for t in invocation.mutated)
        flops = invocation.matrix_flops(result)
        largest = max((access.bytes for access in (*reads, *writes)), default=0)
        self._add(
            reads,
            writes,
            elements=0 if role_of(func) == "allocate" else -(-largest // tensors[0].element_size()),
            matrix_flops=flops,
            precision=invocation.precision if flops else "",
            is_library=flops > 0 or invocation.has_own_kernel,
            is_reduction=invocation.is_reduction,
            waits_for_the_gpu=invocation.waits_for_the_gpu,
        )
        return result

    def view(self) -> None:
        """It launches nothing, but its backward pass may."""
        is_forward_code = torch._C._current_autograd_node() is None or self._tracer.is_repeating
        if is_forward_code and torch._C._autograd._get_sequence_nr() > self._sites_until:
            self._forward_site()

    def launch(self, run: Callable[[], Any], tensors: list[Tensor]) -> Any:
        """A kernel is taken to write what was only allocated so far, and to read all else."""
        reads: list[Access] = []
        writes: list[Access] = []
        for access in self._accesses((tensor, bytes_of(tensor)) for tensor in tensors):
            maker = access.buffer.maker
            is_fresh = maker is not None and not self.operators[maker].launches
            (writes if is_fresh and access.buffer not in self._filled else reads).append(access)
        self._filled.update(access.buffer for access in writes)
        mark(str(len(self.operators)))
        self._add(
            reads, writes, elements=max(map(Tensor.numel, tensors), default=1), is_library=True
        )
        with _disable_current_modes():  # An autotuner's or the interpreter's are not the step's.
            return run()

    def _is_an_optimizers_counter(self, tensors: list[Tensor]) -> bool:
        """It would be on the host, and reading it would not wait for the GPU."""
        call = self._tracer.current
        return bool(call and is_pytorchs(call)) and not any(map(Tensor.dim, tensors))

    def _add(self, reads: list[Access], writes: list[Access], **facts: Any) -> None:
        for access in reads:
            access.buffer.readers.append(len(self.operators))
        node = torch._C._current_autograd_node()
        is_forward_code = node is None or self._tracer.is_repeating
        site = self._forward_site() if is_forward_code else self._backward_site(node)
        self.operators.append(Operator(site, node is not None, reads, writes, **facts))

    def _accesses(self, touched: Any, maker: int | None = None) -> Iterator[Access]:
        for tensor, size in touched:
            if tensor.device.type == self._device:
                storage = tensor.untyped_storage()
                if storage._cdata not in self.buffers:
                    buffer = Buffer(storage.nbytes(), maker, StorageWeakRef(storage))
                    self.buffers[storage._cdata] = buffer
                yield Access(self.buffers[storage._cdata], tensor.storage_offset(), size)

    def _forward_site(self) -> Site:
        """Autograd's nodes since the last operator are this one's."""
        site = Site(self._tracer.current, lines_on_the_stack())
        first, self._sites_until = self._sites_until, torch._C._autograd._get_sequence_nr()
        self._node_sites.update(dict.fromkeys(range(first, self._sites_until), site))
        return site

    def _backward_site(self, node: Any) -> Site:
        """A weight's gradient is accumulated right after the node that has computed it."""
        self._last_backward = self._node_sites.get(node._sequence_nr(), self._last_backward)
        return self._last_backward
