"""LangGraph's checkpoints in a run folder, read as data that anyone may have written."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver

from flopsmith.store.folder import CHECKPOINT_FILES, CHECKPOINTS, RunFolder, writing
from flopsmith.store.provenance import Provenance


class _NotOwn(sqlite3.DataError):
    """Checkpoints hold kernels, so in the user's own folder they must be the user's too."""


class _Serializer(JsonPlusSerializer):
    def __init__(self, provenance: Provenance) -> None:
        # By default, it imports and calls whatever a checkpoint names.
        super().__init__(allowed_msgpack_modules=None)
        self._provenance = provenance

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        kind, data = super().dumps_typed(obj)
        self._provenance.note(CHECKPOINTS, data.hex())
        return kind, data

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        if data[0] not in ("msgpack", "null"):
            raise ValueError(f"a checkpoint has the type {data[0]!r}")
        value = super().loads_typed(data)
        if not self._provenance.admits(CHECKPOINTS, data[1].hex()):
            raise _NotOwn("a checkpoint is not as this run wrote it")
        return value


@contextmanager
def open_checkpoints(folder: RunFolder, config: RunnableConfig) -> Iterator[SqliteSaver]:
    """Raises `sqlite3.Error`. Another's checkpoints in the user's own folder are deleted."""
    try:
        with _saver(folder) as saver, reading_checkpoints():
            saver.get_tuple(config)
    except _NotOwn:
        with writing(folder.path):
            for name in CHECKPOINT_FILES:
                (folder.path / name).unlink(missing_ok=True)
    with _saver(folder) as saver:
        yield saver


@contextmanager
def reading_checkpoints() -> Iterator[None]:
    """Data of the wrong form is damage to the database."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise sqlite3.DataError(error) from error


@contextmanager
def _saver(folder: RunFolder) -> Iterator[SqliteSaver]:
    with closing(sqlite3.connect(folder.path / CHECKPOINTS, check_same_thread=False)) as store:
        yield SqliteSaver(store, serde=_Serializer(folder.provenance))
