"""The table of importers. Each writes a task.py, so that all the rest knows only task folders."""

from collections.abc import Callable

from flopsmith.protocol.referee import ImportedTask, ImportTask
from flopsmith.worker.capture import function, kernelbench, problem
from flopsmith.worker.capture.bench import bench_at
from flopsmith.worker.capture.probing import drafted
from flopsmith.worker.referee.runners import RunnerSetup


def _with_other_bench(setup: RunnerSetup, request: ImportTask) -> ImportedTask:
    """A task folder has its task.py, and needs only the shapes of `--shape` added."""
    with drafted(request.files) as task:
        timed = {shape.get("call") for shape in task.bench}
        others = [shape for shape in task.check if shape.get("call") not in timed]
        bench = bench_at([*task.bench, *others], request.job.shapes).statements(replaces=True)
    return ImportedTask({"task.py": f"{request.files['task.py']}\n\n{bench}\n"}, [])


IMPORTERS: dict[str, Callable[[RunnerSetup, ImportTask], ImportedTask]] = {
    "task_folder": _with_other_bench,
    "function": function.import_task,
    "kernelbench": kernelbench.import_task,
    "problem": problem.import_task,
}
