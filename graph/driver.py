"""Runs the graph by itself, checkpointed in its run folder, from the start or where it stopped."""

import sqlite3
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.sqlite import SqliteSaver

from flopsmith.files import expanded
from flopsmith.formats.registry import built_in_tasks, read_text
from flopsmith.graph.cast import Cast
from flopsmith.graph.intake import find_task, lowered, replayed_task
from flopsmith.graph.runs import Runs
from flopsmith.graph.stand_ins import unanswered_prompts
from flopsmith.graph.trust import note_choices
from flopsmith.graph.wiring import Graph, wire
from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.report.result import Result
from flopsmith.store.checkpoints import open_checkpoints, reading_checkpoints
from flopsmith.store.folder import BEST, CHECKPOINTS, RESULT, RunFolder, writing
from flopsmith.store.replies import answered
from flopsmith.store.settings import Settings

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
    folder = RunFolder.create(cast.settings.out, sources, cast.stored(), uuid.uuid4().hex)
    note_choices(folder.provenance.receipts, cast.stored())
    return cast, folder


def drive(cast: Cast, folder: RunFolder, listener: Listener = lambda _: None) -> Result:
    """Closes the folder. The result's status is `waiting` if a prompt needs a manual reply."""
    runs = Runs(cast, held=folder)
    task = folder.manifest.task.name
    config = RunnableConfig(configurable={"thread_id": _THREAD}, metadata={"task": task})
    try:
        with open_checkpoints(folder, config) as saver:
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
    with reading_checkpoints():
        snapshot = graph.get_state(config)
        branches = snapshot.values.get("branches", []) if snapshot.tasks else []
        has_reply = any(answered(folder.path, branch["id"]) for branch in branches)
    if has_reply and snapshot.values.get("translating"):  # Its round runs best.py as it finds it.
        with suppress(UsageError):
            return folder.provenance.admits(BEST, folder.read(BEST))
        return False
    return has_reply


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
