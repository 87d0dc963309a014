"""Follows an interpreted call: what it reads and writes, in which program, and at what cost."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

import numpy as np
from torch import Tensor
from triton.runtime.interpreter import GridExecutor, TensorHandle, interpreter_builder

from flopsmith.protocol.failures import Refused
from flopsmith.protocol.runner import NAN_AS_INTEGER, Execution, Follow
from flopsmith.worker.tensors import address, span
from flopsmith.worker.triton_api.hooks import tensor_behind
from flopsmith.worker.variations.sentinels import TestedIntegers, around

_LANES_A_STEP = 2048
_MOST_UNREAD_RUNS = 24
_NOBODY = -1
_PASS_VALUES_ON = ("create_int_cast", "create_broadcast", "create_expand_dims", "create_splat")
_COMPARISONS = {
    **{f"create_icmp{sign}{how.upper()}": how for sign in "SU" for how in ("lt", "le", "gt", "ge")},
    **{
        "create_icmpEQ": "eq",
        "create_icmpNE": "ne",
        "create_minsi": "near",
        "create_maxsi": "near",
    },
}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


class _Buffer:
    """A storage, with the programs of the present launch that have used each of its elements."""

    def __init__(self, tensor: Tensor, name: str) -> None:
        self.tensor, self.name, self.item = tensor, name, tensor.element_size()
        self.start, self.bytes = address(tensor), tensor.untyped_storage().nbytes()
        self.used = np.zeros(self.bytes // self.item, bool)
        self.begin_launch()

    def begin_launch(self) -> None:
        self.writer, self.first_reader, self.last_reader = np.full((3, len(self.used)), _NOBODY)

    @property
    def is_cut_short(self) -> bool:
        """A window leaves out a tensor's start. Code for a smaller tensor leaves out its end."""
        last = self.tensor.storage_offset() + span(self.tensor.shape, self.tensor.stride()) - 1
        return bool(self.used.any() and not self.used[last])


