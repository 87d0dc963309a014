"""The run folder. Every file in it is replaced whole, so a kill at any moment breaks none."""

import errno
import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ValidationError, field_validator

from flopsmith.files import DRAFT_SUFFIX, expanded, write_atomically
from flopsmith.formats.registry import TaskSources
from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.report.result import PAGE, Device
from flopsmith.store.paths import require_plain, stays_inside
from flopsmith.store.provenance import Provenance
from flopsmith.version import __version__

FORMAT = 1
MANIFEST = "run.json"
RESULT = "result.json"
START, BEST, DIFF = "start.py", "best.py", "best.diff"
TRANSLATION = "translation.py"
BACKGROUND = "report.json"
LOG = "log.jsonl"
CHECKPOINTS = "checkpoints.sqlite"
ATTEMPTS, REPLIES, PROMPTS, JOURNAL = "attempts", "replies", "prompts", "journal"
CHECKPOINT_FILES = (CHECKPOINTS, *(f"{CHECKPOINTS}-{part}" for part in ("wal", "shm", "journal")))
_WITH_CODE = (ATTEMPTS, REPLIES, JOURNAL)
_SUBFOLDERS = (*_WITH_CODE, PROMPTS)
_OURS = (
    RESULT,
    START,
    BEST,
    DIFF,
    TRANSLATION,
    PAGE,
    BACKGROUND,
    LOG,
    *CHECKPOINT_FILES,
    *_SUBFOLDERS,
)

_Stored = TypeVar("_Stored", bound=BaseModel)


class Manifest(BaseModel):
    """All that is needed to go on with the run, here or on another machine."""

    format: int = FORMAT
    flopsmith: str | None = None
    """The release that began the run."""
    name: str
    owner: str
    """Tells a graph that is resumed into its own folder from one that would overwrite it."""
    settings: dict[str, Any]
    task: TaskSources
    device: Device | None = None
    """The card that the attempts were last timed on."""
    seconds: float = 0
    """Spent so far, leaving out the time in which the run was not running."""

    @field_validator("task")
    @classmethod
    def _stays_inside(cls, task: TaskSources) -> TaskSources:
        """Folders, files and patches are named after these."""
        for name in (*task.files, *([task.origin.path] if task.origin else [])):
            if not stays_inside(name):
                raise ValueError(f"the task's file {name!r} lies outside its folder")
        if "/" in task.name or "\0" in task.name:
            raise ValueError(f"the task's name {task.name!r} is a path")
        if task.pending:
            raise ValueError("the task is unfinished")
        return task


class _Versioned(BaseModel):
    format: int


