"""The run folder, and the locked folder that it is built on.

Every file is replaced whole, so a kill at any moment breaks none. A folder may come from anyone,
so neither its names nor its links may lead out of it.
"""

import errno
import fcntl
import os
import secrets
import shutil
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ValidationError, field_validator

from flopsmith.files import DRAFT_SUFFIX, MAX_SOURCE_BYTES, expanded, read_text, write_atomically
from flopsmith.formats.task import TaskSources
from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.report.result import PAGE, RunDevice
from flopsmith.store.receipts import Ownership
from flopsmith.version import __version__

FORMAT = 1
MANIFEST, RESULT, BACKGROUND, LOG = "run.json", "result.json", "report.json", "log.jsonl"
START, BEST, DIFF, TRANSLATION = "start.py", "best.py", "best.diff", "translation.py"
CHECKPOINTS = "checkpoints.sqlite"
CHECKPOINT_FILES = (CHECKPOINTS, *(f"{CHECKPOINTS}-{part}" for part in ("wal", "shm", "journal")))
ATTEMPTS, REPLIES, PROMPTS, JOURNAL = "attempts", "replies", "prompts", "journal"
GIVEN = f"{ATTEMPTS}/given.py"
"""The kernel of `--kernel`, as it was before any tuning."""
_WITH_CODE = (ATTEMPTS, REPLIES, JOURNAL)
_SUBFOLDERS = (*_WITH_CODE, PROMPTS)
_FILES = (RESULT, START, BEST, DIFF, TRANSLATION, PAGE, BACKGROUND, LOG, *CHECKPOINT_FILES)
_OURS = (*_FILES, *_SUBFOLDERS, MANIFEST)

Stored = TypeVar("Stored", bound=BaseModel)


class Manifest(BaseModel):
    """`run.json`: all that is needed to go on with the run, here or on another machine."""

    format: int = FORMAT
    flopsmith: str | None = None
    """The release that began the run."""
    name: str
    owner: str
    """Tells a graph that is resumed into its own folder from one that would overwrite it."""
    settings: dict[str, Any]
    task: TaskSources
    device: RunDevice | None = None
    """What the attempts were last timed on."""
    seconds: float = 0
    """Spent so far, leaving out the time in which the run was not running."""

    @field_validator("task")
    @classmethod
    def _stays_inside(cls, task: TaskSources) -> TaskSources:
        """Refuses names that lead elsewhere: folders, files and patches are named after them."""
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


class LockedFolder:
    """Reads and writes a folder's files, and holds its lock until it is closed."""

    def __init__(self, path: Path) -> None:
        self.path = path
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

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def write(self, name: str, content: str | bytes) -> None:
        with writing(path := self.place(name)):
            write_atomically(path, content)

    def read(self, name: str) -> str:
        try:
            return self.place(name).read_bytes().decode()
        except (OSError, UnicodeError) as error:
            raise damaged(self.path / name, error) from error

    def store(self, name: str, value: BaseModel) -> None:
        self.write(name, value.model_dump_json(indent=2) + "\n")

    def load(self, name: str, kind: type[Stored]) -> Stored | None:
        return load(self.place(name), kind)

    def place(self, name: str) -> Path:
        """The path of a file, whose name may come from a stored attempt or checkpoint."""
        path = self.path / name
        if not stays_inside(name):
            raise damaged(self.path, f"it names the file {name!r}, which lies outside it")
        require_plain([path, *path.parents[: len(Path(name).parts) - 1]])
        return path


class RunFolder(LockedFolder):
    """A run's folder. Its user gets a receipt for each file with code that is written to it."""

    _made: list[Path] | None = None
    """The directories that `create` has made. None for a run that was there before."""

    @classmethod
    def create(
        cls,
        out: Path | None,
        task: TaskSources,
        settings: dict[str, Any],
        owner: str,
        kernel: str | None = None,
    ) -> Self:
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        path = expanded(out or Path("runs", f"{task.name}-{stamp}")).absolute()
        with writing(path):
            missing = [place for place in (path, *path.parents) if not place.exists()]
            require_room_for_run(path)
            path.mkdir(parents=True, exist_ok=True)
        folder = cls(path)
        manifest = Manifest(
            flopsmith=__version__, name=path.name, owner=owner, settings=settings, task=task
        )
        try:
            require_room_for_run(path)  # Another process may have had the lock in between.
            folder._made = missing
            if kernel is not None:  # First, so that no run can be resumed without it.
                LockedFolder.write(folder, GIVEN, kernel)
            folder.store(MANIFEST, manifest)
            folder.ownership.adopt()
        except BaseException:
            folder.discard_if_unused()
            folder.close()
            raise
        return folder

    @classmethod
    def open(cls, path: Path) -> Self:
        read_plain_run(path := expanded(path).absolute())
        return cls(path)

    @cached_property
    def ownership(self) -> Ownership:
        return ownership_of(self.path)

    @property
    def manifest(self) -> Manifest:
        return read_manifest(self.path)

    def amend(self, **changes: Any) -> None:
        """Changes fields of the manifest."""
        self.store(MANIFEST, self.manifest.model_copy(update=changes))

    def write(self, name: str, content: str | bytes) -> None:
        data = content.encode(errors="replace") if isinstance(content, str) else content
        if name == BEST or name.partition("/")[0] in _WITH_CODE:
            self.ownership.note(name, data.decode())
        super().write(name, data)

    def load_all(self, subfolder: str, kind: type[Stored]) -> list[Stored]:
        paths = (self.path / subfolder).glob("[0-9]*.json")
        return [found for path in paths if (found := load(path, kind))]

    def sweep(self) -> None:
        """Deletes what a kill left half written."""
        with suppress(OSError):
            for subfolder in ("", *_SUBFOLDERS):
                for draft in (self.path / subfolder).glob(f".*{DRAFT_SUFFIX}"):
                    draft.unlink()

    def discard_if_unused(self) -> None:
        """Undoes `create`, if the run has failed before its first result."""
        if self._made is None or (self.path / RESULT).exists():
            return
        for name in _OURS:
            shutil.rmtree(self.path / name, ignore_errors=True)
            with suppress(OSError):
                (self.path / name).unlink()
        with suppress(OSError):
            for directory in self._made:
                directory.rmdir()


