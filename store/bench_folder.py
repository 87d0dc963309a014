"""A benchmark's folder: its plan, a run folder for each task, the waiting prompts and the table."""

from collections.abc import Iterable
from pathlib import Path
from typing import Self

from pydantic import field_validator

from flopsmith.files import expanded
from flopsmith.formats.registry import built_in_tasks, read_task
from flopsmith.protocol.errors import UsageError
from flopsmith.report.result import BenchTable
from flopsmith.store import trust
from flopsmith.store.run_folder import MANIFEST, RESULT, LockedFolder, require_plain
from flopsmith.store.run_set import (
    Plan,
    RunSet,
    can_name_a_folder,
    new_place,
    read_plan,
    with_absolute_replay,
)
from flopsmith.store.settings import Given

PLAN, _TABLE, _TABLE_TEXT = "bench.json", "table.json", "table.md"


class BenchPlan(Plan):
    """`bench.json`."""

    FILE, KIND = PLAN, "a benchmark's folder"

    tasks: dict[str, str]
    """By name: a built-in name or a path."""

    @field_validator("tasks")
    @classmethod
    def _are_subfolders(cls, tasks: dict[str, str]) -> dict[str, str]:
        for name in tasks:
            if not can_name_a_folder(name):
                raise ValueError(f"{name!r} cannot be the name of a task's folder")
        return tasks

    def doubts_about_tasks(self, names: Iterable[str]) -> list[trust.Doubt]:
        paths = (self.tasks[name] for name in names if self.tasks[name] not in built_in_tasks())
        return [
            trust.Doubt("task", path, "is read from your files, run, and shown to the model")
            for path in paths
            if ("task", path) not in self.receipts
        ]


class BenchFolder(RunSet[BenchPlan]):
    """A run for each task."""

    def __init__(self, path: Path, plan: BenchPlan, flags: Given, named_tasks: list[str]) -> None:
        self.tasks, self._named_tasks = plan.tasks, named_tasks
        super().__init__(path, plan, flags, trust.accepts_any_code(flags))
        self.model = str(self.settings["model"])

    @classmethod
    def new(cls, out: Path | None, tasks: list[str], flags: Given) -> Self:
        path, (flags, earlier) = new_place(out, "bench"), with_absolute_replay(flags)
        tasks = tasks or (_tasks_to_replay(earlier) if earlier else built_in_tasks("forward"))
        plan = BenchPlan(tasks=_by_name(tasks))
        return cls(path, plan, flags, list(plan.tasks.values()))

    @classmethod
    def resumed(cls, path: Path, tasks: list[str], flags: Given) -> Self:
        """`tasks` can only confirm those that it has."""
        path = expanded(path).absolute()
        plan, tasks = _read_plan(path), [_as_stored(task) for task in tasks]
        for task in tasks:
            if task not in plan.tasks.values():
                raise UsageError(
                    f"A resumed benchmark keeps its tasks, and {task} is none of them. Drop --task."
                )
        return cls(path, plan, flags, tasks)

    @property
    def runs(self) -> dict[str, str]:
        return {task: task for task in self.tasks}

    def claim(self, checked: Given) -> LockedFolder:
        files = super().claim(checked)
        self.plan.receipts.add(("task", task) for task in self._named_tasks)
        return files

    def count_replies(self, task: str) -> int:
        """Of its own run or, until that begins, of the one that it replays."""
        is_begun = (self.path / task / MANIFEST).exists()
        run = (self.path if is_begun or not self.replayed else self.replayed) / task
        return len(list(run.glob("replies/*-author.json")))

    def publish(self, table: BenchTable) -> None:
        self.files.store(_TABLE, table)
        self.files.write(_TABLE_TEXT, table.as_markdown())

    def _is_begun(self) -> bool:
        return all((self.path / task / RESULT).exists() for task in self.tasks)

    def _further_doubts(self) -> list[trust.Doubt]:
        to_begin = [task for task in self.tasks if not (self.path / task / MANIFEST).exists()]
        doubts = self.plan.doubts_about_tasks(to_begin)
        return [doubt for doubt in doubts if doubt.value not in self._named_tasks]


def _read_plan(path: Path) -> BenchPlan:
    plan = read_plan(path, BenchPlan, (_TABLE, _TABLE_TEXT))
    require_plain(path / name for name in plan.tasks)
    return plan


def _tasks_to_replay(earlier: Path) -> list[str]:
    plan = _read_plan(earlier)
    if doubts := plan.doubts_about_tasks(plan.tasks):
        # --task takes the place of the whole list, so the command has to name the others too.
        doubted = {doubt.value for doubt in doubts}
        others = (task for task in plan.tasks.values() if task not in doubted)
        doubts += [trust.Doubt("task", task, "needs no confirmation") for task in others]
        trust.require_no_doubt(earlier, doubts)
    return list(plan.tasks.values())


def _as_stored(task: str) -> str:
    return task if task in built_in_tasks() else str(expanded(task).absolute())


def _by_name(tasks: list[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for task in dict.fromkeys(tasks):
        name = read_task(task).name
        if not can_name_a_folder(name):
            raise UsageError(f"No task's folder can be called {name!r}. Rename the task {task}.")
        if name in named:
            raise UsageError(f"Two folders would be called {name}. Rename one of the tasks.")
        named[name] = _as_stored(task)
    return named
