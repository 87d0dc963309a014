"""Runs the graph by itself, checkpointed in its run folder, from the start or where it stopped."""

import sqlite3
import uuid
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

from flopsmith.graph.cast import Cast
from flopsmith.graph.runs import Runs
from flopsmith.graph.stand_ins import record_manual_replies, unanswered_prompts
from flopsmith.graph.store.folder import CHECKPOINTS, RESULT, RunFolder
from flopsmith.graph.wiring import Graph, wire
from flopsmith.judge.sources import read_task
from flopsmith.report.result import Result
from flopsmith.worker.errors import EnvironmentFault, UsageError

Listener = Callable[[dict[str, Any]], None]


def begin(task: str | Path, given: dict[str, Any]) -> tuple[Cast, RunFolder]:
    sources = read_task(task)
    cast = Cast.of(given)
    cast.require_fits(sources)
    return cast, RunFolder.create(cast.settings.out, sources, cast.stored(), uuid.uuid4().hex)


def reopen(path: Path, given: dict[str, Any], replies: Sequence[str]) -> tuple[Cast, RunFolder]:
    """The run keeps its settings, except for those that are `given` anew."""
    folder = RunFolder.open(path)
    try:
        changes = {name: value for name, value in given.items() if value is not None}
        stored = folder.manifest.settings
        if "model" in changes and stored["evaluator"] == stored["model"]:
            stored["evaluator"] = None
        if stored["model"] is None and "model" not in changes:
            raise UsageError(f"{path} was started with a model object. Name one with --model.")
        cast = Cast.of(stored | changes)
        record_manual_replies(folder, replies)
        folder.amend(settings=cast.stored())
    except BaseException:
        folder.close()
        raise
    return cast, folder


def drive(cast: Cast, folder: RunFolder, listener: Listener = lambda _: None) -> Result:
    """Closes the folder. The result's status is `waiting` if a prompt needs a manual reply."""
    runs = Runs(cast, held=folder)
    task = folder.manifest.task.name
    config = RunnableConfig(configurable={"thread_id": "run"}, metadata={"task": task})
    try:
        with closing(sqlite3.connect(folder.path / CHECKPOINTS, check_same_thread=False)) as store:
            graph = wire(runs, SqliteSaver(store))
            entry = _entry(graph, config, task)
            for event in graph.stream(entry, config, stream_mode="custom", durability="sync"):
                listener(event)
        return _outcome(folder)
    except sqlite3.Error as error:
        raise EnvironmentFault(
            f"The checkpoints in {folder.path} cannot be used: {error}. If the disk is full, make "
            f"room; if {CHECKPOINTS} is damaged, delete it. Then go on with --resume."
        ) from error
    finally:
        runs.close()
        folder.close()


def _entry(graph: Graph, config: RunnableConfig, task: str) -> Any:
    snapshot = graph.get_state(config)
    if snapshot.tasks:
        return None
    # A finished run is settled once more: its budget may have grown, or its card changed.
    return Command(goto="settle") if "seconds" in snapshot.values else {"task": task}


def _outcome(folder: RunFolder) -> Result:
    result = folder.load(RESULT, Result)
    assert result
    if result.status != "done":
        result.status, result.waiting_for = "waiting", unanswered_prompts(folder)
        folder.store(RESULT, result)
    return result
