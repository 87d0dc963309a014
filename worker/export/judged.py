"""Makes the task's calls on any version of the user's file, as the judge does."""

from types import ModuleType
from typing import Any

from flopsmith.worker.described import Caller, flatten
from flopsmith.worker.export.stage import Stage
from flopsmith.worker.task import Shape, Task
from flopsmith.worker.tensors import Arguments


class JudgedCalls:
    def __init__(self, stage: Stage, module: ModuleType) -> None:
        task = stage.task
        self._module = module
        self._caller = None if callable(task.reference) else Caller(module)

        def make(**shape: Any) -> Any:
            made = task.make_inputs(**shape)
            return flatten(made) if self._caller else made

        self._task = Task(None, make, bench=task.BENCH, check=task.CHECK, names=[])

    def draw(self, shape: Shape, device: str) -> Arguments:
        return self._task.draw(shape, 0, device)

    def function_of(self, arguments: Arguments) -> str:
        return str(arguments[-1]["function"]) if self._caller else "run"

    def __call__(self, arguments: Arguments) -> Any:
        run = self._caller or getattr(self._module, "run", None) or self._module.ModelNew()
        return run(*arguments)
