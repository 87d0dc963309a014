"""Finds what a candidate would launch, by calling it on tensors that have no data."""

import hashlib
import inspect
import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from flopsmith.protocol.codec import plain
from flopsmith.protocol.failures import Failure
from flopsmith.protocol.launches import Buffer, DryRun, Launch, NarrowProduct, Operator, StepMemory
from flopsmith.protocol.machine import Card
from flopsmith.worker.analysis.counting import count_launch
from flopsmith.worker.analysis.ir import instructions, matrix_instruction
from flopsmith.worker.analysis.memory import memory_of
from flopsmith.worker.analysis.precision import PrecisionTrace
from flopsmith.worker.analysis.touched import Touch, touched
from flopsmith.worker.operators import flop_counter, name_of, role_of
from flopsmith.worker.tensors import dtype_name, tensors_in
from flopsmith.worker.training import completed, needs_gradients
from flopsmith.worker.triton_api.hooks import caller_of_launch, tensor_behind
from flopsmith.worker.triton_api.offline import (
    AMD_OPTIONS,
    CapturedLaunch,
    ForeignAssembly,
    LaunchError,
    OfflineTriton,
    exhausted_resource,
    register_use,
)

MAX_LAUNCHES = 20_000
MAX_DISTINCT_LAUNCHES = 1024
_UNRECORDED_CALLS = 3

_NEEDS_DATA = re.compile(
    r"meta (tensor|device|kernel)|device:? '?meta|'Meta' backend|data.(in)?dependent", re.IGNORECASE
)
_MEMORY_IN_ASSEMBLY = re.compile(
    r'inline_asm "[^"]*(?:(?:ld|st|red|atom|cp)\.[\w.:]*global|(?:global|buffer)_(?:load|store))'
)
_LIBRARIES = ("triton.", "torch.", "flopsmith.worker.", "contextlib.")


_PRODUCTS_WITH_A_VECTOR = ("mv", "addmv")

_REMEDIES = {
    "shared memory": "Use smaller tiles or a lower num_stages.",
    "threads": "Lower num_warps.",
}


class _TooManyLaunches(BaseException):
    """Not an `Exception`, so that the candidate's own handlers let it through."""


def dry_run(
    load: Callable[[], Callable[..., Any]],
    inputs: Sequence[Sequence[Any]],
    card: Card,
    count: bool = True,
    for_a_gpu: bool = False,
    prepared: Callable[[Sequence[Any]], Sequence[Any]] = lambda arguments: (),
) -> DryRun:
    """Compiles what the candidate launches, and touches no GPU.

    `load` imports the candidate and returns its `run`; `inputs` holds its arguments for each
    shape, with tensors on the meta device. Without `count`, kernels are only compiled. The
    candidate's errors are raised, and a launch's even if the candidate caught it. `prepared` gives
    further arguments, which count as inputs.
    """
    record = _Record()
    triton = OfflineTriton(card, record.add_launch, candidate_line, for_a_gpu)
    gap = None
    try:
        with triton.installed():
            run = load()
            for arguments in inputs:
                record.follow(run, [*arguments, *prepared(arguments)])
    except _TooManyLaunches:
        gap = (
            f"It makes over {MAX_LAUNCHES:,} launches, or over {MAX_DISTINCT_LAUNCHES:,} different "
            "ones, which is more than can be followed."
        )
    except Exception as error:
        if not triton.errors and not needs_data(error):
            raise
        gap = f"Its host code needs the values in a tensor, not only the shape: {error}"
    for failed in triton.errors[:1]:
        if failure := _refused_by_the_card(failed, card):
            return DryRun(failure=failure)
        if not needs_data(failed.error):
            raise failed.error
    if count and gap is None:
        gap = record.count()
    return DryRun(
        launches=[
            replace(one, repeats=record.repeats[key]) for key, one in record.launches.items()
        ],
        operators=[
            replace(op, repeats=record.repeats[key]) for key, op in record.operators.items()
        ],
        buffers=record.buffers,
        narrow_products=record.narrow_products,
        rounded=record.rounded,
        memory=record.memory,
        gap=gap,
        notes=[
            f"{kernel} is autotuned; its figures are for the first config that fits ({config})."
            for kernel, config in triton.autotuned.items()
        ],
    )


