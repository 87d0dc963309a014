"""A folder of several runs under one set of settings: their trust, replays and manual prompts."""

import shutil
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

from pydantic import BaseModel, Field

from flopsmith.agents.models import default_model_name
from flopsmith.files import expanded
from flopsmith.protocol.errors import UsageError
from flopsmith.store import trust
from flopsmith.store.receipts import Ownership, Receipts
from flopsmith.store.replies import all_answered, read_manual_reply, unanswered_prompts
from flopsmith.store.run_folder import (
    MANIFEST,
    PROMPTS,
    LockedFolder,
    load,
    ownership_of,
    read_manifest,
    require_format,
    require_no_file_in_the_way,
    require_plain,
    require_plain_run,
    stays_inside,
    writing,
)
from flopsmith.store.settings import BUILTIN, DEFAULT_URL, REPLAY, Given


class Plan(BaseModel):
    """The file that says what the folder is for."""

    FILE: ClassVar[str]
    KIND: ClassVar[str]
    """As in "is not a benchmark's folder"."""

    format: Literal[1] = 1
    owner: str = Field(default_factory=lambda: uuid.uuid4().hex)
    """What its user's receipts are filed under."""
    settings: dict[str, Any] = {}

    @cached_property
    def receipts(self) -> Receipts:
        return Receipts(Path(self.FILE).stem, self.owner)


_Plan = TypeVar("_Plan", bound=Plan)


class RunSet(ABC, Generic[_Plan]):
    """Runs whose settings this user has chosen. `claim` locks the folder, and allows writing."""

    files: LockedFolder

    def __init__(self, path: Path, plan: _Plan, flags: Given, accepts_code: bool) -> None:
        self.path, self.plan, self.accepts_code = path, plan, accepts_code
        self.settings = trust.updated(plan.settings, flags)
        if self.settings.get("model") is None:
            if "model" in plan.settings:
                raise UsageError(f"{path} was begun with a model object. Name one with --model.")
            self.settings["model"] = default_model_name(self.settings.get("base_url"))
        model = self.settings["model"]
        self.replayed = (
            Path(model.removeprefix(REPLAY))
            if isinstance(model, str) and model.startswith(REPLAY)
            else None
        )
        doubts = trust.doubts_about(self.settings, flags, plan.receipts, self._is_begun())
        self._unchosen = {doubt.name for doubt in doubts}
        doubts += self._further_doubts()
        # Each run folder has settings and code of its own. All are asked about at once.
        owned: list[Ownership] = []
        for name, place in self.runs.items():
            require_plain_inside(path, place)
            with suppress(UsageError):  # It is still to begin, or its damage will be reported.
                owned.append(ownership_of(path / place))
                given = self.settings_for(name)
                doubts += trust.doubts_about_run(path / place, given, accepts_code)
        trust.require_no_doubt(path, doubts)
        for ownership in owned if accepts_code else ():
            ownership.adopt()

    @property
    @abstractmethod
    def runs(self) -> dict[str, str]:
        """By name, each run's folder within this one, and within one that it replays."""

    @abstractmethod
    def _is_begun(self) -> bool:
        """Whether nothing is left to copy from a folder that it replays."""

    @abstractmethod
    def _further_doubts(self) -> Iterable[trust.Doubt]:
        """About what the plan holds beside its settings."""

    @property
    def chosen(self) -> Given:
        return {name: self.settings[name] for name in self.settings.keys() - self._unchosen}

    def claim(self, checked: Given) -> LockedFolder:
        """Takes the lock and writes the plan. `checked` has the settings in their stored form."""
        names = (*self.settings, DEFAULT_URL)
        stored = {name: checked[name] for name in checked if name in names}
        if self.replayed:
            stored["model"] = self.settings["model"]
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        self.files = self._lock()
        trust.note_choices(self.plan.receipts, stored, self._unchosen)
        self.plan.settings = stored
        self.files.store(self.plan.FILE, self.plan)
        return self.files

    def _lock(self) -> LockedFolder:
        return LockedFolder(self.path)

    def settings_for(self, name: str) -> Given:
        """What a run is given. In a replay, one with no replies gets `builtin`."""
        chosen, place = self.chosen, self.runs[name]
        if self.replayed is None:
            return chosen
        model: str | None = f"{REPLAY}{self.replayed}/{place}"
        if (self.path / place / MANIFEST).exists():
            is_same = read_manifest(self.path / place).settings.get("model") == model
            model = model if is_same and "model" in chosen else None
        else:
            require_plain_inside(self.replayed, place)
            model = model if any(all_answered(self.replayed / place)) else BUILTIN
        return chosen | {"model": model}

    def read_replies(self, folder: Path) -> dict[str, list[str]]:
        """Manual replies by run, in order. A reply is named as its prompt, with any ending."""
        files = {path.stem: path for path in expanded(folder).glob("*") if path.is_file()}
        if not (replies := self.replies_in(files)):
            raise UsageError(
                f"{folder} holds no reply to a waiting prompt. Name each reply as its prompt in "
                f"{self.path / PROMPTS}."
            )
        return replies

    def waiting_prompts(self) -> dict[str, tuple[str, str]]:
        """By a name that is unique among the runs, each prompt's run and its file."""
        return {
            f"{name}-{Path(prompt).stem}": (name, f"{place}/{prompt}")
            for name, place in self.runs.items()
            for prompt in unanswered_prompts(self.path / place)
        }

    def replies_in(self, answers: Mapping[str, Path | str]) -> dict[str, list[str]]:
        """`answers` are files or texts, by their prompts' names. A run takes them only in order."""
        replies: dict[str, list[str]] = {}
        with_a_gap = set()
        for prompt, (name, _) in self.waiting_prompts().items():
            if prompt not in answers or name in with_a_gap:
                with_a_gap.add(name)
            elif isinstance(answer := answers[prompt], str):
                replies.setdefault(name, []).append(answer)
            else:
                text = read_manual_reply(answer, self.path / self.runs[name])
                replies.setdefault(name, []).append(text)
        return replies

    def replies_by_name(self, texts: object) -> dict[str, list[str]]:
        """From a program's dict of texts, whose keys are waiting prompts' names or files."""
        waiting = self.waiting_prompts()
        names = {name: name for name in waiting} | {
            f"{PROMPTS}/{name}.md": name for name in waiting
        }
        if not (isinstance(texts, dict) and texts.keys() <= names.keys()):
            known = ", ".join(waiting) or "none is waiting"
            raise UsageError(f"Give the replies as a dict, by their prompts' names: {known}.")
        return self.replies_in({names[key]: str(text) for key, text in texts.items()})

    def gather_prompts(self, names: Collection[str]) -> list[str]:
        """Copies these runs' waiting prompts into one folder, in place of the last round's."""
        shutil.rmtree(self.path / PROMPTS, ignore_errors=True)
        gathered = []
        for prompt, (name, file) in self.waiting_prompts().items():
            if name in names:
                gathered.append(f"{PROMPTS}/{prompt}.md")
                self.files.write(gathered[-1], self.files.read(file))
        return gathered


