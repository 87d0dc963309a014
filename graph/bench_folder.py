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
from flopsmith.formats.registry import built_in_tasks, read_task, read_text
from flopsmith.graph.cast import Cast, updated
from flopsmith.graph.context import require_machine
from flopsmith.graph.resuming import doubts_about_run
from flopsmith.graph.stand_ins import is_the_prompt, unanswered_prompts
from flopsmith.graph.trust import UNISOLATED, Doubt, doubts_about, note_choices, require_no_doubt
from flopsmith.protocol.errors import UsageError
from flopsmith.report.bench import Table
from flopsmith.store.folder import (
    MANIFEST,
    PROMPTS,
    RESULT,
    RunFolder,
    load,
    provenance_of,
    read_manifest,
    require_format,
    require_plain_run,
    writing,
)
from flopsmith.store.paths import is_one_name, require_plain
from flopsmith.store.receipts import Receipts
from flopsmith.store.replies import all_answered
from flopsmith.store.settings import BUILTIN, DEFAULT_URL, OF_THE_MACHINE, REPLAY

_PLAN, _TABLE, _TABLE_TEXT = "bench.json", "table.json", "table.md"


class _Plan(BaseModel):
    format: Literal[1] = 1
    owner: str = Field(default_factory=lambda: uuid.uuid4().hex)
    """What its user's receipts are filed under."""
    tasks: dict[str, str]
    """By name: a built-in name or a path."""
    settings: dict[str, Any]

    @field_validator("tasks")
    @classmethod
    def _are_subfolders(cls, tasks: dict[str, str]) -> dict[str, str]:
        for name in tasks:
            if not is_one_name(name) or name == PROMPTS:
                raise ValueError(f"{name!r} cannot be the name of a task's folder")
        return tasks

    @cached_property
    def receipts(self) -> Receipts:
        return Receipts("bench", self.owner)

    def doubts_about_tasks(self, names: Iterable[str]) -> list[Doubt]:
        paths = (self.tasks[name] for name in names if self.tasks[name] not in built_in_tasks())
        return [
            Doubt("task", path, "is read from your files, run, and shown to the model")
            for path in paths
            if ("task", path) not in self.receipts
        ]


