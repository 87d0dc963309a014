"""A benchmark's folder: its plan, a run folder for each task, the waiting prompts and the table."""

from collections.abc import Iterable
from itertools import filterfalse
from pathlib import Path
from typing import Self

from pydantic import Field, field_validator

from flopsmith.files import expanded
from flopsmith.formats.app import built_in_apps, read_app
from flopsmith.formats.registry import built_in_tasks, read_task
from flopsmith.protocol.errors import UsageError
from flopsmith.report.result import BenchTable
from flopsmith.store import trust
from flopsmith.store.model_folder import PLAN as MODEL_PLAN
from flopsmith.store.model_folder import RUNS, ModelFolder, regions_with_replies
from flopsmith.store.run_folder import MANIFEST, RESULT, LockedFolder, require_plain
from flopsmith.store.run_set import (
    Plan,
    RunSet,
    can_name_a_folder,
    new_place,
    read_plan,
    with_absolute_replay,
)
from flopsmith.store.settings import BUILTIN, REPLAY, Given

PLAN, _TABLE, _TABLE_TEXT = "bench.json", "table.json", "table.md"
_ONLY_A_SCAN: Given = {"model": BUILTIN, "max_regions": 0}


class BenchPlan(Plan):
    """`bench.json`."""

    FILE, KIND = PLAN, "a benchmark's folder"

    tasks: dict[str, str]
    """By name: a built-in name or a path."""
    has_apps: bool = Field(default=False, exclude_if=lambda has_apps: not has_apps)
    """Each task is a whole model, with a folder of `accelerate` in place of a run folder."""

    @field_validator("tasks")
    @classmethod
    def _are_subfolders(cls, tasks: dict[str, str]) -> dict[str, str]:
        for name in tasks:
            if not can_name_a_folder(name):
                raise ValueError(f"{name!r} cannot be the name of a task's folder")
        return tasks

    def doubts_about_tasks(self, names: Iterable[str]) -> list[trust.Doubt]:
        built_in = _built_in(self.has_apps)
        paths = (self.tasks[name] for name in names if self.tasks[name] not in built_in)
        return [
            trust.Doubt("task", path, "is read from your files, run, and shown to the model")
            for path in paths
            if ("task", path) not in self.receipts
        ]


class BenchFolder(RunSet[BenchPlan]):
    """A run for each task, or the acceleration of each app."""

    def __init__(self, path: Path, plan: BenchPlan, flags: Given, named_tasks: list[str]) -> None:
        self.tasks, self._named_tasks = plan.tasks, named_tasks
        self._own_file = MODEL_PLAN if plan.has_apps else MANIFEST
        super().__init__(path, plan, flags, trust.accepts_any_code(flags))
        self.model = str(self.settings["model"])

    @classmethod
    def new(cls, out: Path | None, tasks: list[str], flags: Given, has_apps: bool = False) -> Self:
        path, (flags, earlier) = new_place(out, "bench"), with_absolute_replay(flags)
        if earlier and not tasks:
            tasks, has_apps = _tasks_to_replay(earlier)
        has_apps = has_apps or (bool(tasks) and set(tasks) <= set(built_in_apps()))
        tasks = tasks or (built_in_apps() if has_apps else built_in_tasks("forward"))
        plan = BenchPlan(tasks=_by_name(tasks, has_apps), has_apps=has_apps)
        return cls(path, plan, flags, list(plan.tasks.values()))

    @classmethod
    def resumed(cls, path: Path, tasks: list[str], flags: Given) -> Self:
        """`tasks` can only confirm those that it has."""
        plan = _read_plan(path := expanded(path).absolute())
        tasks = [_as_stored(task, plan.has_apps) for task in tasks]
        for task in tasks:
            if task not in plan.tasks.values():
                raise UsageError(
                    f"A resumed benchmark keeps its tasks, and {task} is none of them. Drop --task."
                )
        return cls(path, plan, flags, tasks)

    @property
    def runs(self) -> dict[str, str]:
        if not self.plan.has_apps:
            return {task: task for task in self.tasks}
        found = (run for app in self.tasks for run in sorted((self.path / app / RUNS).glob("*")))
        return {f"{run.parts[-3]}-{run.name}": str(run.relative_to(self.path)) for run in found}

    def folder_of(self, app: str) -> ModelFolder:
        """In a replay, an app with no replies is only scanned."""
        given, place = self.chosen, self.path / app
        if self.replayed and "model" in given:
            given["model"] = f"{REPLAY}{self.replayed}/{app}"
            require_plain([self.replayed / app])
            if not regions_with_replies(self.replayed / app):
                given |= {"model": None} if self._has_begun(app) else _ONLY_A_SCAN
        if not self._has_begun(app):
            return ModelFolder.new(place, self.tasks[app], given)
        script = self.tasks[app] if self.tasks[app] in self._named_tasks else None
        return ModelFolder.resumed(place, script, given, self.accepts_code)

    def claim(self, checked: Given) -> LockedFolder:
        files = super().claim(checked)
        self.plan.receipts.add(("task", task) for task in self._named_tasks)
        return files

    def count_replies(self, task: str) -> int:
        """Of its own folder or, until that begins, of the one that it replays."""
        folder = self.path if self._has_begun(task) or not self.replayed else self.replayed
        return len(list((folder / task).glob("**/replies/*-author.json")))

    def publish(self, table: BenchTable) -> None:
        self.files.store(_TABLE, table)
        self.files.write(_TABLE_TEXT, table.as_markdown())

    def _has_begun(self, task: str) -> bool:
        return (self.path / task / self._own_file).exists()

    def _is_begun(self) -> bool:
        return all((self.path / task / RESULT).exists() for task in self.tasks)

    def _further_doubts(self) -> list[trust.Doubt]:
        doubts = self.plan.doubts_about_tasks(filterfalse(self._has_begun, self.tasks))
        return [doubt for doubt in doubts if doubt.value not in self._named_tasks]


def _read_plan(path: Path) -> BenchPlan:
    plan = read_plan(path, BenchPlan, (_TABLE, _TABLE_TEXT))
    require_plain(path / name for name in plan.tasks)
    return plan


def _tasks_to_replay(earlier: Path) -> tuple[list[str], bool]:
    """And whether they are apps."""
    plan = _read_plan(earlier)
    if doubts := plan.doubts_about_tasks(plan.tasks):
        # --task takes the place of the whole list, so the command has to name the others too.
        doubted = {doubt.value for doubt in doubts}
        others = (task for task in plan.tasks.values() if task not in doubted)
        doubts += [trust.Doubt("task", task, "needs no confirmation") for task in others]
        trust.require_no_doubt(earlier, doubts)
    return list(plan.tasks.values()), plan.has_apps


def _built_in(has_apps: bool) -> list[str]:
    return built_in_apps() if has_apps else built_in_tasks()


def _as_stored(task: str, has_apps: bool) -> str:
    return task if task in _built_in(has_apps) else str(expanded(task).absolute())


def _by_name(tasks: list[str], has_apps: bool) -> dict[str, str]:
    named: dict[str, str] = {}
    for task in dict.fromkeys(tasks):
        name = (read_app(task) if has_apps else read_task(task)).name
        if not can_name_a_folder(name):
            raise UsageError(f"No task's folder can be called {name!r}. Rename the task {task}.")
        if name in named:
            raise UsageError(f"Two folders would be called {name}. Rename one of the tasks.")
        named[name] = _as_stored(task, has_apps)
    return named
