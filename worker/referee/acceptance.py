"""A task's own `accept`, which a kernel has to pass as well as the judge's comparison."""

from torch import Tensor

from flopsmith.protocol.failures import Note, Refused
from flopsmith.worker.modules import summary
from flopsmith.worker.no_gpu import Redirect
from flopsmith.worker.referee.checked_call import CheckedCall
from flopsmith.worker.referee.runners import Runner
from flopsmith.worker.runtime.calls import positional
from flopsmith.worker.runtime.expected import Expected
from flopsmith.worker.task import Shape, Task
from flopsmith.worker.tensors import Arguments, copy_of, map_tensors

_MOST_QUOTED = 400


def complaint(
    task: Task, shape: Shape, arguments: Arguments, results: list[Tensor], expected: Expected
) -> str | None:
    """What `accept` has against these results. It gets copies, which it may change."""
    assert task.accept
    count = len(results) - len(expected.mutated)
    wanted = [standard.reference for standard in expected.standards]
    arguments, outputs, wanted = map_tensors(copy_of, (arguments, results[:count], wanted[:count]))
    try:
        with Redirect(results[0].device.type, pretending=False):
            found = task.accept(dict(shape), positional(arguments), outputs, wanted)
    except Exception as error:
        found = summary(error)
    return " ".join(str(found).split())[:_MOST_QUOTED].rstrip(".") if found else None


def check_acceptance(call: CheckedCall, runner: Runner) -> Note | None:
    """Raises `Refused` if `accept` turns the kernel's results down, and not the reference's too."""
    task, shape = call.task, call.case.shape
    if not task.accept or (task.accept_at is not None and shape not in task.accept_at):
        return None
    expected, results = call.expected, call.results(runner)
    if (reason := complaint(task, shape, call.arguments, results, expected)) is None:
        return None
    own = [standard.reference for standard in expected.standards]
    if complaint(task, shape, call.arguments, own, expected):
        text = f"The problem's own check at {call.case}: the reference fails it too."
        return Note("start_fails_too", text)
    if task.accept_at is None or call.device == "cuda":
        raise Refused("mismatch", f"it fails the problem's own check: {reason}").during(str(call))
    return Note(
        "not_accepted",
        f"It fails the problem's own check at {call.case}: {reason}. That check allows for a "
        "GPU's rounding and not for this CPU's, so only a run on a GPU decides.",
    )
