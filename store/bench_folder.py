"""A benchmark's folder: its plan, a run folder for each task, the waiting prompts and the table."""

import shutil
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, field_validator

from flopsmith.agents.models import default_model_name
from flopsmith.files import expanded
from flopsmith.formats.registry import built_in_tasks, read_task
from flopsmith.protocol.errors import UsageError
from flopsmith.report.result import BenchTable
from flopsmith.store import trust
from flopsmith.store.receipts import Receipts
from flopsmith.store.replies import all_answered, read_manual_reply, unanswered_prompts
from flopsmith.store.run_folder import (
    MANIFEST,
    PROMPTS,
    RESULT,
    LockedFolder,
    load,
    ownership_of,
    read_manifest,
    require_format,
    require_plain,
    require_plain_run,
    stays_inside,
    writing,
)
from flopsmith.store.settings import BUILTIN, DEFAULT_URL, REPLAY, Given

PLAN, _TABLE, _TABLE_TEXT = "bench.json", "table.json", "table.md"


class BenchPlan(BaseModel):
    """`bench.json`."""

    format: Literal[1] = 1
    owner: str = Field(default_factory=lambda: uuid.uuid4().hex)
    """What its user's receipts are filed under."""
    tasks: dict[str, str]
    """By name: a built-in name or a path."""
    settings: dict[str, Any] = {}

    @field_validator("tasks")
    @classmethod
    def _are_subfolders(cls, tasks: dict[str, str]) -> dict[str, str]:
        for name in tasks:
            if not _can_name_a_folder(name):
                raise ValueError(f"{name!r} cannot be the name of a task's folder")
        return tasks

    @cached_property
    def receipts(self) -> Receipts:
        return Receipts("bench", self.owner)

    def doubts_about_tasks(self, names: Iterable[str]) -> list[trust.Doubt]:
        paths = (self.tasks[name] for name in names if self.tasks[name] not in built_in_tasks())
        return [
            trust.Doubt("task", path, "is read from your files, run, and shown to the model")
            for path in paths
            if ("task", path) not in self.receipts
        ]