class _Record(TorchDispatchMode):
    """The launches, and the work left to PyTorch, so far. What a loop repeats is kept once."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.buffers: list[Buffer] = []
        self.launches: dict[Hashable, Launch] = {}
        self.operators: dict[Hashable, Operator] = {}
        self.repeats = Counter[Hashable]()
        self.narrow_products: list[NarrowProduct] = []
        self.rounded: dict[str, str] = {}
        self._precision = PrecisionTrace(())
        self._captured: dict[Hashable, tuple[CapturedLaunch, list[int | None]]] = {}
        # Holding a storage keeps its id from being used again.
        self._storages: dict[int, tuple[int, torch.UntypedStorage]] = {}
        self._shape, self._total = -1, 0
        self._flop_formulas = flop_counter().flop_registry
        self.memory: dict[int, StepMemory] = {}
        self._unrecorded: int | None = None
        """The launches of the calls that only find a step's layouts and memory."""

    def follow(self, run: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self._shape += 1
        if needs_gradients(arguments := tuple(arguments)):
            self._unrecorded = 0
            arguments = completed(run, arguments)
            self.memory[self._shape] = memory_of(run, arguments)
            self._unrecorded = None
        self._mark(list(arguments), "input")
        self._precision = PrecisionTrace(arguments)
        with self, self._precision:
            outputs = run(*arguments)
        self.narrow_products += self._precision.narrow_products(self._shape, outputs)
        self.rounded |= self._precision.rounded(outputs)
        self._mark(outputs, "output")

    def add_launch(self, captured: CapturedLaunch) -> None:
        if self._unrecorded is not None:
            self._unrecorded += 1
            if self._unrecorded > _UNRECORDED_CALLS * MAX_LAUNCHES:
                raise _TooManyLaunches
            return
        tensors = [tensor_behind(argument) for _, argument in captured.arguments]
        buffers = [None if tensor is None else self._buffer_of(tensor) for tensor in tensors]
        line = candidate_line()
        key = (self._shape, _in_backward(), line, captured.binary.key, captured.grid, *buffers)
        if key not in self.launches:
            self.launches[key] = _describe(captured, line, self._shape)
            self._captured[key] = (captured, buffers)
            self._precision.note_launch(captured.binary.ttir, tensors_in(tensors))
        self._repeat(key)

    def count(self) -> str | None:
        """Fills in the launches' counts, and returns the reason if it cannot."""
        for key, (captured, buffers) in self._captured.items():
            name, ttir = captured.binary.name, captured.binary.ttir
            if not ttir:
                return f"{name} is written in Gluon."
            if _MEMORY_IN_ASSEMBLY.search(ttir):
                return f"{name} reaches memory through inline assembly."
            try:
                counts = count_launch(captured, buffers)
            except (LookupError, ValueError, TypeError, AttributeError, OverflowError) as error:
                # Triton's IR changes, and a form that we cannot read is not the kernel's fault.
                return f"The compiled form of {name} could not be counted: {error!r}"
            stored = round(sum(access.bytes for access in counts.accesses if access.kind != "load"))
            self.launches[key] = replace(self.launches[key], counts=counts, stored_bytes=stored)
        return None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operator imports torch._dynamo, which takes seconds.
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name, role, (read, written) = name_of(func), role_of(func), touched(func, args, result)
        if not (writes := self._sizes(written)) or role in ("view", "allocate"):
            return result
        reads = self._sizes(read)
        count = self._flop_formulas.get(func.overloadpacket)
        flops = count(*args, **(kwargs or {}), out_val=result) if count else 0
        if name in _PRODUCTS_WITH_A_VECTOR:
            flops = 2 * tensors_in(args)[-2].numel()
        line, precision = candidate_line(), _precision(tensors_in(result)[0].dtype)
        key = (self._shape, _in_backward(), line, name, *reads, *writes)
        operator = Operator(name, line, self._shape, 1, reads, writes, flops, precision)
        self.operators.setdefault(key, replace(operator, in_backward=_in_backward()))
        self._precision.note_operator(func, args, result, line)
        self._repeat(key)
        return result

    def _repeat(self, key: Hashable) -> None:
        self.repeats[key] += 1
        self._total += 1
        if self._total > MAX_LAUNCHES or len(self.launches) > MAX_DISTINCT_LAUNCHES:
            raise _TooManyLaunches

    def _buffer_of(self, tensor: torch.Tensor) -> int:
        """One number for each storage, however many views and launches reach it."""
        storage = tensor.untyped_storage()
        if id(storage) not in self._storages:
            self._storages[id(storage)] = (len(self.buffers), storage)
            dtype = dtype_name(tensor.dtype)
            self.buffers.append(Buffer("intermediate", storage.nbytes(), dtype, self._shape))
        return self._storages[id(storage)][0]

    def _mark(self, values: Any, role: Literal["input", "output"]) -> None:
        for index in map(self._buffer_of, tensors_in(values)):
            if self.buffers[index].role == "intermediate":  # An input that is returned stays one.
                self.buffers[index] = replace(self.buffers[index], role=role)

    def _sizes(self, touches: list[Touch]) -> dict[int, int]:
        return {
            self._buffer_of(tensor): size
            for tensor, size, _ in touches
            if tensor.is_meta and tensor.numel()
        }


def _describe(captured: CapturedLaunch, line: int | None, shape: int) -> Launch:
    binary, constants = captured.binary, captured.constants.items()
    registers, spills = register_use(binary)
    return Launch(
        name=binary.name,
        line=line,
        grid=captured.grid,
        constants={name: plain(getattr(value, "value", value)) for name, value in constants},
        options=binary.options,
        registers=registers,
        spills=spills,
        shared_bytes=binary.shared_bytes,
        has_dot=" tt.dot" in binary.ttir,
        stored_bytes=0,
        warp_size=binary.warp_size,
        matrix_instruction=matrix_instruction(binary.assembly),
        shape=shape,
        digest=_digest(captured),
        in_backward=_in_backward(),
    )


def _digest(captured: CapturedLaunch) -> str:
    binary = captured.binary
    scalars = [value for _, value in captured.arguments if isinstance(value, int | float)]
    resources = (binary.options["num_warps"], binary.shared_bytes)
    program = (instructions(binary.assembly), resources, scalars)
    return hashlib.sha256(repr(program).encode()).hexdigest()[:20]


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def needs_data(error: Exception) -> bool:
    return isinstance(error, RuntimeError | TypeError) and bool(_NEEDS_DATA.search(str(error)))


def candidate_line() -> int | None:
    # A library may wrap the autotuner or the launch, and its frames lie below `kernel[grid](...)`.
    frame = caller_of_launch() or inspect.currentframe()
    while frame and f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES):
        if frame.f_code is torch.autograd.grad.__code__:  # Autograd's own operators have no line.
            return None
        frame = frame.f_back
    return frame.f_lineno if frame else None


