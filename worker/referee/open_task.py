"""Opens a task: makes sure that it and its starting kernel are sound, and learns from both."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import get_args

import torch

from flopsmith.protocol.codec import plain
from flopsmith.protocol.errors import EnvironmentFault, FlopsmithError, UsageError
from flopsmith.protocol.failures import Failure, Note, Refused
from flopsmith.protocol.launches import DryRun
from flopsmith.protocol.referee import OpenedTask
from flopsmith.protocol.runner import Argument
from flopsmith.worker.arena import outline
from flopsmith.worker.referee.checked_call import CheckedCall, fresh_inputs
from flopsmith.worker.referee.inputs import Case, Hidden, hidden_shape
from flopsmith.worker.referee.oracle import OriginalFailed
from flopsmith.worker.referee.rules import Rules, reserved_copies
from flopsmith.worker.referee.runners import Kernel
from flopsmith.worker.referee.work import WorkCounter
from flopsmith.worker.runtime.expected import Expected
from flopsmith.worker.task import Task, broken
from flopsmith.worker.tensors import Arguments, copy_of, map_tensors, tensors_in

MAX_CHECK_BYTES = 256 * 2**20
_MAX_BENCH_BYTES = 128 * 2**30
_COPIES_ON_A_GPU = 12
"""An estimate, for the referee with its float64 run and the runners together."""
_TRIES_FOR_A_HIDDEN_SHAPE = 3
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
        self.bench_inputs: dict[Case, Arguments] = {}
        """Drawn once, so that a rival that stays between verdicts is sent them once."""
        self._work = WorkCounter()
        self._functions: list[str] = []
        self.notes: list[Note] = []
        self._count_work()
        self._refuse_if_trivial()
        for case in self.example_calls:
            with self._blame_task(case):
                self._functions.append(self.call_at(case).arguments[-1]["function"])
        reserved = reserved_copies(self._work.operators) if task.reference else set()
        self.rules = Rules(reserved, task.library_calls)

    def call_at(self, case: Case) -> CheckedCall:
        arguments = self.bench_inputs.get(case) or fresh_inputs(self.definition, case, self.device)
        return CheckedCall(self.definition, self.device, case, arguments)

    def outline(self, case: Case) -> Argument:
        """The arguments without their values, to compile for. None if the shape is no use."""
        with suppress(Exception):
            return outline(self.bench_inputs.get(case) or self._without_values(case))
        return None

    def check_start(self, is_settled: Callable[[], bool]) -> None:
        """Raises `Refused` if the starting kernel is wrong, unless that `is_settled` otherwise."""
        try:
            _ = self.start.runner  # An error on import belongs to no shape.
        except Refused as refusal:
            if refusal.code != "not_runnable":
                raise
        for case in [*self.checks, *(self.benches if self.device == "cuda" else [])]:
            if is_settled():
                return
            call = self.call_at(case)
            try:
                self._learn_from(call)
            except Refused as refusal:
                if refusal.code != "not_runnable":
                    raise refusal.during(str(call)) from None
                self.hidden = []
                return
        self.hidden = [found for case in self.hidden if (found := self._usable(case))]
        if not self.hidden:
            self.notes.append(
                Note(
                    "no_hidden_shapes", "Hidden shapes: the task or its starting kernel took none."
                )
            )

    def describe(self, failure: Failure | None, dry_run: DryRun) -> OpenedTask:
        """`failure` and `dry_run` are the starting kernel's."""
        return OpenedTask(
            failure,
            dry_run,
            self._work.total(),
            self._work.signature,
            list(dict.fromkeys(self._functions)),
            [{name: plain(size) for name, size in case.shape.items()} for case in self.benches],
            self.definition.tf32,
            self.definition.library_calls,
            has_reference=self.definition.reference is not None,
        )

    def start_passes(self, call: CheckedCall) -> bool:
        try:
            replace(call, same_address=False).make(self.start.runner, self.rules.learn)
        except Refused as refusal:
            if refusal.kind != "mismatch":
                self.start.reset()
            return False
        return True

    def _learn_from(self, call: CheckedCall) -> None:
        runner = self.start.runner
        began = time.monotonic()
        _, report = call.make(runner, self.rules.learn)
        call.case.seconds, call.case.report = time.monotonic() - began, report
        call.case.elements = sum(each.numel() for each in tensors_in(call.arguments))
        if report.launches or not self.definition.library_calls:
            call.case.by_pytorch = set(report.by_pytorch)

    def _usable(self, case: Case) -> Case | None:
        for _ in range(_TRIES_FOR_A_HIDDEN_SHAPE):
            try:
                if self.definition.original and self.definition.reference and self.device == "cuda":
                    # A bad index raises on the CPU, but would end the CUDA context.
                    self.definition.reference(*fresh_inputs(self.definition, case, "cpu"))
                call = self.call_at(case)
                # At a shape that it was not written for, an original reads or leaves poison.
                if self.definition.run_original and not call.expected.finite:
                    raise OriginalFailed("its result is not finite")
                self._learn_from(call)
            except FlopsmithError:
                raise
            except Exception as error:
                if isinstance(error, Refused) and error.kind != "mismatch":
                    self.start.reset()
                assert case.kind in ("ragged", "aligned")
                case = Case(hidden_shape(self.definition, case.kind), case.kind)
            else:
                return case
        return None

    def _without_values(self, case: Case) -> Arguments:
        return fresh_inputs(self.definition, case, "meta")

    def _count_work(self) -> None:
        for case in self.benches:
            with self._blame_task(case):
                if self.device == "cuda":
                    self._measure_on_gpu(case)
                    continue
                self._refuse_if_large(case, _MAX_BENCH_BYTES, "any GPU")
                try:
                    self._work.add(self.definition, self._without_values(case))
                except (NotImplementedError, RuntimeError):  # It depends on its inputs' values.
                    self._refuse_if_large(case, _memory_bytes() // 8, "this machine's memory")
                    self._work.add(self.definition, fresh_inputs(self.definition, case, "cpu"))

    def _measure_on_gpu(self, case: Case) -> None:
        limit, earlier = torch.cuda.mem_get_info()[1] // _COPIES_ON_A_GPU, self._work.output_bytes
        self._refuse_if_large(case, limit, "this GPU")
        self.bench_inputs[case] = fresh_inputs(self.definition, case, "cuda")
        self._work.add(self.definition, map_tensors(copy_of, self.bench_inputs[case]))
        self._refuse_if_large(case, limit, "this GPU", self._work.output_bytes - earlier)

    def _refuse_if_trivial(self) -> None:
        shortcuts = []
        for case in self.checks:
            with self._blame_task(case):
                self._refuse_if_large(case, MAX_CHECK_BYTES, "a shape that is only checked")
                one, other = self.call_at(case), self.call_at(case)
                outline(one.arguments)
                if self.definition.original:
                    self._functions.append(one.arguments[-1]["function"])
                if [] in shortcuts and self.definition.reference is None:
                    continue  # The question is settled, and an original is slow to interpret.
                if not one.expected.standards:
                    raise UsageError("`reference` returns no tensor and changes none. Return one.")
                shortcuts.append(_shortcuts(one.expected, other.expected))
                if not (self.definition.reference and one.expected.has_float64):
                    self.notes = [Note("no_float64", _without_float64(self.definition))]
        if common := [name for name in shortcuts[0] if all(name in each for each in shortcuts)]:
            raise UsageError(
                f"Bad task: {common[0]} would pass at every CHECK shape, so passing proves "
                "nothing. Make the inputs random and the result depend on them, or tighten "
                "TOLERANCE."
            )

    def _refuse_if_large(self, case: Case, limit: int, limited: str, outputs: int = 0) -> None:
        size = outputs
        with suppress(Exception):
            size += sum(each.nbytes for each in tensors_in(self._without_values(case)))
        if size > limit:
            remedy = "Large shapes belong in BENCH" if case.kind == "CHECK" else _SMALLER
            counted = "inputs and outputs" if outputs else "inputs"
            raise UsageError(
                f"The {case.kind} shape {case} is too large for {limited}: it has {size >> 20} MB "
                f"of {counted}, and the limit is {limit >> 20} MB. {remedy}."
            )

    @contextmanager
    def _blame_task(self, case: Case) -> Iterator[None]:
        try:
            yield
        except FlopsmithError:
            raise
        except OriginalFailed as error:
            raise UsageError(f"The original fails at {case}: {error}.") from error
        except torch.OutOfMemoryError as error:
            raise EnvironmentFault(
                f"The GPU has too little free memory for {case}. {_SMALLER}."
            ) from error
        except (Exception, SystemExit) as error:
            raise broken(self._path, f"fails at {case}", error) from error


def _shortcuts(expected: Expected, other: Expected) -> list[str]:
    """The answers that pass without a look at the inputs. `other` is from another draw."""
    earlier = [each.reference for each in other.standards]
    answers = {
        "an output of zeros": [torch.zeros_like(each) for each in earlier],
        "a constant output": [
            torch.zeros_like(each).copy_(each.double().nanmean()) for each in earlier
        ],
        "the same output for any input": earlier,
    }
    passing = []
    for name, answer in answers.items():
        with suppress(Refused):
            expected.judge(answer)
            passing.append(name)
    return passing


def _memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _without_float64(task: Task) -> str:
    if task.reference is None:
        return (
            "Errors are against the original and not float64, because the original is Triton code."
        )
    standard = "the task's TOLERANCE" if task.tolerance else "3 rounding units of its own result"
    return f"The reference does not run in float64, so {standard} applied."