class RunFolder:
    """Holds the folder's lock until it is closed, or the process ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.before_close: Callable[[], None] | None = None
        """Work that was put off. It is done while the lock is still held."""
        self._is_new = False
        self._made: list[Path] = []
        with writing(path):
            self._lock: int | None = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise UsageError(
                f"{path} is in use by another flopsmith run. Wait for it to end, or stop it."
            ) from None
        except OSError:  # Some network file systems have no locks.
            pass

    @classmethod
    def create(
        cls, out: Path | None, task: TaskSources, settings: dict[str, Any], owner: str
    ) -> Self:
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        path = expanded(out or Path("runs", f"{task.name}-{stamp}")).absolute()
        with writing(path):
            if any(each.exists() and not each.is_dir() for each in (path, *path.parents)):
                raise UsageError(f"--out {path} cannot be a folder: a file is in the way.")
            missing = [each for each in (path, *path.parents) if not each.exists()]
            path.mkdir(parents=True, exist_ok=True)
        folder = cls(path)
        folder._made = missing
        manifest = Manifest(
            flopsmith=__version__, name=path.name, owner=owner, settings=settings, task=task
        )
        try:
            folder._claim(manifest)
        except BaseException:
            folder.discard()
            folder.close()
            raise
        return folder

    @classmethod
    def open(cls, path: Path) -> Self:
        path = expanded(path).absolute()
        require_plain_run(path)
        read_manifest(path)
        return cls(path)

    def sweep(self) -> None:
        """Deletes what a kill left half written."""
        with suppress(OSError):
            for subfolder in ("", *_SUBFOLDERS):
                for draft in (self.path / subfolder).glob(f".*{DRAFT_SUFFIX}"):
                    draft.unlink()

    @cached_property
    def provenance(self) -> Provenance:
        return provenance_of(self.path)

    @property
    def manifest(self) -> Manifest:
        return read_manifest(self.path)

    def amend(self, **changes: Any) -> None:
        self.store(MANIFEST, self.manifest.model_copy(update=changes))

    def write(self, name: str, text: str) -> None:
        path, text = self._place(name), text.encode(errors="replace").decode()
        if name == BEST or name.partition("/")[0] in _WITH_CODE:
            self.provenance.note(name, text)
        write_whole(path, text)

    def read(self, name: str) -> str:
        try:
            return self._place(name).read_bytes().decode()
        except (OSError, UnicodeError) as error:
            raise damaged(self.path / name, error) from error

    def store(self, name: str, value: BaseModel) -> None:
        self.write(name, value.model_dump_json(indent=2) + "\n")

    def load(self, name: str, kind: type[_Stored]) -> _Stored | None:
        return load(self._place(name), kind)

    def load_all(self, subfolder: str, kind: type[_Stored]) -> list[_Stored]:
        found = (load(path, kind) for path in (self.path / subfolder).glob("[0-9]*.json"))
        return [each for each in found if each is not None]

    def discard(self) -> None:
        """Undoes `create`, for a run that failed before it began. An older run is left alone."""
        if not self._is_new:
            return
        for name in (*_OURS, MANIFEST):
            shutil.rmtree(self.path / name, ignore_errors=True)
            with suppress(OSError):
                (self.path / name).unlink()
        with suppress(OSError):
            for each in self._made:
                each.rmdir()

    def close(self) -> None:
        work, self.before_close = self.before_close, None
        try:
            if work:
                work()
        finally:
            if self._lock is not None:
                os.close(self._lock)
                self._lock = None

    def _place(self, name: str) -> Path:
        """Attempts and checkpoints name files."""
        path = self.path / name
        if not stays_inside(name):
            raise damaged(self.path, f"it names the file {name!r}, which lies outside it")
        require_plain([path, *path.parents[: len(Path(name).parts) - 1]])
        return path

    def _claim(self, manifest: Manifest) -> None:
        require_plain_run(self.path)
        if (self.path / MANIFEST).exists():
            with suppress(UsageError):
                if self.manifest.owner == manifest.owner:
                    return
            raise UsageError(
                f"{self.path} already holds another run. Go on with that one with --resume, or "
                "give a new --out."
            )
        for name in _OURS:
            if (self.path / name).exists():
                raise UsageError(f"A run would overwrite {self.path / name}. Give a new --out.")
        self._is_new = True
        self.store(MANIFEST, manifest)
        self.provenance.adopt()


def require_plain_run(run: Path) -> None:
    require_plain(run / name for name in (MANIFEST, *_OURS))
    require_plain(path for subfolder in _SUBFOLDERS for path in (run / subfolder).glob("*"))


def provenance_of(run: Path) -> Provenance:
    manifest = read_manifest(run)
    return Provenance(run, manifest.owner, manifest.task, _WITH_CODE)


def require_format(path: Path) -> None:
    versioned = load(path, _Versioned)
    if versioned and versioned.format != FORMAT:
        raise UsageError(
            f"{path.parent} has run folder format {versioned.format}, and this flopsmith reads "
            f"format {FORMAT}. Upgrade flopsmith."
        )


def read_manifest(folder: Path) -> Manifest:
    require_format(folder / MANIFEST)
    manifest = load(folder / MANIFEST, Manifest)
    if manifest is None:
        raise UsageError(f"{folder} is not a run folder: it has no {MANIFEST}.")
    return manifest


def load(path: Path, kind: type[_Stored]) -> _Stored | None:
    try:
        return kind.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValidationError) as error:
        raise damaged(path, error) from error


def write_whole(path: Path, content: str | bytes) -> None:
    with writing(path):
        write_atomically(path, content)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Make room on the disk" if is_full else "Check its permissions"
        raise EnvironmentFault(
            f"{path} cannot be written: {error.strerror}. {remedy}, or use another folder."
        ) from error


def damaged(path: Path, cause: Exception | str) -> UsageError:
    if isinstance(cause, PermissionError):
        return UsageError(f"{path} cannot be read: {cause.strerror}.")
    reason = cause.errors()[0]["msg"] if isinstance(cause, ValidationError) else cause
    remedy = "Restore it from a copy, or start a new run"
    if path.name in (BEST, RESULT):
        remedy = "`flopsmith run --resume` makes it again"
    return UsageError(f"{path} is damaged ({reason}). {remedy}.")
