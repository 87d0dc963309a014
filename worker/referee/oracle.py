"""Runs the task's reference. Only the referee ever holds the results."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from flopsmith.protocol.failures import Refused
from flopsmith.protocol.launches import DryRun
from flopsmith.protocol.runner import Argument, Call, Execution, Follow
from flopsmith.worker.modules import placed_summary
from flopsmith.worker.no_gpu import has_gpu
from flopsmith.worker.referee.choices import expected_with_choices
from flopsmith.worker.referee.device_asserts import CheckedOperands
from flopsmith.worker.referee.runners import DryRuns, Kernel, RunnerSetup
from flopsmith.worker.referee.tf32 import ProductsInTf32
from flopsmith.worker.runtime.backward import with_options
from flopsmith.worker.runtime.calls import names_in, options_of
from flopsmith.worker.runtime.expected import (
    Expected,
    Leaf,
    Outcome,
    expected_of_pytorch,
    expected_of_triton,
)
from flopsmith.worker.task import Task
from flopsmith.worker.tensors import Arguments, tensors_in

_KEY = "reference"


class OriginalFailed(Exception):
    """The reference has no one answer for some inputs, which is no fault of a candidate."""


class OriginalRunner:
    """The user's Triton code as a reference. It has a runner of its own, since kernels crash."""

    def __init__(self, setup: RunnerSetup, source: str, seconds: float) -> None:
        """`seconds` is for each call."""
        self.kernel = Kernel(replace(setup, timed=False), source, seconds)
        self._setup, self.seconds = setup, seconds
        self.on_gpu = setup.device == "cuda"
        self.configs = 1
        """The most that an autotuner had to choose from, in the latest call with a `config`."""
        self.execution = Execution()
        """Of the latest call that was followed."""

    def start(self) -> None:
        """Starts the runner ahead of a call whose time matters. `run` reports any failure."""
        with suppress(Refused):
            self.kernel.allow(self.seconds)
            self.kernel.runner.is_sound()

    def dry_run(self, inputs: list[Argument], count: bool = False) -> DryRun:
        kernel, dry_runs = self.kernel, DryRuns(self._setup, task_files={})
        return dry_runs.start(kernel.source, inputs, kernel.folder, self.seconds, count).result()

    def run(
        self,
        arguments: Arguments,
        config: int | None = None,
        zero_bands: bool = False,
        follow: Follow | None = None,
    ) -> Outcome:
        """With `config`, no autotuner chooses. With `zero_bands`, a stray read finds no NaN."""
        try:
            self.kernel.allow(self.seconds)
            runner = self.kernel.runner
            runner.stage(_KEY, arguments)
            report = runner.ask(
                Call(_KEY, [], None, config=config, zero_bands=zero_bands, follow=follow)
            )
            self.configs, self.execution = report.configs, report.execution
            if report.overrun:
                raise Refused("out_of_bounds", f"it writes {report.overrun}")
            results = runner.read(report.results)
            return Outcome(
                report.structure, results, report.mutated, report.in_place, report.floats
            )
        except Refused as refusal:
            if follow is None:  # A followed call is stopped before it does any harm.
                self.kernel.recover(refusal)
            where = f" (line {refusal.line})" if refusal.line else ""
            if "SIGSEGV" in refusal.message:
                where = ", as an access far out of bounds does"
            raise OriginalFailed(f"{refusal.message.rstrip('.')}{where}") from refusal


def expect(task: Task, arguments: Arguments, own_error: bool = True) -> Expected:
    """Raises `OriginalFailed`. With `own_error`, a second run shows how exact the reference is."""
    if not (how := options_of(arguments)).get("wrt"):
        return _expect(task, arguments, own_error)
    # So an original that keeps state between its passes is still a standard.
    expected = _expect(task, with_options(arguments, in_order=True), own_error)
    leaves = [
        Leaf(name, tensor.stride())
        for name in how["wrt"]
        for tensor in tensors_in(dict(zip(names_in(arguments), arguments, strict=False))[name])
        if tensor.is_floating_point()
    ]
    are_last = expected.structure.endswith(f", ({', '.join(['Tensor'] * len(leaves))}))")
    return replace(expected, gradients=tuple(leaves)) if are_last else expected


def checked_reference(task: Task, *inputs: Any) -> Any:
    """Calls the reference under `CheckedOperands`."""
    assert task.reference
    with CheckedOperands():  # type: ignore[no-untyped-call]
        return task.reference(*inputs)


def _expect(task: Task, arguments: Arguments, own_error: bool) -> Expected:
    tolerance, tf32 = task.tolerance, task.tf32
    if task.run_original:
        run = task.run_original
        return expected_of_triton(run, arguments, tolerance, tf32, own_error, task.rounded)

    checked = partial(checked_reference, task)

    def of(reference: Callable[..., Any]) -> Expected:
        try:
            return expected_of_pytorch(reference, arguments, tolerance, tf32, own_error)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:
            raise OriginalFailed(placed_summary(error)[:600].rstrip(".")) from error

    if task.near_ties:
        return expected_with_choices(checked, arguments, of)
    expected = of(checked)
    if tf32 and own_error and not has_gpu():
        with suppress(Exception), ProductsInTf32():  # type: ignore[no-untyped-call]
            as_on_a_card = expected_of_pytorch(checked, arguments, tolerance, tf32, own_error=False)
            return _with_error_of(as_on_a_card, expected)
    return expected


def _with_error_of(other: Expected, expected: Expected) -> Expected:
    """The CPU's products are exact, so its run understates the error that a card's would have."""
    pairs = zip(expected.standards, other.standards, strict=True)
    standards = [mine.knowing(replace(mine, reference=one.reference)) for mine, one in pairs]
    return replace(expected, standards=standards)