def read_manifest(run: Path) -> Manifest:
    require_format(run / MANIFEST)
    manifest = load(run / MANIFEST, Manifest)
    if manifest is None:
        raise UsageError(f"{run} is not a run folder: it has no {MANIFEST}.")
    return manifest


def read_plain_run(run: Path) -> Manifest:
    """The manifest of a folder that is read for the first time, and so is checked for links."""
    require_plain_run(run)
    return read_manifest(run)


def given_kernel(run: Path) -> str | None:
    """What the run was given with `--kernel`."""
    return read_text(run / GIVEN, 4 * MAX_SOURCE_BYTES) if (run / GIVEN).exists() else None


def ownership_of(run: Path) -> Ownership:
    manifest = read_manifest(run)
    return Ownership(run, manifest.owner, manifest.task, _WITH_CODE)


def load(path: Path, kind: type[Stored]) -> Stored | None:
    """None if the file is not there. Raises `UsageError` if it is damaged."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValidationError) as error:
        raise damaged(path, error) from error


def stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not (path.is_absolute() or ".." in path.parts or "\0" in name)


def require_format(path: Path) -> None:
    versioned = load(path, _Versioned)
    if versioned and versioned.format != FORMAT:
        raise UsageError(
            f"{path.parent} has run folder format {versioned.format}, and this flopsmith reads "
            f"format {FORMAT}. Upgrade flopsmith."
        )


def require_no_file_in_the_way(folder: Path) -> None:
    if any(place.exists() and not place.is_dir() for place in (folder, *folder.parents)):
        raise UsageError(f"{folder} cannot be a folder: a file is in the way.")


def require_room_for_run(path: Path) -> None:
    """Raises `UsageError` if a new run at `path` would overwrite anything."""
    require_no_file_in_the_way(path)
    require_plain_run(path)
    if (path / MANIFEST).exists():
        raise UsageError(
            f"{path} already holds another run. Go on with that one with --resume, or give a new "
            "--out."
        )
    for name in _OURS:
        if (path / name).exists():
            raise UsageError(f"A run would overwrite {path / name}. Give a new --out.")


def require_plain_run(run: Path) -> None:
    require_plain(run / name for name in _OURS)
    require_plain(path for subfolder in _SUBFOLDERS for path in (run / subfolder).glob("*"))


def require_plain(paths: Iterable[Path]) -> None:
    """Raises `UsageError` for a link, and for a pipe, which would hold a run up for ever."""
    for path in paths:
        try:
            mode = path.lstat().st_mode
        except OSError:
            continue
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            kind = f"a link to {str(path.readlink())!r}" if stat.S_ISLNK(mode) else "a special file"
            raise UsageError(
                f"{str(path)!r} is {kind}, and flopsmith reads and writes only inside its folder. "
                "Delete it, or put a plain file or folder in its place."
            )


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an `OSError` into an `EnvironmentFault` that names `path` and the remedy."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Make room on the disk" if is_full else "Check its permissions"
        raise EnvironmentFault(
            f"{path} cannot be written: {error.strerror}. {remedy}, or use another folder."
        ) from error


def damaged(path: Path, cause: Exception | str) -> UsageError:
    """The error for a stored file that cannot be used."""
    if isinstance(cause, PermissionError):
        return UsageError(f"{path} cannot be read: {cause.strerror}.")
    reason = cause.errors()[0]["msg"] if isinstance(cause, ValidationError) else cause
    remedy = "Restore it from a copy, or start a new run"
    if path.name in (BEST, RESULT):
        remedy = "`flopsmith run --resume` makes it again"
    return UsageError(f"{path} is damaged ({reason}). {remedy}.")
