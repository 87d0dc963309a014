"""Gives each node its run. One graph may have several under way, and may resume one elsewhere."""

import hashlib
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from langgraph.config import get_config, get_stream_writer

from flopsmith.files import expanded
from flopsmith.graph.cast import Cast
from flopsmith.graph.context import Run
from flopsmith.graph.intake import find_task, lowered
from flopsmith.graph.visit import Visit, current_visit, wait_until_left
from flopsmith.protocol.errors import FlopsmithError, UsageError
from flopsmith.store.folder import MANIFEST, RESULT, RunFolder, read_manifest

Node = Callable[[Run, Any], Any]


class Runs:
    """With `held`, there is one run, whose folder the caller has opened and will close."""

    def __init__(self, cast: Cast, held: RunFolder | None = None) -> None:
        self._cast = cast
        self._only = Visit(cast, held) if held else None
        out = cast.settings.out
        self._out = expanded(out).absolute() if out else None
        self._out_is_ours = False
        self._claiming = threading.Lock()

    def close(self) -> None:
        if self._only:
            self._only.end()

    def first(self, node: Node) -> Callable[[Any], Any]:
        def begin(state: Mapping[str, Any]) -> Any:
            visit = self._only or current_visit()
            with visit.at_work():
                with _streamed_errors():
                    folder = visit.folder(lambda: self._new_folder(state.get("task")))
                try:
                    update = _call(node, visit, folder, {**state, "folder": str(folder.path)})
                except FlopsmithError:
                    if not (folder.path / RESULT).exists():
                        folder.discard()
                    raise
            # A thread that is used again must not pass off its last result as this run's.
            return {"result": {}, **update} if state.get("result") else update

        return begin

    def each(self, node: Node) -> Callable[[Any], Any]:
        def step(state: Mapping[str, Any]) -> Any:
            visit = self._only or current_visit()
            with visit.at_work():
                with _streamed_errors():
                    folder = visit.folder(lambda: self._reopen(Path(state["folder"])))
                return _call(node, visit, folder, state)

        return step

    def _new_folder(self, name: object) -> RunFolder:
        if not isinstance(name, str | Path):
            raise UsageError('The input must be {"task": name_or_path}.')
        task = lowered(find_task(name, self._cast.settings), self._cast.settings)
        self._cast.require_fits(task)
        # The same when this node is resumed, and different for every other run.
        owner = get_config()["metadata"]["langgraph_checkpoint_ns"]
        if self._out is None:
            return RunFolder.create(None, task, self._cast.stored(), owner)
        inner = self._out / f"{task.name}-{hashlib.sha256(owner.encode()).hexdigest()[:8]}"
        wait_until_left(self._place(self._out, inner, owner))
        with self._claiming:
            place = self._place(self._out, inner, owner)
            folder = RunFolder.create(place, task, self._cast.stored(), owner)
            self._out_is_ours = True
        return folder

    def _place(self, out: Path, inner: Path, owner: str) -> Path:
        """A graph's first run gets `out`, and its later ones a folder each inside it."""
        is_taken = (out / MANIFEST).exists() and read_manifest(out).owner != owner
        return inner if inner.exists() or (is_taken and self._out_is_ours) else out

    def _reopen(self, path: Path) -> RunFolder:
        """`out` says where a run is now, if it has been moved since the checkpoint."""
        for place in (self._out / path.name, self._out) if self._out else ():
            if (place / MANIFEST).exists() and read_manifest(place).name == path.name:
                path, self._out_is_ours = place, True
                break
        wait_until_left(path)
        return RunFolder.open(path)


def _call(node: Node, visit: Visit, folder: RunFolder, state: Mapping[str, Any]) -> Any:
    with _streamed_errors():
        run = visit.run(folder)
    try:
        return node(run, state)
    except FlopsmithError as error:
        with suppress(FlopsmithError):  # If the log cannot be written, `error` still comes first.
            run.events.send("error", message=str(error))
        raise


@contextmanager
def _streamed_errors() -> Iterator[None]:
    """For the time before a run has a log. LangGraph's server hides what an exception says."""
    try:
        yield
    except FlopsmithError as error:
        get_stream_writer()({"event": "error", "message": str(error)})
        raise
