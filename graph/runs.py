"""Gives each node its run. One graph may have several under way, and may resume one elsewhere."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from langgraph.config import get_config

from flopsmith.graph.cast import Cast
from flopsmith.graph.context import Run
from flopsmith.graph.retiming import retime_if_moved
from flopsmith.graph.store.folder import RESULT, RunFolder
from flopsmith.judge.sources import read_task
from flopsmith.worker.errors import FlopsmithError, UsageError

Node = Callable[[Run, Any], Any]


class Runs:
    """With `held`, there is one run, whose folder the caller has opened and will close."""

    def __init__(self, cast: Cast, held: RunFolder | None = None) -> None:
        self._cast, self._held = cast, held
        self._open: dict[str, Run] = {}
        self._busy: Counter[str] = Counter()
        self._ending: set[str] = set()
        self._lock = threading.RLock()
        # A caller may walk away from a stream between two nodes.
        self.close = weakref.finalize(self, _close_all, self._open, held)

    def first(self, node: Node) -> Callable[[Any], Any]:
        def begin(state: Mapping[str, Any]) -> Any:
            folder = self._held or self._new_folder(state.get("task"))
            key = str(folder.path)
            try:
                return self._call(node, {**state, "folder": key}, folder)
            except FlopsmithError:
                if not (folder.path / RESULT).exists():
                    folder.discard()
                raise

        return begin

    def each(self, node: Node) -> Callable[[Any], Any]:
        return lambda state: self._call(node, state)

    def last(self, node: Node) -> Callable[[Any], Any]:
        return lambda state: self._call(node, state, is_last=True)

    def _new_folder(self, name: object) -> RunFolder:
        if not isinstance(name, str | Path):
            raise UsageError('The input must be {"task": name_or_path}.')
        task = read_task(name)
        self._cast.require_fits(task)
        owner = get_config()["metadata"]["langgraph_checkpoint_ns"]
        return RunFolder.create(self._cast.settings.out, task, self._cast.stored(), owner)

    def _call(
        self,
        node: Node,
        state: Mapping[str, Any],
        folder: RunFolder | None = None,
        is_last: bool = False,
    ) -> Any:
        key = state["folder"]
        run = self._enter(key, folder or self._held)
        try:
            return node(run, state)
        except BaseException as error:
            is_last = True
            if isinstance(error, FlopsmithError):
                run.events.send("error", message=str(error))
            raise
        finally:
            self._leave(key, is_last)

    def _enter(self, key: str, folder: RunFolder | None) -> Run:
        with self._lock:
            if key not in self._open:
                self._open[key] = self._open_run(folder or RunFolder.open(self._path(key)))
            self._busy[key] += 1
            return self._open[key]

    def _path(self, key: str) -> Path:
        return self._cast.settings.out or Path(key)

    def _open_run(self, folder: RunFolder) -> Run:
        run = None
        try:
            run = Run(self._cast, folder)
            retime_if_moved(run)
        except BaseException:
            if run:
                run.close()
            if folder is not self._held:
                folder.close()
            raise
        return run

    def _leave(self, key: str, is_last: bool) -> None:
        """The sandbox is stopped once the branches beside a failed one have finished too."""
        with self._lock:
            self._busy[key] -= 1
            if is_last:
                self._ending.add(key)
            if key in self._ending and not self._busy[key]:
                self._ending.remove(key)
                del self._busy[key]
                _close_all({key: self._open.pop(key)}, self._held)


def _close_all(runs: dict[str, Run], held: RunFolder | None) -> None:
    for run in runs.values():
        run.close()
        if run.folder is not held:
            run.folder.close()