def _precision(dtype: torch.dtype) -> str:
    if dtype == torch.float32:
        return "tf32" if torch.backends.cuda.matmul.allow_tf32 else "f32"
    return "f64" if dtype == torch.float64 else "f16"


def _refused_by_the_card(failed: LaunchError, card: Card) -> Failure | None:
    """The failure of a launch that only this card would refuse. None for any other error."""
    where, error = f"{card.name} ({card.target})", failed.error
    if exhausted := exhausted_resource(error):
        resource, needed, limit = exhausted
        remedy = _REMEDIES.get(resource, "Put the long dimension on axis 0.")
        if resource == "shared memory":
            resource = "bytes of shared memory" + (" (LDS)" if card.vendor == "amd" else "")
        message = f"needs {needed} {resource}, and the limit on {where} is {limit}. {remedy}"
        return Failure.of("does_not_fit", f"{failed.kernel} {message}", failed.line)
    if isinstance(error, ForeignAssembly):
        message = f"has inline assembly for another GPU: {where} has no register for `{error}`"
        return Failure.of("compile", f"{failed.kernel} {message}", failed.line)
    for option in AMD_OPTIONS:
        if isinstance(error, KeyError) and "unrecognised" in str(error) and option in str(error):
            message = f"is launched with {option}, an AMD option that {where} refuses"
            return Failure.of("compile", f"{failed.kernel} {message}. Leave it out.", failed.line)
    return None