class BenchFolder:
    """A benchmark whose settings this user has chosen. `claim` locks it, and allows writing."""

    _files: LockedFolder

    def __init__(self, path: Path, plan: BenchPlan, flags: Given, named_tasks: list[str]) -> None:
        self.path, self.tasks = path, plan.tasks
        self._plan, self._named_tasks = plan, named_tasks
        self.accepts_code = trust.accepts_any_code(flags)
        self.settings = trust.updated(plan.settings, flags)
        model = self.settings.get("model")
        default = default_model_name(self.settings.get("base_url"))
        self.model = self.settings["model"] = str(default if model is None else model)
        is_begun = all((path / name / RESULT).exists() for name in self.tasks)
        doubts = trust.doubts_about(self.settings, flags, plan.receipts, is_begun)
        self._unchosen = {doubt.name for doubt in doubts}
        to_begin = [name for name in self.tasks if not (path / name / MANIFEST).exists()]
        doubts += [d for d in plan.doubts_about_tasks(to_begin) if d.value not in named_tasks]
        # Each run folder has settings and code of its own. All are asked about at once.
        runs = []
        for task in self.tasks:
            require_plain_run(path / task)
            with suppress(UsageError):  # It is still to begin, or its damage will be its row.
                runs.append(ownership_of(path / task))
                given = self.settings_for(task)
                doubts += trust.doubts_about_run(path / task, given, self.accepts_code)
        trust.require_no_doubt(path, doubts)
        for ownership in runs if self.accepts_code else ():
            ownership.adopt()

    @classmethod
    def new(cls, out: Path | None, tasks: list[str], flags: Given) -> Self:
        path = expanded(out or Path("runs", f"bench-{time.strftime('%Y%m%d-%H%M%S')}")).absolute()
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise UsageError(
                f"{path} is not empty. Go on with it by --resume, or give a new --out."
            )
        if (model := flags.get("model") or "").startswith(REPLAY):
            earlier = expanded(model.removeprefix(REPLAY)).absolute()
            tasks = tasks or _tasks_to_replay(earlier)
            flags = flags | {"model": f"{REPLAY}{earlier}"}
        plan = BenchPlan(tasks=_by_name(tasks or built_in_tasks("forward")))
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

    def claim(self, checked: Given) -> LockedFolder:
        """Takes the lock and writes the plan. `checked` has the settings in their stored form."""
        names = (*self.settings, DEFAULT_URL)
        stored = {name: checked[name] for name in checked if name in names} | {"model": self.model}
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        self._files = LockedFolder(self.path)
        trust.note_choices(self._plan.receipts, stored, self._unchosen)
        self._plan.receipts.add(("task", task) for task in self._named_tasks)
        self._files.store(PLAN, self._plan.model_copy(update={"settings": stored}))
        return self._files

    def settings_for(self, task: str) -> Given:
        """What a task's run is given. In a replay, a task with no replies gets `builtin`."""
        chosen = {name: self.settings[name] for name in self.settings.keys() - self._unchosen}
        if not self.model.startswith(REPLAY):
            return chosen
        run = self._replies_of(task)
        model: str | None = f"{self.model}/{task}"
        if run == self.path / task:
            is_same = read_manifest(run).settings.get("model") == model
            model = model if is_same and "model" in chosen else None
        else:
            require_plain([run])
            require_plain_run(run)
            model = model if any(all_answered(run)) else BUILTIN
        return chosen | {"model": model}

    def count_replies(self, task: str) -> int:
        return len(list(self._replies_of(task).glob("replies/*-author.json")))

    def read_replies(self, folder: Path) -> dict[str, list[str]]:
        """Manual replies by task, in order. A reply is named as its prompt, with any ending."""
        files = {path.stem: path for path in expanded(folder).glob("*") if path.is_file()}
        replies: dict[str, list[str]] = {}
        for task in self.tasks:
            for prompt in unanswered_prompts(self.path / task):
                if (file := files.get(f"{task}-{Path(prompt).stem}")) is None:
                    break
                replies.setdefault(task, []).append(read_manual_reply(file, self.path / task))
        if not replies:
            raise UsageError(
                f"{folder} holds no reply to a waiting prompt. Name each reply as its prompt in "
                f"{self.path / PROMPTS}."
            )
        return replies

    def gather_prompts(self, waiting: dict[str, list[str]]) -> list[str]:
        """Copies each task's waiting prompts into one folder, in place of the last round's."""
        shutil.rmtree(self.path / PROMPTS, ignore_errors=True)
        gathered = []
        for task, prompts in waiting.items():
            for prompt in prompts:
                gathered.append(f"{PROMPTS}/{task}-{Path(prompt).name}")
                self._files.write(gathered[-1], self._files.read(f"{task}/{prompt}"))
        return gathered

    def publish(self, table: BenchTable) -> None:
        self._files.store(_TABLE, table)
        self._files.write(_TABLE_TEXT, table.as_markdown())

    def _replies_of(self, task: str) -> Path:
        """The run folder with a task's replies: its own, or until it begins, the replayed one."""
        if self.model.startswith(REPLAY) and not (self.path / task / MANIFEST).exists():
            return Path(self.model.removeprefix(REPLAY), task)
        return self.path / task


def _read_plan(path: Path) -> BenchPlan:
    require_plain(path / name for name in (PLAN, _TABLE, _TABLE_TEXT, PROMPTS))
    require_format(path / PLAN)
    plan = load(path / PLAN, BenchPlan)
    if plan is None:
        raise UsageError(f"{path} is not a benchmark's folder: it has no {PLAN}.")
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
        if not _can_name_a_folder(name):
            raise UsageError(f"No task's folder can be called {name!r}. Rename the task {task}.")
        if name in named:
            raise UsageError(f"Two folders would be called {name}. Rename one of the tasks.")
        named[name] = _as_stored(task)
    return named


def _can_name_a_folder(task: str) -> bool:
    return stays_inside(task) and "/" not in task and task != PROMPTS