class Follower:
    """Raises `Refused` before an access out of bounds, and once a call has used up its steps."""

    def __init__(
        self, request: Follow, path: Path, inputs: list[Tensor], held: Callable[[], list[Tensor]]
    ) -> None:
        """`held` gives every tensor that the call has, as a kernel may load a pointer to any."""
        self._request, self._path, self._inputs, self._held = request, str(path), inputs, held
        self._buffers: dict[int, _Buffer] = {}
        self._lines: set[int] = set()
        self._on_the_host = TestedIntegers(inputs)
        self._tests: dict[tuple[object, int, str], set[tuple[int, int]]] = defaultdict(set)
        """By line, input and test: each operand, with what had been added to the input."""
        self._refusal: Refused | None = None
        self._steps = self._steps_before_launch = self._widest = 0
        self._program = self._programs = 0
        self._kernel = ""
        self._order_may_matter = self._has_atomics = False
        self._lost_update: int | None = None
        self._converts_nan: int | None = None

    @contextmanager
    def following(self) -> Iterator[None]:
        builder = interpreter_builder
        hooks: dict[str, Callable[..., Any]] = {
            "set_grid_idx": self._begin_program,
            "create_masked_load": self._load,
            "create_masked_store": self._store,
            "create_atomic_rmw": lambda real, *args: self._atomic(real, args, args[1], args[3]),
            "create_atomic_cas": lambda real, *args: self._atomic(real, args, args[0], None),
            **dict.fromkeys(("create_fp_to_si", "create_fp_to_ui"), self._to_integers),
            "create_add": partial(self._shifted, 1),
            "create_sub": partial(self._shifted, -1),
            **dict.fromkeys(_PASS_VALUES_ON, self._passed_on),
            **{name: partial(self._compared, how) for name, how in _COMPARISONS.items()},
        }
        bound = {name: partial(hook, getattr(builder, name)) for name, hook in hooks.items()}
        real_arguments = GridExecutor._init_args_hst

        def arguments(executor: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            named = dict(zip(executor.arg_names, args, strict=False)) | kwargs
            self._begin_launch(executor.fn.__name__, named)
            return real_arguments(executor, args, kwargs)

        try:
            with (
                patch.dict(vars(builder), bound),
                patch.object(GridExecutor, "_init_args_hst", arguments),
                patch.object(TensorHandle, "__post_init__", lambda made: self._count(made)),
                self._on_the_host,
            ):
                sys.settrace(self._trace)
                yield
        finally:
            sys.settrace(None)
            if self._refusal:  # The interpreter wraps what a kernel raises.
                raise self._refusal

    def result(self) -> Execution:
        # An operand that changes from program to program is a position, and no sentinel.
        tested = {
            (at, value)
            for (_, at, how), found in self._tests.items()
            if min(found)[0] == max(found)[0]
            for operand, shift in (min(found), max(found))
            for value in around(how, operand - shift)
        }
        return Execution(
            steps=self._steps,
            widest=self._widest,
            lines=sorted(self._lines),
            cut_short=[buffer.name for buffer in self._buffers.values() if buffer.is_cut_short],
            order_may_matter=self._order_may_matter,
            lost_update=None if self._has_atomics else self._lost_update,
            converts_nan=self._converts_nan,
            tested=sorted(tested | self._on_the_host.found),
            unread=[run for at in range(len(self._inputs)) for run in self._unread(at)],
        )

    def _unread(self, at: int) -> list[tuple[int, int, int]]:
        tensor = self._inputs[at]
        buffer = self._buffers.get(address(tensor))
        is_dense = span(tensor.shape, tensor.stride()) == tensor.numel() and tensor.is_contiguous()
        if not (buffer and is_dense and buffer.used.any()):
            return []
        edges = np.flatnonzero(np.diff(~buffer.used, prepend=False, append=False))
        return [
            (at, start, end) for start, end in edges.reshape(-1, 2)[-_MOST_UNREAD_RUNS:].tolist()
        ]

    def _trace(self, frame: FrameType, event: str, _: object) -> Any:
        if frame.f_code.co_filename != self._path:
            return None
        self._lines.add(frame.f_lineno)
        return self._trace

    def _line(self) -> int:
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_filename != self._path:
            frame = frame.f_back
        return frame.f_lineno if frame else 0

    def _refuse(self, refusal: Refused) -> None:
        self._refusal = self._refusal or refusal
        raise refusal

    def _count(self, made: Any) -> None:
        self._steps += 1 + made.data.size // _LANES_A_STEP
        self._require_steps(self._steps)

    def _require_steps(self, steps: float) -> None:
        if steps > self._request.most_steps:
            self._refuse(Refused("too_slow_to_interpret", "the call is too slow to interpret"))

    def _begin_launch(self, kernel: str, arguments: dict[str, Any]) -> None:
        self._kernel, self._program, self._steps_before_launch = kernel, _NOBODY, self._steps
        for buffer in self._buffers.values():
            buffer.begin_launch()
        for name, value in arguments.items():
            for tensor in map(tensor_behind, value if isinstance(value, tuple) else [value]):
                if tensor is not None and address(tensor) not in self._buffers:
                    self._buffers[address(tensor)] = _Buffer(tensor, f"`{name}` of `{kernel}`")

    def _begin_program(self, real: Callable[..., None], *index: int) -> None:
        grid = interpreter_builder.grid_dim
        self._program, self._programs = self._program + 1, math.prod(grid)
        if self._program == 2:
            spent = self._steps - self._steps_before_launch
            self._require_steps(self._steps_before_launch + spent * self._programs / 2)
        # Tracing is slow, and the programs in between seldom reach other lines.
        sys.settrace(self._trace if self._program in (0, self._programs - 1) else None)
        backwards = [size - 1 - at for size, at in zip(grid, index, strict=True)]
        real(*(backwards if self._request.backwards else index))

    def _locate(self, pointers: Any, mask: Any, verb: str) -> list[tuple[_Buffer, Any]]:
        """The buffers that an access touches, each with the elements."""
        addresses = pointers.data.astype(np.int64)
        self._widest = max(self._widest, addresses.size)
        if mask is not None:  # A block pointer's mask is a bare array, whose `data` is its buffer.
            addresses = addresses[np.broadcast_to(np.asarray(mask.data, bool), addresses.shape)]
        addresses, found = addresses.ravel(), []
        while addresses.size:
            buffer = self._buffer_at(int(addresses[0]), verb)
            offsets = addresses - buffer.start
            inside = (offsets >= 0) & (offsets < buffer.bytes)
            elements = offsets[inside] // buffer.item
            buffer.used[elements] = True
            found.append((buffer, elements))
            addresses = addresses[~inside]
        return found

    def _buffer_at(self, place: int, verb: str) -> _Buffer:
        for buffer in self._buffers.values():
            if 0 <= place - buffer.start < buffer.bytes:
                return buffer
        for tensor in self._held():
            if 0 <= place - address(tensor) < tensor.untyped_storage().nbytes():
                return self._buffers.setdefault(address(tensor), _Buffer(tensor, "a tensor"))

        def distance(buffer: _Buffer) -> int:
            return max(buffer.start - place, place - buffer.start - buffer.bytes)

        where = "outside every tensor"
        if nearest := min(self._buffers.values(), key=distance, default=None):
            element = (place - nearest.start) // nearest.item
            where = f"element {element} of {nearest.name}, which has {len(nearest.used)}"
        message = f"`{self._kernel}` {verb} out of bounds: {where}"
        self._refuse(Refused("out_of_bounds", message, self._line() or None))
        raise AssertionError

    def _is_another(self, programs: Any) -> Any:
        return (programs != _NOBODY) & (programs != self._program)

    def _load(self, real: Callable[..., Any], pointers: Any, mask: Any, *others: Any) -> Any:
        touched = self._locate(pointers, mask, "reads")
        for buffer, elements in touched:
            self._order_may_matter |= bool(self._is_another(buffer.writer[elements]).any())
            unread = elements[buffer.first_reader[elements] == _NOBODY]
            buffer.first_reader[unread] = buffer.last_reader[elements] = self._program
        loaded = real(pointers, mask, *others)
        if touched and loaded.data.dtype.kind == "i":
            loaded.source = self._on_the_host.input_like(touched[0][0].tensor), 0
        return loaded

    def _store(self, real: Callable[..., Any], pointers: Any, value: Any, *others: Any) -> Any:
        mask, *options = others
        for buffer, elements in self._locate(pointers, mask, "writes"):
            overwrites = self._is_another(buffer.writer[elements])
            was_read = self._is_another(buffer.first_reader[elements])
            self._order_may_matter |= bool((overwrites | was_read).any())
            if (overwrites & (buffer.last_reader[elements] == self._program)).any():
                self._note_update(pointers, value, mask)
            buffer.writer[elements] = self._program
        if self._request.backwards:  # Of lanes that share an address, the last one wins.
            shape = pointers.data.shape
            pointers, value, mask = (_reversed(part, shape) for part in (pointers, value, mask))
        return real(pointers, value, mask, *options)

    def _note_update(self, pointers: Any, value: Any, mask: Any) -> None:
        load = type(interpreter_builder).create_masked_load
        before = load(interpreter_builder, pointers, mask, value, None, None, False)
        if before.data.tobytes() != np.broadcast_to(value.data, before.data.shape).tobytes():
            self._lost_update = self._line()

    def _atomic(self, real: Callable[..., Any], args: Any, pointers: Any, mask: Any) -> Any:
        self._locate(pointers, mask, "updates")
        self._has_atomics = True
        self._order_may_matter |= self._programs > 1
        return real(*args)

    def _to_integers(self, real: Callable[..., Any], floats: Any, dtype: Any) -> Any:
        """The integer that a NaN becomes is undefined. Here it stands out, and differs by order."""
        result = real(floats, dtype)
        if floats.data.dtype.kind == "f" and (is_nan := np.isnan(floats.data)).any():
            self._converts_nan = self._line()
            marked = np.where(is_nan, NAN_AS_INTEGER + 16 * self._request.backwards, result.data)
            result.data = marked.astype(result.data.dtype)
        return result

    def _passed_on(self, real: Callable[..., Any], *args: Any) -> Any:
        result = real(*args)
        for argument in args:
            if isinstance(argument, TensorHandle) and hasattr(argument, "source"):
                result.source = argument.source
        return result

    def _shifted(self, sign: int, real: Callable[..., Any], left: Any, right: Any) -> Any:
        result = real(left, right)
        loaded, other = (right, left) if sign > 0 and hasattr(right, "source") else (left, right)
        if hasattr(loaded, "source") and _is_counted(other):
            result.source = loaded.source[0], loaded.source[1] + sign * int(other.data.flat[0])
        return result

    def _compared(self, how: str, real: Callable[..., Any], left: Any, right: Any) -> Any:
        for loaded, other, test in ((left, right, how), (right, left, _MIRRORED.get(how, how))):
            at, shift = getattr(loaded, "source", (None, 0))
            if at is not None and (operand := _uniform(other)) is not None:
                self._tests[self._line(), at, test].add((operand, shift))
        return real(left, right)


def _is_counted(handle: Any) -> bool:
    """Whether it is an integer that was not loaded."""
    return not hasattr(handle, "source") and handle.data.dtype.kind in "iu"


def _uniform(handle: Any) -> int | None:
    """The value in all lanes of an integer that was not loaded, if they have one."""
    is_uniform = _is_counted(handle) and handle.data.min() == handle.data.max()
    return int(handle.data.flat[0]) if is_uniform else None


def _reversed(handle: Any, shape: tuple[int, ...]) -> Any:
    lanes = np.broadcast_to(np.asarray(handle.data), shape)
    return TensorHandle(np.flip(lanes).copy(), handle.dtype)
