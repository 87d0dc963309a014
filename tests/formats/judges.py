"""Real judges from one pool, so that each costs a fork and not an import of torch."""

from functools import cache

from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge
from flopsmith.judge.pool import Pool
from flopsmith.sandbox.choose import choose_sandbox
from tests.formats.samples import write
from tests.support.machine import sandbox_kind


@cache
def pool():
    return Pool(choose_sandbox(sandbox_kind()))


def judge_of(task, example=None, **shape):
    return SandboxedJudge.of(read_task(task, example, [shape] if shape else []), pool())


def judge_of_file(folder, text, **shape):
    """Of a KernelBench or TritonBench file."""
    return judge_of(write(folder, {"la tâche.py": text}) / "la tâche.py", **shape)


def judge_of_module(folder, source, function="", **shape):
    """Of a module that is its own example."""
    path = write(folder, {"ops.py": source}) / "ops.py"
    return judge_of(f"{path}{function and ':'}{function}", path, **shape)


def own_verdict(judge):
    return judge.check(judge.task.start)


def note(judge, code):
    """The text of the task's note with that code, if it has one."""
    return next((found.text for found in judge.task.notes if found.code == code), None)
