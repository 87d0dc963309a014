"""The folder of `accelerate`: its plan, a run folder for each region, the result and the module."""

import os
import zlib
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field, model_validator

from flopsmith.files import expanded, read_text, write_atomically
from flopsmith.formats.app import built_in_apps, named_links, on_this_machine, read_app
from flopsmith.formats.task import TaskSources
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.model import AppSources
from flopsmith.protocol.objective import Mode
from flopsmith.report.acceleration import ModelResult
from flopsmith.report.page.render import render_model_page
from flopsmith.report.result import PAGE
from flopsmith.store import trust
from flopsmith.store.receipts import Ownership
from flopsmith.store.replies import all_answered
from flopsmith.store.run_folder import (
    JOURNAL,
    LOG,
    MANIFEST,
    PROMPTS,
    RESULT,
    LockedFolder,
    RunFolder,
    load,
    require_no_file_in_the_way,
    require_plain,
    stays_inside,
    writing,
)
from flopsmith.store.run_set import (
    Plan,
    RunSet,
    can_name_a_folder,
    new_place,
    read_plan,
    require_plain_inside,
    with_absolute_replay,
)
from flopsmith.store.settings import Given, Settings

PLAN, RUNS = "accelerate.json", "runs"
_OURS = (RESULT, PAGE, LOG, JOURNAL, RUNS, PROMPTS)


class Choice(BaseModel):
    """A region that has been given a run."""

    name: str
    batch: int
    """The regions of one batch were chosen together."""
    gain_us: float = Field(gt=0, allow_inf_nan=False)
    """What a step was expected to gain from it, by which the budget is shared."""
    finished_under: str | None = None
    """A digest of the settings and the card under which its run is over."""
    wants_more: bool = False
    """Its run has spent its share of the tokens or dollars."""
    problem: str | None = None
    """Why its run could not go on."""
    dropped: str | None = None
    """Why the step was better off without its last winner. Further rounds are told."""


class ModelPlan(Plan):
    """`accelerate.json`: all that is needed to go on, here or on another machine."""

    FILE, KIND = PLAN, "a folder of `flopsmith accelerate`"

    app: AppSources
    kernel: str | None = None
    """The first attempt at the one region that is named."""
    mode: Mode | None = None
    max_memory: float | None = None
    regions: dict[str, Choice] = Field(default_factory=dict)
    """By their `id`."""
    reserve_us: float = Field(0, ge=0, allow_inf_nan=False)
    """The expected gain of regions still to be chosen, for which some budget is held back."""
    seconds: float = 0
    written: dict[str, int] = Field(default_factory=dict)
    """The checksums of the module and its test, which show whether they were edited."""

    @model_validator(mode="after")
    def _names_nothing_outside(self) -> Self:
        app = self.app
        for name in (app.entry, *app.files, *self.written):
            if not stays_inside(name):
                raise ValueError(f"the file {name!r} lies outside its folder")
        for name in (app.name, *self.regions):
            if not can_name_a_folder(name):
                raise ValueError(f"{name!r} cannot be the name of a folder")
        return self


