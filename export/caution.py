"""What a run says about its winner to someone who would copy it over their own file."""

from flopsmith.formats.task import TaskSources
from flopsmith.report.result import Result


def gradient_cautions(task: TaskSources, result: Result) -> list[str]:
    may_have_gradients = result.starts_from_eager or "def backward" in task.start
    if result.best.is_start or not (task.origin and may_have_gradients):
        return []
    return [
        f"{result.best.file} was judged only with the gradients that the task asks for, so a copy "
        f"of it over {task.origin.path} may stop a model from learning. `flopsmith export` writes "
        "a patch that keeps them all."
    ]
