"""The graph as other programs get it. However a call of it ends, nothing is left running."""

import asyncio
import hashlib
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config
from langgraph.graph.state import CompiledStateGraph

from flopsmith.files import expanded
from flopsmith.formats.registry import read_task
from flopsmith.formats.task import TaskSources
from flopsmith.graph.context import Run, new_run, stored_run
from flopsmith.graph.invocation import Invocation, wait_until_left
from flopsmith.graph.judges import Judges
from flopsmith.graph.nodes.rounds import take_up
from flopsmith.graph.run_models import Models
from flopsmith.graph.wiring import Graph, wire
from flopsmith.protocol.errors import UsageError
from flopsmith.store.run_folder import MANIFEST, RunFolder, read_manifest, require_room_for_run
from flopsmith.store.settings import OF_THE_TASK, Given, Settings, joined_hints

_Graph = TypeVar("_Graph", bound=CompiledStateGraph[Any, None, Any, Any])


def embedded(given: Given, new_judges: Callable[[], Judges] = Judges) -> Graph:
    """`new_judges` is called once for each invocation."""
    runs = _Runs(Models.of(given), new_judges)
    return with_invocations(wire(), lambda: Invocation(runs.open, take_up))


def with_invocations(graph: _Graph, new_invocation: Callable[[], Invocation[Any]]) -> _Graph:
    # LangGraph compiles to one class only. Its copies keep the class and its attributes.
    attributes = {name: value for name, value in vars(graph).items() if name != "__orig_class__"}
    return cast(_Graph, _Embedded(new_invocation=new_invocation, **attributes))


class _Embedded(CompiledStateGraph[Any, None, Any, Any]):
    """Gives each call an `Invocation`. `invoke` and `batch` go through `stream` or `astream`."""

    def __init__(self, new_invocation: Callable[[], Invocation[Any]], **attributes: Any) -> None:
        super().__init__(**attributes)
        self.new_invocation = new_invocation

    def stream(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> Iterator[Any]:
        invocation = self.new_invocation()
        graph = self.with_config(callbacks=[invocation])
        try:
            yield from CompiledStateGraph.stream(graph, input, self._unlimited(config), **options)
        finally:
            invocation.end()

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> AsyncIterator[Any]:
        invocation = self.new_invocation()
        graph = self.with_config(callbacks=[invocation])
        chunks = CompiledStateGraph.astream(graph, input, self._unlimited(config), **options)
        try:
            async with aclosing(cast(AsyncGenerator[Any], chunks)):
                async for chunk in chunks:
                    yield chunk
        finally:
            await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, invocation.end))

    def _unlimited(self, config: RunnableConfig | None) -> RunnableConfig:
        """Drops a parent's limit on steps, which is meant for its own loop. Ours has a budget."""
        assert self.config
        return {**(config or {}), "recursion_limit": self.config["recursion_limit"]}


class _Runs:
    """Finds the folders of one graph's runs. The first gets `out`, and later ones one inside it."""

    def __init__(self, models: Models, new_judges: Callable[[], Judges]) -> None:
        self._models, self._new_judges = models, new_judges
        out = models.settings.out
        self._out = expanded(out).absolute() if out else None
        self._out_is_ours = False
        self._claiming = threading.Lock()

    @contextmanager
    def open(self, state: Mapping[str, Any]) -> Iterator[Run]:
        """Begins a run, or goes on with the one that a checkpoint points to."""
        metadata, models = get_config()["metadata"], self._models
        # The same when this node is resumed, and different for every other run.
        owner = metadata["langgraph_checkpoint_ns"]
        with closing(self._new_judges()) as judges:
            if metadata["langgraph_node"] != "baseline":
                path = self._after_any_move(Path(state["folder"]))
            else:
                if not isinstance(name := state.get("task"), str | Path):
                    raise UsageError('The input must be {"task": name_or_path}.')
                task = self._read(name, state)
                if (begun := self._begun_by(owner, task)) is None:
                    models = models.with_hints(models.settings.hint, state.get("hint"))
                    create = partial(self._create, owner, models, models.first_attempt(task))
                    with new_run(task, models, judges, create) as run:
                        yield run
                    return
                path = begun
            wait_until_left(path)
            with closing(RunFolder.open(path)) as folder:
                # Only the folder still has the hints that came in the input.
                stored = joined_hints(folder.manifest.settings.get("hint"))
                new = [hint for hint in models.settings.hints if hint not in stored]
                with stored_run(folder, models.with_hints(stored, new), judges) as run:
                    yield run

    def _read(self, name: str | Path, state: Mapping[str, Any]) -> TaskSources:
        """The task, with the input's example, shapes and mode in place of the graph's."""
        own = self._models.settings.model_dump(include={*OF_THE_TASK, "max_memory", "objective"})
        of_input = {key: state[key] for key in OF_THE_TASK if state.get(key) not in (None, "")}
        settings = Settings.of(own | of_input)
        return read_task(name, settings.example, *settings.timing)

    def _begun_by(self, owner: str, task: TaskSources) -> Path | None:
        """The folder that this very node has made, before it was cancelled or killed."""
        with self._claiming:
            place = self._place(owner, task)
            if place and (place / MANIFEST).exists() and read_manifest(place).owner == owner:
                self._out_is_ours = True
                return place
            if place:  # Before the task is imported, which takes seconds.
                require_room_for_run(place)
        return None

    def _create(
        self, owner: str, models: Models, kernel: str | None, task: TaskSources
    ) -> RunFolder:
        with self._claiming:
            place = self._place(owner, task)
            folder = RunFolder.create(place, task, models.stored(), owner, kernel)
            self._out_is_ours = True
        return folder

    def _place(self, owner: str, task: TaskSources) -> Path | None:
        if (out := self._out) is None:
            return None
        inner = out / f"{task.name}-{hashlib.sha256(owner.encode()).hexdigest()[:8]}"
        is_taken = (out / MANIFEST).exists() and read_manifest(out).owner != owner
        return inner if inner.exists() or (is_taken and self._out_is_ours) else out

    def _after_any_move(self, path: Path) -> Path:
        """Where a run is now: `out` says so, if it has been moved since the checkpoint."""
        for place in (self._out / path.name, self._out) if self._out else ():
            if (place / MANIFEST).exists() and read_manifest(place).name == path.name:
                self._out_is_ours = True
                return place
        return path