def new_place(out: Path | None, name: str, resumes: bool = True) -> Path:
    """Where a new folder goes. Raises `UsageError` if anything is there."""
    path = expanded(out or Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")).absolute()
    require_no_file_in_the_way(path)
    if path.exists() and any(path.iterdir()):
        remedy = "Go on with it by --resume, or give" if resumes else "Give"
        raise UsageError(f"{path} is not empty. {remedy} a new --out.")
    return path


def with_absolute_replay(flags: Given) -> tuple[Given, Path | None]:
    """The flags as they hold from any working directory, and the folder that they replay."""
    if not (isinstance(model := flags.get("model"), str) and model.startswith(REPLAY)):
        return flags, None
    earlier = expanded(model.removeprefix(REPLAY)).absolute()
    return flags | {"model": f"{REPLAY}{earlier}"}, earlier


def read_plan(path: Path, kind: type[_Plan], others: Iterable[str]) -> _Plan:
    """`others` are the folder's other files, none of which may be a link."""
    require_plain(path / name for name in (kind.FILE, PROMPTS, *others))
    require_format(path / kind.FILE)
    plan = load(path / kind.FILE, kind)
    if plan is None:
        raise UsageError(f"{path} is not {kind.KIND}: it has no {kind.FILE}.")
    return plan


def require_plain_inside(folder: Path, place: str) -> None:
    """Raises `UsageError` if the run at `place`, or the way to it, holds a link."""
    require_plain(folder / step for step in (*Path(place).parents[:-1], Path(place)))
    require_plain_run(folder / place)


def can_name_a_folder(name: str) -> bool:
    return stays_inside(name) and "/" not in name and name != PROMPTS
