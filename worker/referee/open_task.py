"""Opens a task: makes sure that it and its starting kernel are sound, and learns from both."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import get_args

import torch

from flopsmith.protocol.codec import plain
from flopsmith.protocol.errors import (
    Disturbed,
    EnvironmentFault,
    FlopsmithError,
    UsageError,
    is_out_of_memory,
)
from flopsmith.protocol.export import ListedShape
from flopsmith.protocol.failures import Failure, Note, Refused
from flopsmith.protocol.launches import DryRun
from flopsmith.protocol.referee import BenchWorkload, OpenedTask, Trait
from flopsmith.protocol.runner import Argument, CallReport
from flopsmith.worker.arena import outline
from flopsmith.worker.referee.checked_call import CheckedCall, fresh_inputs
from flopsmith.worker.referee.inputs import (
    Case,
    Hidden,
    hidden_shape,
    scalings,
    shape_inside,
    shuffle,
)
from flopsmith.worker.referee.large_weights import CallBudget, too_large_without_a_gpu
from flopsmith.worker.referee.oracle import OriginalFailed, expect
from flopsmith.worker.referee.rules import Rules, reserved_copies
from flopsmith.worker.referee.runners import Kernel
from flopsmith.worker.referee.steadiness import is_empty, require_repeatable, shortcuts
from flopsmith.worker.referee.traits import function_of, traits_of
from flopsmith.worker.referee.work import WorkCounter
from flopsmith.worker.task import Shape, Task, is_rare, most_check_bytes
from flopsmith.worker.task_folder import broken
from flopsmith.worker.tensors import Arguments, copy_of, map_tensors, tensors_in
from flopsmith.worker.transforms import transformed

_MAX_BENCH_BYTES = 128 * 2**30
_COPIES_ON_A_GPU = 12
"""An estimate, for the referee with its float64 run and the runners together."""
_TRIES_FOR_A_HIDDEN_SHAPE = 3
_TELLING_SCALINGS = 8
_SHAPES_INSIDE_A_RANGE = 3
_SMALLER = "Give a smaller one with --shape NAME=VALUE"


class OpenTask:
    """A task with its shapes and rules. Making one raises `UsageError` for a bad task."""

    def __init__(self, task: Task, path: Path, device: str, start: Kernel) -> None:
        self.definition, self.device, self.start = task, device, start
        self._path = path
        self.checks = [Case(shape, "CHECK") for shape in task.check]
        self.example_calls = [Case(shape, "CHECK") for shape in task.example_calls]
        self.benches = [Case(shape, "BENCH") for shape in task.bench]
        self.hidden = [Case(hidden_shape(task, kind), kind) for kind in get_args(Hidden)]
        self.inside_ranges = list(map(shape_inside, task.ranges * _SHAPES_INSIDE_A_RANGE))
        self.bench_inputs: dict[Case, Arguments] = {}
        """Drawn once, so that a rival that stays between verdicts is sent them once."""
        self.starts_from_original = task.is_original(start.source)
        self._work = {case: WorkCounter() for case in self.benches}
        self._functions: list[str] = []
        self._further: dict[str, Case | None] = {}
        spares = task.bench if task.reference or device == "cuda" else []  # Or slow to interpret.
        self._spares = [Case(shape, "CHECK") for shape in spares if shape not in task.check]
        """The user's own shapes, for when the original takes none of those made up for CHECK."""
        self.notes: list[Note] = []
        self.not_run = None if device == "cuda" else too_large_without_a_gpu(task)
        """Why no call is made, if none is."""
        self._count_work()
        for case in (*self.checks, *self.example_calls):
            with self._blame_task(case):
                if case in self.checks and (excess := self._too_large_to_check(case)):
                    raise UsageError(f"{excess}. Large shapes belong in BENCH.")
                draw = self._without_values if task.has_large_weights else self.inputs_at
                outline(arguments := draw(case))
                self._functions += [arguments[-1]["function"]] if task.original else []
        if not self.not_run:
            self._refuse_if_trivial()
        operators = [name for work in self._work.values() for name in work.operators]
        reserved = reserved_copies(operators) if task.reference else set()
        self.rules = Rules(reserved, task.library_calls)

    @property
    def dropped(self) -> list[ListedShape]:
        kept, task = [case.shape for case in (*self.checks, *self.example_calls)], self.definition
        checks: list[ListedShape] = [
            ("CHECK", at) for at, s in enumerate(task.check) if s not in kept
        ]
        calls = enumerate(task.example_calls)
        return checks + [("EXAMPLE_CALLS", at) for at, shape in calls if shape not in kept]

    def inputs_at(self, case: Case) -> Arguments:
        return self.bench_inputs.get(case) or fresh_inputs(self.definition, case, self.device)

    def call_at(self, case: Case) -> CheckedCall:
        return CheckedCall(self.definition, self.device, case, self.inputs_at(case))

    def outline(self, case: Case) -> Argument:
        """The arguments without their values, to compile for. None if the shape is no use."""
        with suppress(Exception):
            return outline(self.bench_inputs.get(case) or self._without_values(case))
        return None

    def traits_at(self, case: Case) -> list[Trait]:
        return list(traits_of(self._outlined(case)))

    def case_at(self, shape: Shape) -> Case | None:
        """A further shape to check at, if the reference and the starting kernel agree there."""
        if (key := repr(shape)) not in self._further:
            case = Case(shape, "CHECK")
            self._further[key] = case if self._is_usable(case) else None
        return self._further[key]

    def check_start(self, is_settled: Callable[[], bool], seconds: float) -> None:
        """Raises `Refused` if the starting kernel is wrong, unless that `is_settled` otherwise."""
        try:
            _ = self.start.runner  # An error on import belongs to no shape.
        except Refused as refusal:
            if refusal.code != "not_runnable":
                raise
        budget = CallBudget(self.definition, self.device, seconds)
        for case in self.checks_and(*self.bench_inputs):
            if is_settled():
                return
            if self.not_run or not budget.allows_another():
                self.hidden = []
                return
            try:
                self._learn_from(self.call_at(case))
            except OriginalFailed as failure:
                self.drop(case, failure)
            except Refused as refusal:
                if self.cannot_run_here(refusal):
                    self.hidden = []
                    return
                if not self.starts_from_original:
                    raise refusal.during(f"At {case}") from None
                self.drop(case, refusal.during(f"At {case}"))
        for case in list(filter(self._lacks_an_answer, self.checks)):
            self.drop(case, OriginalFailed("its result is empty or not finite"))
        self.hidden = [
            found
            for case in self.hidden
            if budget.allows_another() and (found := self._usable(case))
        ]
        if not self.hidden:
            text = "Hidden shapes: the task or its starting kernel took none."
            self.notes.append(Note("no_hidden_shapes", text))
        if self.definition.original:
            self._try_shuffling()

    def cannot_run_here(self, refusal: Refused) -> bool:
        """Whether it shows only that there is no GPU. Large weights are slow to interpret."""
        is_slow = self.device != "cuda" and self.definition.has_large_weights
        return refusal.code == "not_runnable" or (is_slow and refusal.kind == "timeout")

    def drop(self, case: Case, cause: OriginalFailed | Refused) -> Note:
        """Stops checking at a shape that the original cannot take. Raises if that shape is needed.

        Of an original, every CHECK shape counts as made up: a task folder does not say which were.
        """
        if is_out_of_memory(cause):
            raise Disturbed(str(cause))
        is_made_up = case.is_hidden or (case.kind == "CHECK" and self.definition.original)
        while is_made_up and self.checks == [case] and self._spares:
            if not self._too_large_to_check(spare := self._spares.pop(0)):
                self.checks.append(spare)
        if not is_made_up or self.checks == [case]:
            with nullcontext() if isinstance(cause, Refused) else self._blame_task(case):
                raise cause
        for cases in (self.checks, self.hidden, self.example_calls):
            cases[:] = [kept for kept in cases if kept is not case]
        reason = str(cause).removesuffix(f" At {case}.").rstrip(".")
        text = f"Calls at {case}: the original cannot take that shape here: {reason}."
        self.notes.append(note := Note("dropped_shape", text))
        return note

    def describe(self, failure: Failure | None, dry_run: DryRun) -> OpenedTask:
        """`failure` and `dry_run` are the starting kernel's."""
        workloads = [
            BenchWorkload(
                {k: plain(v) for k, v in case.shape.items() if (k, v) != ("gradients", True)},
                work.total(),
                weight,
                "training" if work.wrt else "forward",
                work.wrt,
                work.signature,
                function=function_of(self._outlined(case)),
                traits=self.traits_at(case),
            )
            for (case, work), weight in zip(
                self._work.items(), self.definition.bench_weights, strict=True
            )
        ]
        return OpenedTask(
            failure,
            dry_run,
            self._work[self.benches[0]].signature,
            list(dict.fromkeys(self._functions)),
            workloads,
            self.definition.tf32,
            self.definition.library_calls,
            has_reference=self.definition.reference is not None,
            preparable=list(self.definition.preparable),
        )

    def failure_of_the_start(self, call: CheckedCall) -> Refused | OriginalFailed | None:
        try:
            self._call_start(replace(call, same_address=False))
        except (Refused, OriginalFailed) as refusal:
            return refusal
        return None

    def checks_and(self, *others: Case) -> Iterator[Case]:
        """The CHECK shapes, also any that replaces a dropped one on the way, and then `others`."""
        seen: list[Case] = []
        while case := next((case for case in (*self.checks, *others) if case not in seen), None):
            seen.append(case)
            yield case

    def as_the_starts(self, call: CheckedCall) -> CheckedCall:
        """The call as the starting kernel gets it."""
        is_eager = self.definition.library_calls and not self.rules.launches
        is_large = self.definition.mode == "training" and call.case.kind == "BENCH"
        return replace(call, lean=True) if is_eager and is_large else call

    def _call_start(self, call: CheckedCall) -> CallReport:
        try:
            return self.as_the_starts(call).make(self.start.runner, self.rules.learn)[1]
        except Refused as refusal:
            if refusal.kind != "mismatch":
                self.start.recover(refusal)
            raise

    def _learn_from(self, call: CheckedCall) -> None:
        """Raises `OriginalFailed`, or `Refused` for the start."""
        task, case, began = self.definition, call.case, time.monotonic()
        case.has_answer = call.expected.finite and not is_empty(call.expected)
        case.report = report = self._call_start(call)
        case.seconds = time.monotonic() - began
        case.elements = sum(tensor.numel() for tensor in tensors_in(call.arguments))
        if report.launches or not task.library_calls:
            case.by_pytorch = set(report.by_pytorch)
        # A second run is slow to interpret, so there it waits until two runs differ.
        if task.original and case.kind != "BENCH" and (task.reference or self.device == "cuda"):
            require_repeatable(task, call.arguments, call.expected)

    def _lacks_an_answer(self, case: Case) -> bool:
        """Whether the original's result is empty or not finite there, but not at every shape."""

        def kind(of: Case) -> object:
            return of.shape.get("call"), bool(of.shape.get("gradients"))

        if case.has_answer or is_rare(case.shape) or not self.definition.original:
            return False
        # At a shape that it was not written for, a kernel reads or leaves poison.
        is_poison = case.is_hidden and self.definition.run_original is not None
        return is_poison or any(c.has_answer and kind(c) == kind(case) for c in self.checks)

    def _usable(self, case: Case) -> Case | None:
        """That hidden shape or another like it, at which the reference and the start agree."""
        for _ in range(_TRIES_FOR_A_HIDDEN_SHAPE):
            if self._is_usable(case):
                return case
            assert case.kind in ("ragged", "aligned")
            case = Case(hidden_shape(self.definition, case.kind), case.kind)
        return None

    def _is_usable(self, case: Case) -> bool:
        try:
            self._learn_from(self.call_at(case))
        except (FlopsmithError, torch.AcceleratorError):
            raise
        except Exception:  # Even `make_inputs` may refuse the shape.
            return False
        return not self._lacks_an_answer(case)

    def _outlined(self, case: Case) -> Arguments:
        with suppress(Exception):
            return self.bench_inputs.get(case) or self._without_values(case)
        return ()

    def _try_shuffling(self) -> None:
        """Timed calls get shuffled inputs, unless the original cannot take those."""
        for case, arguments in self.bench_inputs.items():
            shuffled = transformed(arguments, shuffle(self.definition, arguments))
            try:
                expect(self.definition, shuffled, own_error=False)
            except OriginalFailed as failure:
                self.definition = replace(self.definition, may_shuffle=False)
                text = f"Timed calls on shuffled inputs: the original fails at {case}: {failure}."
                self.notes.append(Note("dropped_shape", text))
                return

    def _without_values(self, case: Case) -> Arguments:
        return fresh_inputs(self.definition, case, "meta")

    def _count_work(self) -> None:
        for case, work in self._work.items():
            with self._blame_task(case):
                if self.device == "cuda":
                    self._measure_on_gpu(case, work)
                    continue
                self._refuse_if_large(case, _MAX_BENCH_BYTES, "any GPU")
                try:
                    work.add(self.definition, self._without_values(case))
                except (NotImplementedError, RuntimeError):  # It depends on its inputs' values.
                    self._refuse_if_large(case, _memory_bytes() // 8, "this machine's memory")
                    work.add(self.definition, fresh_inputs(self.definition, case, "cpu"))
                if work.may_skip_rows and work.is_quick_on_a_cpu:
                    work.skip_unneeded(self.definition, fresh_inputs(self.definition, case, "cpu"))

    def _measure_on_gpu(self, case: Case, work: WorkCounter) -> None:
        limit = torch.cuda.mem_get_info()[1] // _COPIES_ON_A_GPU
        self._refuse_if_large(case, limit, "this GPU")
        self.bench_inputs[case] = fresh_inputs(self.definition, case, "cuda")
        work.add(self.definition, map_tensors(copy_of, self.bench_inputs[case]))
        self._refuse_if_large(case, limit, "this GPU", work.output_bytes)
        if work.may_skip_rows:
            work.skip_unneeded(self.definition, self.bench_inputs[case])

    def _refuse_if_trivial(self) -> None:
        found: list[list[str]] = []
        for case in self.checks_and():
            if [] in found and (self.definition.original or self.definition.has_large_weights):
                return  # The question is settled, and a call may be slow.
            with self._blame_task(case):
                one, other = self.call_at(case), self.call_at(case)
                try:
                    found.append(shortcuts(one.expected, other.expected))
                except OriginalFailed as failure:
                    self.drop(case, failure)
                    continue
                if not one.expected.standards:
                    raise UsageError("`reference` returns no tensor and changes none. Return one.")
                if not (self.definition.reference and one.expected.has_float64):
                    self.notes.append(Note("no_float64", _without_float64(self.definition)))
        common = [name for name in found[0] if all(name in names for names in found)]
        # The inputs of an original are our own choice, and other sizes of them may show more.
        if not common or (self.definition.original and all(map(self._scaling_tells, self.checks))):
            return
        if not (self.definition.may_be_constant and all(map(self._is_constant, self.checks))):
            raise UsageError(
                f"Bad task: {common[0]} would pass at every CHECK shape, so passing proves "
                "nothing. Make the inputs random and the result depend on them, or tighten "
                "TOLERANCE."
            )
        text = (
            "The original gives the same result for any input, so a kernel that only writes that "
            "result is correct, and its speedup says nothing about the arithmetic."
        )
        self.notes.append(Note("constant_result", text))

    def _is_constant(self, case: Case) -> bool:
        """Whether two draws give the same bits. A result that is merely small does not."""
        one, other = (self.call_at(case).expected.standards for _ in range(2))
        return all(torch.equal(a.reference, b.reference) for a, b in zip(one, other, strict=True))

    def _scaling_tells(self, case: Case) -> bool:
        """Whether one of the scaled inputs that a candidate gets rules out every fixed answer."""
        other = self.call_at(case)
        for call in islice(self.call_at(case).altered(scalings), _TELLING_SCALINGS):
            with suppress(OriginalFailed):
                if not shortcuts(call.expected, replace(other, transform=call.transform).expected):
                    return True
        return False

    def _too_large_to_check(self, case: Case) -> str | None:
        with suppress(Exception):
            arguments = self._without_values(case)
            limit = most_check_bytes(arguments)
            # Only the card limits weights, which the timed shapes have too.
            limit += min(self.definition.bytes_of_weights(arguments), self._timed_weight_bytes())
            return self._excess(case, limit, "a shape that is only checked")
        return None

    def _timed_weight_bytes(self) -> int:
        return max(map(self.definition.bytes_of_weights, map(self._outlined, self.benches)))

    def _refuse_if_large(self, case: Case, limit: int, limited: str, outputs: int = 0) -> None:
        if excess := self._excess(case, limit, limited, outputs):
            raise UsageError(f"{excess}. {_SMALLER}.")

    def _excess(self, case: Case, limit: int, limited: str, outputs: int = 0) -> str | None:
        """A sentence, if the inputs and `outputs` have more bytes than `limit`."""
        size = outputs
        with suppress(Exception):
            size += sum(tensor.nbytes for tensor in tensors_in(self._without_values(case)))
        if size <= limit:
            return None
        return (
            f"The {case.kind} shape {case} is too large for {limited}: it has {size >> 20} MB of "
            f"{'inputs and outputs' if outputs else 'inputs'}, and the limit is {limit >> 20} MB"
        )

    @contextmanager
    def _blame_task(self, case: Case) -> Iterator[None]:
        try:
            yield
        except (FlopsmithError, Disturbed):
            raise
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise EnvironmentFault(
                    f"The GPU has too little free memory for {case}. {_SMALLER}, or wait for its "
                    "other jobs."
                ) from error
            if not isinstance(error, OriginalFailed):
                raise broken(self._path, f"fails at {case}", error) from error
            if self.definition.original:
                raise UsageError(f"The original fails at {case}: {error}.") from error
            raise broken(self._path, f"fails at {case}", error.__cause__ or error) from error


def _memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _without_float64(task: Task) -> str:
    if task.original and not (task.reference and task.tolerance):
        why = "draws random numbers or cannot run in it" if task.reference else "is Triton code"
        return f"Errors are against the original and not float64, because the original {why}."
    standard = "the task's TOLERANCE" if task.tolerance else "3 rounding units of its own result"
    return f"The reference does not run in float64, so {standard} applied."
