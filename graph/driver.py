"""Runs the graph by itself, checkpointed in its run folder, from the start or where it stopped."""

import sqlite3
import uuid
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.sqlite import SqliteSaver

from flopsmith.graph.cast import Cast
from flopsmith.graph.context import require_machine
from flopsmith.graph.intake import find_task, lowered, replayed_task
from flopsmith.graph.runs import Runs
from flopsmith.graph.settings import OF_THE_MACHINE, Settings
from flopsmith.graph.stand_ins import record_manual_replies, unanswered_prompts
from flopsmith.graph.store.folder import CHECKPOINTS, RESULT, RunFolder, writing
from flopsmith.graph.store.replies import answered
from flopsmith.graph.wiring import Graph, wire
from flopsmith.judge.sources import built_in_tasks, read_text
from flopsmith.report.result import Result
from flopsmith.worker.errors import EnvironmentFault, UsageError
from flopsmith.worker.home import expanded

Listener = Callable[[dict[str, Any]], None]

_THREAD = "run"


def begin(
    task: str | Path | None, given: dict[str, Any], kernel: Path | None = None
) -> tuple[Cast, RunFolder]:
    """`kernel` takes the place of the task's own. A replay needs no task: it holds a copy."""
    settings = Settings.of(given | {"model": None, "evaluator": None})
    sources = None if task is None else find_task(task, settings)
    own_kernel = sources.as_kernel(read_text(expanded(kernel))) if sources and kernel else None
    cast = Cast.of(given)
    if sources:
        sources = lowered(sources, cast.settings)
        sources.start = own_kernel or sources.start
    elif cast.replayed:
        sources = replayed_task(cast.replayed, cast.settings)
    else:
        known = ", ".join(built_in_tasks())
        raise UsageError(f"Give --task (a path, or one of: {known}), or --resume DIR.")
    cast.require_fits(sources)
    return cast, RunFolder.create(cast.settings.out, sources, cast.stored(), uuid.uuid4().hex)


def reopen(path: Path, given: dict[str, Any], replies: Sequence[str]) -> tuple[Cast, RunFolder]:
    folder = RunFolder.open(path)
    try:
        cast = Cast.resumed(folder.manifest.settings, given)
        if replies and any(given.get(name) for name in OF_THE_MACHINE):
            require_machine(cast.settings)  # A refused command must not use up its replies.
        record_manual_replies(folder, replies)
    except BaseException:
        folder.close()
        raise
    return cast, folder


def drive(cast: Cast, folder: RunFolder, listener: Listener = lambda _: None) -> Result:
    """Closes the folder. The result's status is `waiting` if a prompt needs a manual reply."""
    runs = Runs(cast, held=folder)
    task = folder.manifest.task.name
    config = RunnableConfig(configurable={"thread_id": _THREAD}, metadata={"task": task})
    try:
        with closing(sqlite3.connect(folder.path / CHECKPOINTS, check_same_thread=False)) as store:
            saver = SqliteSaver(store)
            graph = wire(runs, saver)
            entry: Any = None
            if not _is_mid_round(graph, config, folder):
                entry = {"task": task}
                _forget_plan(saver, folder)
            for event in graph.stream(entry, config, stream_mode="custom", durability="sync"):
                listener(event)
        return _outcome(folder)
    except sqlite3.Error as error:
        if not (folder.path / RESULT).exists():
            folder.discard()
        remedy = "It is damaged, so delete it: the rest of the folder is enough to resume from"
        if isinstance(error, sqlite3.OperationalError):
            remedy = "Make room on the disk, or use another folder"
        problem = f"{folder.path / CHECKPOINTS} cannot be used: {error}"
        raise EnvironmentFault(f"{problem}. {remedy}.") from error
    finally:
        runs.close()
        folder.close()


def _is_mid_round(graph: Graph, config: RunnableConfig, folder: RunFolder) -> bool:
    """A round that has had a reply is finished as it was planned."""
    try:
        snapshot = graph.get_state(config)
    except (ValueError, NotImplementedError) as error:  # From the serializer.
        raise sqlite3.DataError(error) from error
    branches = snapshot.values.get("branches", []) if snapshot.tasks else []
    return any(answered(folder.path, branch["id"]) for branch in branches)


def _forget_plan(saver: SqliteSaver, folder: RunFolder) -> None:
    """Deletes the checkpoints and the unanswered prompts, so that the next round is planned anew.

    No reply is lost by that, and the budget, the model or the card may have changed.
    """
    saver.delete_thread(_THREAD)
    with writing(folder.path):
        for prompt in unanswered_prompts(folder.path):
            (folder.path / prompt).unlink()


def _outcome(folder: RunFolder) -> Result:
    result = folder.load(RESULT, Result)
    if result is None:
        raise UsageError(f"{folder.path / RESULT} is missing. Restore it, or start a new run.")
    if result.status != "done":
        result.status, result.waiting_for = "waiting", unanswered_prompts(folder.path)
        folder.store(RESULT, result)
    return result
