"""Runs the graph by itself, checkpointed in its run folder, from the start or where it stopped."""

import logging
import sqlite3
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver

from flopsmith.files import expanded
from flopsmith.formats.registry import built_in_tasks, read_kernel, read_task, timed_at
from flopsmith.formats.task import TaskSources
from flopsmith.graph.context import Run, new_run, stored_run
from flopsmith.graph.invocation import Invocation
from flopsmith.graph.judges import Judges
from flopsmith.graph.nodes.rounds import take_up
from flopsmith.graph.run_models import Models
from flopsmith.graph.wiring import Graph, wire
from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.report.result import Result
from flopsmith.store import trust
from flopsmith.store.events import Listener
from flopsmith.store.receipts import Ownership
from flopsmith.store.replies import answered, store_manual_replies, unanswered_prompts
from flopsmith.store.run_folder import (
    BEST,
    CHECKPOINTS,
    MANIFEST,
    RESULT,
    RunFolder,
    read_plain_run,
    require_room_for_run,
    writing,
)
from flopsmith.store.settings import Given, Settings

_THREAD = "run"


def begin(
    task: str | Path | TaskSources | None,
    given: Given,
    judges: Judges,
    listener: Listener | None = None,
) -> AbstractContextManager[Run]:
    """Opens a new run. A replay needs no task: it has a copy."""
    settings = Settings.without_models(given)
    sources = (
        read_task(task, settings.example, *settings.timing)
        if isinstance(task, str | Path)
        else task
    )
    if sources and settings.kernel and not settings.optimize:  # It is the one to translate.
        sources.start = read_kernel(sources, settings.kernel)
    models = Models.of(given)
    if sources is None:
        if models.replayed is None:
            known = ", ".join(built_in_tasks())
            raise UsageError(f"Give --task (a path, or one of: {known}), or --resume DIR.")
        if settings.example:
            logging.getLogger(__name__).warning(
                "--example is not used: with no --task, a replay keeps the earlier run's calls."
            )
        sources = timed_at(read_plain_run(models.replayed).task, *settings.timing)
    if settings.out:  # Before the task is imported, which takes seconds.
        with writing(out := expanded(settings.out).absolute()):
            require_room_for_run(out)
    stored, kernel = models.stored(), models.first_attempt(sources)

    def make_folder(imported: TaskSources) -> RunFolder:
        return RunFolder.create(settings.out, imported, stored, uuid.uuid4().hex, kernel)

    return new_run(sources, models, judges, make_folder, listener)


@contextmanager
def resume(
    path: Path,
    given: Given,
    judges: Judges,
    listener: Listener | None,
    replies: Sequence[str],
    accepts_code: bool,
) -> Iterator[Run]:
    """Opens a stored run, if this user has chosen its settings. `replies` answer its prompts."""
    with closing(RunFolder.open(path)) as folder:
        doubts = trust.doubts_about_run(folder.path, given, accepts_code)
        trust.require_no_doubt(folder.path, doubts)
        unchosen = frozenset(doubt.name for doubt in doubts)
        models = Models.resumed(folder.manifest.settings, given, unchosen)
        if replies:  # A command that is refused for its sandbox or target must not use them up.
            judges.open(folder.manifest.task, models.settings).close()
        if accepts_code:
            folder.ownership.adopt()
        store_manual_replies(folder, replies)
        with stored_run(folder, models, judges, listener) as run:
            yield run


def begin_or_resume(
    path: Path,
    task: Callable[[], str | TaskSources],
    given: Given,
    judges: Judges,
    listener: Listener,
    replies: Sequence[str],
    accepts_code: bool,
) -> AbstractContextManager[Run]:
    """Opens one run of several. Only a new one asks for its `task`."""
    if (path / MANIFEST).exists():
        return resume(path, given, judges, listener, replies, accepts_code)
    return begin(task(), given | {"out": path}, judges, listener)


def drive(run: Run) -> Result:
    """Runs the graph to its end, or with the status `waiting` until it needs a manual reply."""
    folder, task = run.folder, run.manifest.task.name
    config = RunnableConfig(configurable={"thread_id": _THREAD}, metadata={"task": task})
    with _checkpoints(folder, config) as saver:
        invocation = Invocation(lambda _: nullcontext(run), take_up)
        graph = wire().copy({"checkpointer": saver}).with_config(callbacks=[invocation])
        entry: Any = None
        if not _is_mid_round(graph, config, folder):
            # The round is planned anew, as the budget, the model or the card may have changed.
            # That loses no reply.
            entry = {"task": task}
            saver.delete_thread(_THREAD)
            with writing(folder.path):
                for prompt in unanswered_prompts(folder.path):
                    (folder.path / prompt).unlink()
        graph.invoke(entry, config, durability="sync")
    result = folder.load(RESULT, Result)
    if result is None:
        raise UsageError(f"{folder.path / RESULT} is missing. Restore it, or start a new run.")
    if result.status != "done":
        result.status, result.waiting_for = "waiting", unanswered_prompts(folder.path)
        folder.store(RESULT, result)
    return result


def _is_mid_round(graph: Graph, config: RunnableConfig, folder: RunFolder) -> bool:
    """Whether a round has had a reply, and so is finished as it was planned."""
    with _reading_checkpoints():
        snapshot = graph.get_state(config)
        branches = snapshot.values.get("branches", []) if snapshot.tasks else []
        has_reply = any(answered(folder.path, branch["id"]) for branch in branches)
    if has_reply and snapshot.values.get("translating"):  # Its round runs best.py as it finds it.
        with suppress(UsageError):
            return folder.ownership.admits(BEST, folder.read(BEST))
        return False
    return has_reply


class _NotOwn(sqlite3.DataError):
    """Checkpoints hold kernels, so in the user's own folder they must be the user's too."""


class _Serializer(JsonPlusSerializer):
    """Reads checkpoints as data that anyone may have written."""

    def __init__(self, ownership: Ownership) -> None:
        # By default, it imports and calls whatever a checkpoint names.
        super().__init__(allowed_msgpack_modules=None)
        self._provenance = ownership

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
def _checkpoints(folder: RunFolder, config: RunnableConfig) -> Iterator[SqliteSaver]:
    """Opens the folder's checkpoints. Another's in the user's own folder are deleted first."""
    try:
        with closing(sqlite3.connect(folder.path / CHECKPOINTS, check_same_thread=False)) as store:
            # No wait for the disk: a power cut costs only checkpoints, which a run can do without.
            store.execute("PRAGMA synchronous = NORMAL")
            saver = SqliteSaver(store, serde=_Serializer(folder.ownership))
            try:
                with _reading_checkpoints():
                    saver.get_tuple(config)
            except _NotOwn:
                store.executescript("DROP TABLE checkpoints; DROP TABLE writes")
                saver = SqliteSaver(store, serde=saver.serde)
            yield saver
    except sqlite3.Error as error:
        remedy = "It is damaged, so delete it: the rest of the folder is enough to resume from"
        if isinstance(error, sqlite3.OperationalError):
            remedy = "Make room on the disk, or use another folder"
        problem = f"{folder.path / CHECKPOINTS} cannot be used: {error}"
        raise EnvironmentFault(f"{problem}. {remedy}.") from error


@contextmanager
def _reading_checkpoints() -> Iterator[None]:
    """Takes data of the wrong form as damage to the database."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise sqlite3.DataError(error) from error
