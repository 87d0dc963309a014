"""Opens a task: makes sure that it and its starting kernel are sound, and learns from both."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import get_args

import torch

from flopsmith.worker.arena import encode
from flopsmith.worker.errors import EnvironmentFault, FlopsmithError, UsageError
from flopsmith.worker.formats.folder import broken
from flopsmith.worker.referee.conduct import Conduct, reserved_copies
from flopsmith.worker.referee.entrant import Entrant
from flopsmith.worker.referee.needs import Needs
from flopsmith.worker.referee.original import OriginalFailed
from flopsmith.worker.referee.shapes import Case, Hidden, hidden_shape
from flopsmith.worker.referee.trial import Trial, fresh_inputs
from flopsmith.worker.refusal import NotRunnable, Refused
from flopsmith.worker.runtime.expected import Expected
from flopsmith.worker.task import Task
from flopsmith.worker.tensors import Arguments, copy_of, map_tensors, tensors_in

MAX_CHECK_BYTES = 256 * 2**20
_MAX_BENCH_BYTES = 128 * 2**30
_COPIES_ON_A_GPU = 12
"""An estimate, for the referee with its float64 run and the runners together."""
_TRIES_FOR_A_HIDDEN_SHAPE = 3
_SMALLER = "Give a smaller one with --shape NAME=VALUE"


class Baseline:
    """Making one raises `UsageError` for a bad task."""

    def __init__(self, task: Task, path: Path, device: str, start: Entrant) -> None:
        self.task, self.device, self.start = task, device, start
        self._path = path
        self.checks = [Case(shape, "CHECK") for shape in task.check]
        self.example_calls = [Case(shape, "CHECK") for shape in task.example_calls]
        self.benches = [Case(shape, "BENCH") for shape in task.bench]
        self.hidden = [Case(hidden_shape(task, kind), kind) for kind in get_args(Hidden)]
        self.bench_inputs: dict[Case, Arguments] = {}
        """Drawn once, so that a rival that stays between verdicts is sent them once."""
        self.needs = Needs()
        self.unchecked: list[str] = []
        self._measure_needs()
        self._refuse_if_trivial()
        for case in self.example_calls:
            with self._blame_task(case):
                self.needs.functions.append(self.trial(case).arguments[-1]["function"])
        reserved = reserved_copies(self.needs.operators) if task.reference else set()
        self.conduct = Conduct(reserved, task.library_calls)

    def trial(self, case: Case) -> Trial:
        arguments = self.bench_inputs.get(case) or fresh_inputs(self.task, case, self.device)
        return Trial(self.task, self.device, case, arguments)

    def outline(self, case: Case) -> object:
        """The arguments without their values, to compile for. None if the shape is no use."""
        with suppress(Exception):
            return encode(self.bench_inputs.get(case) or self._without_values(case))
        return None

    def examine_start(self, is_settled: Callable[[], bool]) -> None:
        """Raises `Refused` if the starting kernel is wrong, unless that `is_settled` otherwise."""
        with suppress(NotRunnable):
            _ = self.start.remote  # An error on import belongs to no shape.
        for case in [*self.checks, *(self.benches if self.device == "cuda" else [])]:
            if is_settled():
                return
            trial = self.trial(case)
            try:
                self._learn_from(trial)
            except NotRunnable:
                self.hidden = []
                return
            except Refused as refusal:
                raise refusal.during(str(trial)) from None
        self.hidden = [found for case in self.hidden if (found := self._usable(case))]
        if not self.hidden:
            self.unchecked.append("Hidden shapes: the task or its starting kernel took none.")

    def start_passes(self, trial: Trial) -> bool:
        try:
            replace(trial, same_address=False).put(self.start.remote, self.conduct.learn)
        except Refused as refusal:
            if refusal.kind != "mismatch":
                self.start.reset()
            return False
        return True

    def _learn_from(self, trial: Trial) -> None:
        remote = self.start.remote
        began = time.monotonic()
        _, seen = trial.put(remote, self.conduct.learn)
        trial.case.seconds, trial.case.seen = time.monotonic() - began, seen
        trial.case.elements = sum(each.numel() for each in tensors_in(trial.arguments))
        if seen["launches"] or not self.task.library_calls:
            trial.case.by_pytorch = set(seen["by_pytorch"])

    def _usable(self, case: Case) -> Case | None:
        for _ in range(_TRIES_FOR_A_HIDDEN_SHAPE):
            try:
                if self.task.original and self.task.reference and self.device == "cuda":
                    # A bad index raises on the CPU, but would end the CUDA context.
                    self.task.reference(*fresh_inputs(self.task, case, "cpu"))
                trial = self.trial(case)
                # At a shape that it was not written for, an original reads or leaves poison.
                if self.task.run_original and not trial.expected.finite:
                    raise OriginalFailed("its result is not finite")
                self._learn_from(trial)
            except FlopsmithError:
                raise
            except Exception as error:
                if isinstance(error, Refused) and error.kind != "mismatch":
                    self.start.reset()
                assert case.kind in ("ragged", "aligned")
                case = Case(hidden_shape(self.task, case.kind), case.kind)
            else:
                return case
        return None

    def _without_values(self, case: Case) -> Arguments:
        return fresh_inputs(self.task, case, "meta")

    def _measure_needs(self) -> None:
        for case in self.benches:
            with self._blame_task(case):
                if self.device == "cuda":
                    self._measure_on_gpu(case)
                    continue
                self._refuse_if_large(case, _MAX_BENCH_BYTES, "any GPU")
                try:
                    self.needs.add(self.task, self._without_values(case))
                except (NotImplementedError, RuntimeError):  # It depends on its inputs' values.
                    self._refuse_if_large(case, _memory_bytes() // 8, "this machine's memory")
                    self.needs.add(self.task, fresh_inputs(self.task, case, "cpu"))

    def _measure_on_gpu(self, case: Case) -> None:
        limit, earlier = torch.cuda.mem_get_info()[1] // _COPIES_ON_A_GPU, self.needs.output_bytes
        self._refuse_if_large(case, limit, "this GPU")
        self.bench_inputs[case] = fresh_inputs(self.task, case, "cuda")
        self.needs.add(self.task, map_tensors(copy_of, self.bench_inputs[case]))
        self._refuse_if_large(case, limit, "this GPU", self.needs.output_bytes - earlier)

    def _refuse_if_trivial(self) -> None:
        shortcuts = []
        for case in self.checks:
            with self._blame_task(case):
                self._refuse_if_large(case, MAX_CHECK_BYTES, "a shape that is only checked")
                one, other = self.trial(case), self.trial(case)
                encode(one.arguments)
                if self.task.original:
                    self.needs.functions.append(one.arguments[-1]["function"])
                if [] in shortcuts and self.task.reference is None:
                    continue  # The question is settled, and an original is slow to interpret.
                if not one.expected.standards:
                    raise UsageError("`reference` returns no tensor and changes none. Return one.")
                shortcuts.append(_shortcuts(one.expected, other.expected))
                if not (self.task.reference and one.expected.has_float64):
                    self.unchecked = [_without_float64(self.task)]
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
        return "Error against float64: the original is Triton code, so errors are against itself."
    standard = "the task's TOLERANCE" if task.tolerance else "3 rounding units of its own result"
    return f"Error against float64: the reference does not run in it, so {standard} applied."