class BenchFolder:
    """Holds the folder's lock until it is closed."""

    def __init__(self, path: Path, plan: _Plan, given: dict[str, Any], tasks: list[str]) -> None:
        """`tasks` are those of the plan that this command names."""
        self.path, self.tasks = path, plan.tasks
        self.accepts_code = given.get("sandbox") == UNISOLATED
        settings = updated(plan.settings, given)
        model = settings.get("model")
        is_replay = str(model).startswith(REPLAY)
        self.model = str(default_model_name() if model is None else model)
        settings["model"] = self.model
        to_begin = [name for name in plan.tasks if not (path / name / MANIFEST).exists()]
        is_begun = all((path / name / RESULT).exists() for name in plan.tasks)
        doubts = doubts_about(settings, given, plan.receipts, is_begun)
        unchosen = {doubt.name for doubt in doubts}
        self._settings = {name: value for name, value in settings.items() if name not in unchosen}
        doubts += [doubt for doubt in plan.doubts_about_tasks(to_begin) if doubt.value not in tasks]
        self._require_chosen(doubts)
        # Bad settings are refused now, and not once for each task.
        cast = Cast.of(settings | {"model": BUILTIN if is_replay else model})
        if any(given.get(name) for name in OF_THE_MACHINE):
            require_machine(cast.settings)
        stored = {k: v for k, v in cast.stored().items() if k in (*settings, DEFAULT_URL)}
        stored["model"] = self.model
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
        self._files = RunFolder(path)
        note_choices(plan.receipts, stored, unchosen)
        plan.receipts.add(("task", task) for task in tasks)
        self._files.store(_PLAN, plan.model_copy(update={"settings": stored}))

    @classmethod
    def create(cls, out: Path | None, tasks: list[str], given: dict[str, Any]) -> Self:
        path = expanded(out or Path("runs", f"bench-{time.strftime('%Y%m%d-%H%M%S')}")).absolute()
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise UsageError(
                f"{path} is not empty. Go on with it by --resume, or give a new --out."
            )
        if (model := given.get("model") or "").startswith(REPLAY):
            earlier = expanded(model.removeprefix(REPLAY)).absolute()
            tasks = tasks or _tasks_to_replay(earlier)
            given = given | {"model": f"{REPLAY}{earlier}"}
        plan = _Plan(tasks=_named(tasks or built_in_tasks()), settings={})
        return cls(path, plan, given, list(plan.tasks.values()))

    @classmethod
    def open(cls, path: Path, tasks: list[str], given: dict[str, Any]) -> Self:
        """`tasks` can only confirm those that it has."""
        path = expanded(path).absolute()
        plan, tasks = _read_plan(path), [_as_stored(task) for task in tasks]
        for task in tasks:
            if task not in plan.tasks.values():
                raise UsageError(
                    f"A resumed benchmark keeps its tasks, and {task} is none of them. Drop --task."
                )
        return cls(path, plan, given, tasks)

    def settings_for(self, task: str) -> dict[str, Any]:
        if not self.model.startswith(REPLAY):
            return self._settings
        earlier = Path(self.model.removeprefix(REPLAY)) / task
        model: str | None = f"{REPLAY}{earlier}"
        if (self.path / task / MANIFEST).exists():
            is_same = read_manifest(self.path / task).settings.get("model") == model
            model = model if is_same and "model" in self._settings else None
        else:
            require_plain([earlier])
            require_plain_run(earlier)
            model = model if any(all_answered(earlier)) else BUILTIN
        return self._settings | {"model": model}

    def _require_chosen(self, doubts: list[Doubt]) -> None:
        """Each run folder has settings and code of its own. All are asked about at once."""
        runs = []
        for task in self.tasks:
            run = self.path / task
            require_plain_run(run)
            with suppress(UsageError):  # It is still to begin, or its damage will be its row.
                runs.append(provenance := provenance_of(run))
                given = self.settings_for(task)
                doubts += doubts_about_run(run, provenance, given, self.accepts_code)
        require_no_doubt(self.path, doubts)
        for provenance in runs if self.accepts_code else ():
            provenance.adopt()

    def close(self) -> None:
        self._files.close()

    def gather_prompts(self, waiting: dict[str, list[str]]) -> list[str]:
        """Copies each task's waiting prompts into one folder, in place of the last round's."""
        shutil.rmtree(self.path / PROMPTS, ignore_errors=True)
        gathered = []
        for task, prompts in waiting.items():
            for prompt in prompts:
                gathered.append(f"{PROMPTS}/{task}-{Path(prompt).name}")
                self._files.write(gathered[-1], self._files.read(f"{task}/{prompt}"))
        return gathered

    def read_replies(self, folder: Path) -> dict[str, list[str]]:
        """By task, in order. A reply is named as its prompt, with any ending."""
        files = {each.stem: each for each in expanded(folder).glob("*") if each.is_file()}
        replies: dict[str, list[str]] = {}
        for task in self.tasks:
            for stem in self._unanswered(task):
                if stem not in files:
                    break
                text = read_text(files[stem])
                if not text.strip() or is_the_prompt(text, self.path / PROMPTS / f"{stem}.md"):
                    raise UsageError(
                        f"{files[stem]} holds no reply. Save the model's answer in it."
                    )
                replies.setdefault(task, []).append(text)
        if not replies:
            raise UsageError(
                f"{folder} holds no reply to a waiting prompt. Name each reply as its prompt in "
                f"{self.path / PROMPTS}."
            )
        return replies

    def publish(self, table: Table) -> None:
        self._files.store(_TABLE, table)
        self._files.write(_TABLE_TEXT, table.as_markdown())

    def _unanswered(self, task: str) -> list[str]:
        return [f"{task}-{Path(each).stem}" for each in unanswered_prompts(self.path / task)]


def _read_plan(path: Path) -> _Plan:
    require_plain(path / name for name in (_PLAN, _TABLE, _TABLE_TEXT, PROMPTS))
    require_format(path / _PLAN)
    plan = load(path / _PLAN, _Plan)
    if plan is None:
        raise UsageError(f"{path} is not a benchmark's folder: it has no {_PLAN}.")
    require_plain(path / name for name in plan.tasks)
    return plan


def _tasks_to_replay(earlier: Path) -> list[str]:
    plan = _read_plan(earlier)
    if doubts := plan.doubts_about_tasks(plan.tasks):
        # --task takes the place of the whole list, so the command has to name the others too.
        doubted = {doubt.value for doubt in doubts}
        others = (task for task in plan.tasks.values() if task not in doubted)
        require_no_doubt(
            earlier, [*doubts, *(Doubt("task", task, "needs no confirmation") for task in others)]
        )
    return list(plan.tasks.values())


def _as_stored(task: str) -> str:
    return task if task in built_in_tasks() else str(expanded(task).absolute())


def _named(tasks: list[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for task in dict.fromkeys(tasks):
        name = read_task(task).name
        if not is_one_name(name):
            raise UsageError(f"No folder can be called {name!r}. Rename the task {task}.")
        if name in (*named, PROMPTS):
            raise UsageError(f"Two folders would be called {name}. Rename one of the tasks.")
        named[name] = _as_stored(task)
    return named
