"""What keeps the checks of a task quick if its weights are large at every shape."""

import secrets
import time
from dataclasses import replace

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from flopsmith.protocol.failures import Note
from flopsmith.worker.isolation.limits import runner_memory
from flopsmith.worker.task import Shape, Task, is_rare
from flopsmith.worker.tensors import Arguments, flat, map_tensors, rolled, same_bytes

_LEAST_SHARED_BYTES = 2**20
_COPIES_WITHOUT_A_GPU = 16
"""An estimate, for the referee with its float64 run and a runner together."""
_MODULE_BYTES_WITHOUT_A_GPU = 2**30
_SHARE_OF_THE_TIME_LIMIT = 0.5

ROLLED = WeakIdKeyDictionary()
"""For a tensor that is another one rolled, that one and by how much."""


def with_shared_weights(task: Task) -> Task:
    """The task, with each large weight drawn once, and rolled by a new amount in every draw.

    Sending a gigabyte to a runner takes far longer than all else in a call.
    """
    first: dict[object, Tensor] = {}

    def finish(arguments: Arguments, shape: Shape, seed: int) -> Arguments:
        names, weights = enumerate(task.tensor_names(arguments)), task.weight_places(arguments)

        def shared(tensor: Tensor) -> Tensor:
            at, name = next(names)
            if at not in weights or tensor.nbytes < _LEAST_SHARED_BYTES:
                return tensor
            key = at, name, tensor.dtype, tensor.shape, tensor.stride()
            base, amount = first.setdefault(key, tensor), 0
            if not same_bytes(base, tensor):  # Or it is a table that no draw changes.
                if isinstance(task.domains.get(name), str) or not tensor.is_floating_point():
                    return tensor
                amount = secrets.randbelow(flat(base).numel())
            ROLLED[tensor := rolled(base, amount)] = base, amount
            return tensor

        if not (is_rare(shape) or "example_call" in shape):
            arguments = map_tensors(shared, arguments)
        return task.finish(arguments, shape, seed) if task.finish else arguments

    return replace(task, finish=finish)


def too_large_without_a_gpu(task: Task) -> str | None:
    """Why none of its calls is made, if that is so."""
    most = runner_memory() // _COPIES_WITHOUT_A_GPU
    most = max(most, _MODULE_BYTES_WITHOUT_A_GPU) if task.original else most
    if task.weight_bytes <= most:
        return None
    return (
        f"Its weights have {task.weight_bytes >> 20} MB, and the limit with no GPU is "
        f"{most >> 20} MB, because a check holds about {_COPIES_WITHOUT_A_GPU} copies of them."
    )


class CallBudget:
    """With no GPU, ends the calls on large weights before they pass a kernel's time limit."""

    def __init__(self, task: Task, device: str, seconds: float) -> None:
        self._is_limited = device != "cuda" and (task.has_large_weights or task.is_region)
        self._megabytes, self._seconds = task.weight_bytes >> 20, seconds
        self._began = self._last = self._longest = 0.0
        self.is_spent = False

    def allows_another(self) -> bool:
        """Asked before each call. The first is always allowed."""
        now = time.monotonic()
        if self._is_limited and self._began:
            self._longest = max(self._longest, now - self._last)
            spent = now - self._began + self._longest
            self.is_spent |= spent > _SHARE_OF_THE_TIME_LIMIT * self._seconds
        self._began, self._last = self._began or now, now
        return not self.is_spent

    def note(self, calls: int, shapes_left_out: int) -> Note:
        shapes = f"{shapes_left_out} hidden shapes or example calls, and " * bool(shapes_left_out)
        cause = f"{self._megabytes} MB of weights" if self._megabytes else "the interpreter"
        return Note(
            "slow_shapes",
            f"With no GPU, {cause} left time for {calls} calls. Not "
            f"run: {shapes}the other calls on altered inputs. A longer --timeout allows more.",
        )
