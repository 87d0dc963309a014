"""Runs the patched file, which is the winner's code in the user's text and so was never judged."""

import torch

from flopsmith.worker.export.judged import JudgedCalls
from flopsmith.worker.export.stage import Stage
from flopsmith.worker.tensors import largest_float, tensors_in


def rehearse(stage: Stage, winner: str, patched: str) -> bool:
    """Raises unless both give the same results at the CHECK shapes."""
    want, got = _results(stage, "winner", winner), _results(stage, "patched", patched)
    for mine, theirs in zip(got, want, strict=True):
        # Atomics may add in another order.
        atol = 0.02 * largest_float(theirs)
        torch.testing.assert_close(
            mine.double(), theirs.double(), atol=atol, rtol=0, equal_nan=True
        )
    return True


def _results(stage: Stage, name: str, source: str) -> list[torch.Tensor]:
    calls, results = JudgedCalls(stage, stage.load(name, source, as_the_users=True)), []
    for shape in stage.task.CHECK:
        with stage.surroundings(), torch.no_grad():
            arguments = calls.draw(shape, stage.device)
            results += tensors_in([calls(arguments), arguments])
    return results