class ModelFolder(RunSet[ModelPlan]):
    """A run for each chosen region."""

    _is_new = False

    @classmethod
    def new(
        cls, out: Path | None, app: str | Path | None, flags: Given, owner: str | None = None
    ) -> Self:
        """A replay needs no app: the earlier folder has a copy."""
        settings, (flags, earlier) = Settings.without_models(flags), with_absolute_replay(flags)
        if earlier and not regions_with_replies(earlier):
            raise UsageError(
                f"{earlier} holds no replies. Name a folder in which `flopsmith accelerate` has "
                "used a model."
            )
        if app is not None:
            sources = read_app(app)
        elif earlier:
            sources = _app_on_this_machine(earlier, _read_plan(earlier))
        else:
            known = ", ".join(built_in_apps())
            raise UsageError(f"Give the app (a script, or one of: {known}), or --resume DIR.")
        plan = ModelPlan(
            app=sources,
            kernel=_given_kernel(settings),
            mode=settings.mode,
            max_memory=settings.max_memory,
        )
        plan.owner = owner or plan.owner
        _require_room(path := expanded(out).absolute() if out else new_place(None, sources.name))
        folder = cls(path, plan, flags, accepts_code=False)
        folder._is_new = True
        return folder

    @classmethod
    def resumed(cls, path: Path, app: str | Path | None, flags: Given, accepts_code: bool) -> Self:
        """`app` can only say where the weights of the stored one are."""
        plan = _read_plan(path := expanded(path).absolute())
        fixed = {"mode": plan.mode, "max_memory": plan.max_memory, "kernel": None}
        for name, kept in (fixed | {"objective": plan.settings.get("objective")}).items():
            if flags.get(name) not in (None, kept):
                flag = f"--{name.replace('_', '-')}"
                raise UsageError(f"{flag} cannot change on --resume. Leave it out.")
        if app is None:
            plan.app = _app_on_this_machine(path, plan)
        elif (named := read_app(app)).files == plan.app.files:
            plan.app = named
        else:
            raise UsageError(
                f"{path} keeps its copy of {plan.app.name}, and {app} differs from that. For the "
                f"new one, play the replies again with --model replay:{path} in place of --resume."
            )
        return cls(path, plan, with_absolute_replay(flags)[0], accepts_code)

    @property
    def runs(self) -> dict[str, str]:
        return {region: f"{RUNS}/{region}" for region in self.plan.regions}

    @cached_property
    def ownership(self) -> Ownership:
        """Of the app, and of the tasks that its scans have written."""
        app = self.plan.app
        code = TaskSources(name=app.name, files=app.files, start=self.plan.kernel or "")
        return Ownership(self.path, self.plan.owner, code, [JOURNAL])

    @property
    def is_own(self) -> bool:
        return self._is_new or self.ownership.is_own

    def claim(self, checked: Given) -> LockedFolder:
        files = super().claim(checked)
        self.plan.receipts.add(named_links(self.plan.app).items())
        if self._is_new or self.accepts_code:
            self.ownership.adopt()
        return files

    def regions_to_replay(self) -> list[str]:
        is_chosen = "model" in self.chosen
        return regions_with_replies(self.replayed) if self.replayed and is_chosen else []

    def save(self) -> None:
        self.files.store(PLAN, self.plan)

    def deliver(self, texts: dict[str, str]) -> list[str]:
        """Writes these files in place of the last. Returns the copies of any edited ones."""
        copies, new = [], {name: zlib.crc32(text.encode()) for name, text in texts.items()}
        for name in sorted(self.plan.written.keys() | texts.keys()):
            path = self.files.place(name)
            with writing(path):
                present = zlib.crc32(path.read_bytes()) if path.is_file() else None
                if present not in (None, self.plan.written.get(name), new.get(name)):
                    copies.append(f"{name.removesuffix('.py')}_edited_{present:08x}.py")
                    path.rename(self.path / copies[-1])
                elif name not in texts:
                    path.unlink(missing_ok=True)
                if name in texts and present != new[name]:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    self.files.write(name, texts[name])
        self.plan.written = new
        self.save()
        return copies

    def discard_if_unused(self) -> None:
        """Leaves nothing of a new folder whose first scan has failed."""
        if self._is_new and not (self.path / JOURNAL).exists():
            with writing(self.path):
                for name in (PLAN, LOG):
                    (self.path / name).unlink(missing_ok=True)
                if self.path.exists() and not any(self.path.iterdir()):
                    self.path.rmdir()

    def _lock(self) -> LockedFolder:
        files = RunFolder(self.path)
        files.ownership = self.ownership
        if self._is_new and (self.path / PLAN).exists():  # Another command has been quicker.
            files.close()
            _require_room(self.path)
        return files

    def _is_begun(self) -> bool:
        runs = self.runs.values()
        return bool(runs) and all((self.path / place / MANIFEST).exists() for place in runs)

    def _further_doubts(self) -> Iterable[trust.Doubt]:
        is_own = self.ownership.is_own or not (self.path / PLAN).exists()
        return trust.doubts_about_code(self.settings, is_own, self.accepts_code)


def regions_with_replies(folder: Path) -> list[str]:
    require_plain([folder / RUNS])
    names = sorted(path.parent.name for path in (folder / RUNS).glob(f"*/{MANIFEST}"))
    for name in names:
        require_plain_inside(folder, f"{RUNS}/{name}")
    return [name for name in names if any(all_answered(folder / RUNS / name))]


def write_model_page(folder: Path) -> Path:
    """Writes `report.html` from the result alone."""
    require_plain([folder / RESULT, folder / PAGE])
    if (result := load(folder / RESULT, ModelResult)) is None:
        raise UsageError(
            f"{folder} has no {RESULT} yet, so there is nothing to report. "
            "`flopsmith accelerate --resume` makes it."
        )
    with writing(folder / PAGE):
        write_atomically(folder / PAGE, render_model_page(result))
    return folder / PAGE


def _require_room(path: Path) -> None:
    """Other files may be there, such as a scan's."""
    require_no_file_in_the_way(path)
    if os.path.lexists(path / PLAN):
        raise UsageError(f"{path} is taken. Go on with it by --resume, or give a new --out.")
    for name in _OURS:
        if os.path.lexists(path / name):
            raise UsageError(f"It would overwrite {path / name}. Give a new --out.")


def _read_plan(path: Path) -> ModelPlan:
    plan = read_plan(path, ModelPlan, _OURS)
    require_plain((path / JOURNAL).glob("*"))
    return plan


def _app_on_this_machine(folder: Path, plan: ModelPlan) -> AppSources:
    """A folder may name any file as weights, so only this user's own choice of them holds."""
    for place, path in named_links(plan.app).items():
        if (place, path) not in plan.receipts:
            raise UsageError(
                f"The app in {folder} reads {path!r}, which you have not named on this machine. "
                "Give the path of its script too, so that its files are looked for here."
            )
    return on_this_machine(plan.app)


def _given_kernel(settings: Settings) -> str | None:
    if (kernel := settings.kernel) is None:
        return None
    if len(settings.region) != 1:
        raise UsageError("--kernel is the first attempt at one region. Name that with --region.")
    source = str(kernel) if "\n" in str(kernel) else read_text(expanded(kernel))
    return source.removesuffix("\n") + "\n"  # With a line break, a run takes it as source.
