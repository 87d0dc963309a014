"""Finds what a candidate would launch, by calling it on tensors that have no data."""

import hashlib
import inspect
import json
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from flopsmith.protocol.codec import decode, plain
from flopsmith.protocol.launches import DryRun
from flopsmith.protocol.machine import Card
from flopsmith.worker.analysis.assembly import instructions, matrix_instruction
from flopsmith.worker.analysis.buffers import Buffers, tensor_behind
from flopsmith.worker.analysis.counting import count_launch
from flopsmith.worker.analysis.misfit import misfit
from flopsmith.worker.analysis.operators import OperatorWatch
from flopsmith.worker.triton_api.offline import Call, OfflineTriton, register_use

MAX_LAUNCHES = 20_000
MAX_DISTINCT_LAUNCHES = 1024

_NEEDS_DATA = re.compile(
    r"meta (tensor|device|kernel)|device:? '?meta|'Meta' backend|data.(in)?dependent", re.IGNORECASE
)
_MEMORY_IN_ASSEMBLY = re.compile(
    r'inline_asm "[^"]*(?:(?:ld|st|red|atom|cp)\.[\w.:]*global|(?:global|buffer)_(?:load|store))'
)
_LIBRARIES = ("triton.", "torch.", "flopsmith.worker.", "contextlib.")

Json = dict[str, Any]


class _TooManyLaunches(BaseException):
    """Not an `Exception`, so that the candidate's own handlers let it through."""


def dry_run(
    load: Callable[[], Callable[..., Any]],
    inputs: Sequence[Sequence[Any]],
    card: Card,
    count: bool = True,
    for_a_gpu: bool = False,
) -> DryRun:
    """Compiles what the candidate launches, and touches no GPU.

    `load` imports the candidate and returns its `run`; `inputs` holds its arguments for each
    shape, with tensors on the meta device. Without `count`, kernels are only compiled. The
    candidate's errors are raised, and a launch's even if the candidate caught it.
    """
    record = _Record()
    triton = OfflineTriton(card, record.add_launch, _candidate_line, for_a_gpu)
    gap = None
    try:
        with triton.installed():
            run = load()
            for arguments in inputs:
                record.follow(run, arguments)
    except _TooManyLaunches:
        gap = (
            f"It makes over {MAX_LAUNCHES:,} launches, or over {MAX_DISTINCT_LAUNCHES:,} different "
            "ones, which is more than can be followed."
        )
    except Exception as error:
        if not triton.refusals and not _needs_data(error):
            raise
        gap = f"Its host code needs the values in a tensor, not only the shape: {error}"
    for refusal in triton.refusals[:1]:
        if failure := misfit(refusal, card):
            return DryRun(failure=failure)
        if not _needs_data(refusal.error):
            raise refusal.error
    if count and gap is None:
        gap = record.count()
    found = {
        "launches": [launch for launch, _ in record.launches.values()],
        "operators": list(record.operators.values()),
        "buffers": record.buffers.described,
        "gap": gap,
        "notes": [
            f"{kernel} is autotuned; its figures are for the first config that fits ({config})."
            for kernel, config in triton.autotuned.items()
        ],
    }
    return decode(DryRun, json.loads(json.dumps(found)))


class _Record:
    """The launches and operators seen so far. One that a loop repeats is kept once."""

    def __init__(self) -> None:
        self.buffers = Buffers()
        self.launches: dict[Hashable, tuple[Json, Call]] = {}
        self.operators: dict[Hashable, Json] = {}
        self._shape = -1
        self._total = 0

    def follow(self, run: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self._shape += 1
        self.buffers.mark(list(arguments), "input")
        with OperatorWatch(self.buffers, self._add_operator):
            outputs = run(*arguments)
        self.buffers.mark(outputs, "output")

    def add_launch(self, call: Call) -> None:
        tensors = [tensor_behind(argument) for _, argument in call.arguments]
        buffers = [self.buffers.index(tensor) for tensor in tensors if tensor is not None]
        line = _candidate_line()
        key = (self._shape, line, call.binary.key, call.grid, *buffers)
        if key not in self.launches:
            self.launches[key] = (_describe(call) | self._start(line), call)
        self._repeat(self.launches[key][0])

    def count(self) -> str | None:
        """Fills in the counts, and returns the reason if it cannot."""
        for launch, call in self.launches.values():
            if not call.binary.ttir:
                return f"{launch['name']} is written in Gluon."
            if _MEMORY_IN_ASSEMBLY.search(call.binary.ttir):
                return f"{launch['name']} reaches memory through inline assembly."
            try:
                launch["counts"] = counts = count_launch(call, self.buffers)
            except (LookupError, ValueError, TypeError, AttributeError, OverflowError) as error:
                # Triton's IR changes, and a form that we cannot read is not the kernel's fault.
                return f"The compiled form of {launch['name']} could not be counted: {error!r}"
            written = (each["bytes"] for each in counts["accesses"] if each["kind"] != "load")
            launch["stored_bytes"] = round(sum(written))
        return None

    def _add_operator(self, operator: Json) -> None:
        line = _candidate_line()
        key = (self._shape, line, operator["name"], *operator["reads"], *operator["writes"])
        self._repeat(self.operators.setdefault(key, operator | self._start(line)))

    def _start(self, line: int | None) -> Json:
        return {"line": line, "shape": self._shape, "repeats": 0}

    def _repeat(self, entry: Json) -> None:
        entry["repeats"] += 1
        self._total += 1
        if self._total > MAX_LAUNCHES or len(self.launches) > MAX_DISTINCT_LAUNCHES:
            raise _TooManyLaunches


def _describe(call: Call) -> Json:
    binary = call.binary
    registers, spills = register_use(binary)
    return {
        "name": binary.name,
        "grid": call.grid,
        "constants": {
            name: plain(getattr(value, "value", value)) for name, value in call.constants.items()
        },
        "options": binary.options,
        "registers": registers,
        "spills": spills,
        "shared_bytes": binary.shared_bytes,
        "has_dot": " tt.dot" in binary.ttir,
        "stored_bytes": 0,
        "warp_size": binary.warp_size,
        "matrix_instruction": matrix_instruction(binary.assembly),
        "digest": _digest(call),
    }


def _digest(call: Call) -> str:
    binary = call.binary
    scalars = [value for _, value in call.arguments if isinstance(value, int | float)]
    resources = (binary.options["num_warps"], binary.shared_bytes)
    program = (instructions(binary.assembly), resources, scalars)
    return hashlib.sha256(repr(program).encode()).hexdigest()[:20]


def _needs_data(error: Exception) -> bool:
    return isinstance(error, RuntimeError | TypeError) and bool(_NEEDS_DATA.search(str(error)))


def _candidate_line() -> int | None:
    frame = inspect.currentframe()
    while frame and f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES):
        frame = frame.f_back
    return frame.f_lineno if frame else None
