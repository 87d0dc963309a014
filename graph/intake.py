"""From `--task`, `--example` and `--shape` to a task that a run folder can keep."""

import json
import logging
from contextlib import suppress
from pathlib import Path

from flopsmith.formats.registry import TaskSources, read_task, timed_at
from flopsmith.formats.task import Shape
from flopsmith.judge.client import SandboxedJudge
from flopsmith.protocol.errors import UsageError
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.store.folder import read_manifest
from flopsmith.store.settings import Settings


def find_task(task: str | Path, settings: Settings) -> TaskSources:
    return read_task(task, settings.example, _shapes(settings))


def replayed_task(run: Path, settings: Settings) -> TaskSources:
    """The earlier run's copy."""
    if settings.example:
        logging.getLogger(__name__).warning(
            "--example is not used: with no --task, a replay keeps the calls of the earlier run."
        )
    return lowered(timed_at(read_manifest(run).task, _shapes(settings)), settings)


def lowered(task: TaskSources, settings: Settings) -> TaskSources:
    """With its task.py, which for most formats takes a sandbox to write."""
    if task.pending is None:
        return task
    sandbox = choose_sandbox(settings.sandbox, settings.python)
    with SandboxedJudge.alone(task, sandbox, settings.target, settings.timeout) as judge:
        return judge.task


def _shapes(settings: Settings) -> list[Shape]:
    given = settings.shape if isinstance(settings.shape, list) else [settings.shape]
    return [_parse_shape(each) if isinstance(each, str) else each for each in given]


def _parse_shape(text: str) -> Shape:
    shape: Shape = {}
    for pair in text.split(","):
        name, _, value = (each.strip() for each in pair.partition("="))
        if not (name.isidentifier() and value):
            raise UsageError(f"--shape is {text!r}. Write it like rows=4096,cols=1024.")
        shape[name] = value
        with suppress(ValueError):
            shape[name] = json.loads(value)
        if not isinstance(found := shape[name], int | float | str) or (
            type(found) is int and found < 0
        ):
            raise UsageError(f"--shape sets {name} to {value}. Give a size, a float or a word.")
    return shape
