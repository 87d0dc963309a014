"""The run folder. Every file in it is replaced whole, so a kill at any moment breaks none."""

import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ValidationError

from flopsmith.judge.sources import TaskSources
from flopsmith.report.result import Device
from flopsmith.worker.errors import EnvironmentFault, UsageError

FORMAT = 1
MANIFEST = "run.json"
RESULT = "result.json"
START, BEST, DIFF = "start.py", "best.py", "best.diff"
LOG = "log.jsonl"
CHECKPOINTS = "checkpoints.sqlite"
ATTEMPTS, REPLIES, PROMPTS, JOURNAL = "attempts", "replies", "prompts", "journal"
_OURS = (RESULT, START, BEST, DIFF, LOG, CHECKPOINTS, ATTEMPTS, REPLIES, PROMPTS, JOURNAL)

_Stored = TypeVar("_Stored", bound=BaseModel)


class Manifest(BaseModel):
    """All that is needed to go on with the run, here or on another machine."""

    format: int = FORMAT
    name: str
    owner: str
    """Tells a graph that is resumed into its own folder from one that would overwrite it."""
    settings: dict[str, Any]
    task: TaskSources
    device: Device | None = None
    """The card that the attempts were last timed on."""


class _Versioned(BaseModel):
    format: int


class RunFolder:
    """Holds the folder's lock until it is closed, or the process ends."""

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

    @classmethod
    def create(
        cls, out: Path | None, task: TaskSources, settings: dict[str, Any], owner: str
    ) -> Self:
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        path = (out or Path("runs", f"{task.name}-{stamp}")).expanduser().absolute()
        if any(each.exists() and not each.is_dir() for each in (path, *path.parents)):
            raise UsageError(f"--out {path} cannot be a folder: a file is in the way.")
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
        folder = cls(path)
        try:
            folder._claim(Manifest(name=path.name, owner=owner, settings=settings, task=task))
        except BaseException:
            folder.close()
            raise
        return folder

    @classmethod
    def open(cls, path: Path) -> Self:
        read_manifest(path)
        return cls(path.absolute())

    @property
    def manifest(self) -> Manifest:
        return read_manifest(self.path)

    def amend(self, **changes: Any) -> None:
        self.store(MANIFEST, self.manifest.model_copy(update=changes))

    def write(self, name: str, text: str) -> None:
        path = self.path / name
        draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
        with writing(path):
            try:
                path.parent.mkdir(exist_ok=True)
                with draft.open("w", encoding="utf-8", errors="replace", newline="") as file:
                    file.write(text)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)

    def read(self, name: str) -> str:
        try:
            return (self.path / name).read_bytes().decode()
        except (OSError, UnicodeError) as error:
            raise _damaged(self.path / name, error) from error

    def store(self, name: str, value: BaseModel) -> None:
        self.write(name, value.model_dump_json(indent=2) + "\n")

    def load(self, name: str, kind: type[_Stored]) -> _Stored | None:
        return load(self.path / name, kind)

    def load_all(self, subfolder: str, kind: type[_Stored]) -> list[_Stored]:
        found = (load(path, kind) for path in sorted((self.path / subfolder).glob("[!.]*.json")))
        return [each for each in found if each is not None]

    def discard(self) -> None:
        """For a run that failed before it began, so that the same --out can be given again."""
        for name in (*_OURS, f"{CHECKPOINTS}-wal", f"{CHECKPOINTS}-shm", MANIFEST):
            shutil.rmtree(self.path / name, ignore_errors=True)
            with suppress(OSError):
                (self.path / name).unlink()

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _claim(self, manifest: Manifest) -> None:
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
        self.store(MANIFEST, manifest)


def read_manifest(folder: Path) -> Manifest:
    versioned = load(folder / MANIFEST, _Versioned)
    if versioned and versioned.format != FORMAT:
        raise UsageError(
            f"{folder} has run folder format {versioned.format}, and this flopsmith reads format "
            f"{FORMAT}. Upgrade flopsmith."
        )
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
        raise _damaged(path, error) from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise EnvironmentFault(
            f"{path} cannot be written: {error.strerror}. Make room on the disk, or use another "
            "folder. What the run has stored is whole."
        ) from error


def _damaged(path: Path, error: Exception) -> UsageError:
    reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
    return UsageError(f"{path} is damaged ({reason}). Restore it from a copy, or start a new run.")
