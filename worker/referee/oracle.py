"""Runs the task's reference. Only the referee ever holds the results."""

from flopsmith.worker.runtime.expected import Expected, expected_of_pytorch, expected_of_triton
from flopsmith.worker.task import Task
from flopsmith.worker.tensors import Arguments


def expect(task: Task, arguments: Arguments, nudged: bool = True) -> Expected:
    """Lets the reference's own exceptions through. `nudged` is for an original in Triton."""
    if task.reference:
        return expected_of_pytorch(task.reference, arguments, task.tolerance, task.tf32)
    assert task.run_original
    return expected_of_triton(task.run_original, arguments, task.tolerance, task.tf32, nudged)
