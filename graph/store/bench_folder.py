"""A benchmark's folder: its plan, a run folder for each task, the waiting prompts and the table."""

import shutil
import time
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel

from flopsmith.graph.cast import DEFAULT_URL, Cast, updated
from flopsmith.graph.context import require_machine
from flopsmith.graph.settings import BUILTIN, OF_THE_MACHINE, REPLAY
from flopsmith.graph.stand_ins import is_the_prompt, unanswered_prompts
from flopsmith.graph.store.folder import PROMPTS, RunFolder, load, require_format, writing
from flopsmith.judge.sources import built_in_tasks, read_task, read_text
from flopsmith.report.bench import Table
from flopsmith.worker.errors import UsageError
from flopsmith.worker.home import expanded

_PLAN, _TABLE = "bench.json", "table.json"


class _Plan(BaseModel):
    format: Literal[1] = 1
    tasks: dict[str, str]
    """By name: a built-in name or a path."""
    settings: dict[str, Any]


class BenchFolder:
    """Holds the folder's lock until it is closed."""

    def __init__(self, path: Path, plan: _Plan, given: dict[str, Any]) -> None:
        self.path, self.tasks = path, plan.tasks
        self.settings = updated(plan.settings, given)
        model = self.settings.get("model")
        is_replay = str(model).startswith(REPLAY)
        # Bad settings are refused now, and not once for each task.
        cast = Cast.of(self.settings | ({"model": BUILTIN} if is_replay else {}))
        if any(given.get(name) for name in OF_THE_MACHINE):
            require_machine(cast.settings)
        self.model = self.settings["model"] = str(model) if is_replay else cast.name
        stored = {k: v for k, v in cast.stored().items() if k in (*self.settings, DEFAULT_URL)}
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
        self._files = RunFolder(path)
        self._files.store(_PLAN, _Plan(tasks=plan.tasks, settings=stored | {"model": self.model}))

    @classmethod
    def create(cls, out: Path | None, tasks: list[str], given: dict[str, Any]) -> Self:
        path = expanded(out or Path("runs", f"bench-{time.strftime('%Y%m%d-%H%M%S')}")).absolute()
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise UsageError(
                f"{path} is not empty. Go on with it by --resume, or give a new --out."
            )
        if (model := given.get("model") or "").startswith(REPLAY):
            earlier = expanded(model.removeprefix(REPLAY)).absolute()
            tasks = tasks or list(_read_plan(earlier).tasks.values())
            given = given | {"model": f"{REPLAY}{earlier}"}
        return cls(path, _Plan(tasks=_named(tasks or built_in_tasks()), settings={}), given)

    @classmethod
    def open(cls, path: Path, given: dict[str, Any]) -> Self:
        path = expanded(path).absolute()
        return cls(path, _read_plan(path), given)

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
        self._files.write("table.md", table.as_markdown())

    def _unanswered(self, task: str) -> list[str]:
        return [f"{task}-{Path(each).stem}" for each in unanswered_prompts(self.path / task)]


def _read_plan(path: Path) -> _Plan:
    require_format(path / _PLAN)
    plan = load(path / _PLAN, _Plan)
    if plan is None:
        raise UsageError(f"{path} is not a benchmark's folder: it has no {_PLAN}.")
    return plan


def _named(tasks: list[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for task in dict.fromkeys(tasks):
        name = read_task(task).name
        if name in (*named, PROMPTS):
            raise UsageError(f"Two folders would be called {name}. Rename one of the tasks.")
        named[name] = task if task in built_in_tasks() else str(expanded(task).absolute())
    return named
