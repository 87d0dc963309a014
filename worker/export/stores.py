"""Finds the inputs that the original's kernels store to, by compiling them.

A call shows only those whose values it changed, and a clamp may change none.
"""

from contextlib import suppress

import torch

from flopsmith.protocol.codec import Message, decode
from flopsmith.protocol.machine import Card
from flopsmith.worker.analysis.dry_run import dry_run
from flopsmith.worker.export.outlines import form_of
from flopsmith.worker.export.stage import Stage
from flopsmith.worker.runtime.calls import Caller
from flopsmith.worker.tensors import Arguments, tensors_in


def stores(stage: Stage, start: str, card: Message) -> list[list[int]]:
    """For each CHECK shape, their places among the call's tensors."""
    if callable(stage.task.reference) or getattr(stage.task, "LIBRARY_CALLS", False):
        return []  # PyTorch counts each of its own writes.
    calls = Caller(stage.load("start", start, as_the_users=True))
    by_form: dict[str, list[int]] = {}
    found: list[list[int]] = []
    for shape in stage.task.CHECK:
        found.append([])
        # Some code cannot be followed without its data.
        with suppress(Exception), stage.surroundings("meta"), torch.no_grad():
            *values, how = stage.case(shape, "meta").arguments()
            arguments = (*values, how | {"wrt": []})
            if (form := repr(form_of(arguments))) not in by_form:
                by_form[form] = []
                by_form[form] = _stored_to(calls, arguments, card)
            found[-1] = by_form[form]
    return found


def _stored_to(calls: Caller, arguments: Arguments, card: Message) -> list[int]:
    launches = dry_run(lambda: lambda *each: calls(*each), [arguments], decode(Card, card)).launches
    accesses = (each for launch in launches for each in launch.accesses)
    buffers = {each.buffer for each in accesses if each.kind != "load"}
    # The inputs are the first buffers that a survey numbers.
    return [at for at in range(len(tensors_in(arguments))) if at in buffers]
