"""The graph as other programs get it. However a call of it ends, nothing is left running."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.graph.state import CompiledStateGraph

from flopsmith.graph.cast import Cast
from flopsmith.graph.runs import Runs
from flopsmith.graph.visit import Visit
from flopsmith.graph.wiring import Graph, wire


def embedded(given: dict[str, Any]) -> Graph:
    players = Cast.of(given)
    graph = wire(Runs(players))
    # LangGraph compiles to one class only. Its copies keep the class and its attributes.
    attributes = {name: value for name, value in vars(graph).items() if name != "__orig_class__"}
    return _Embedded(new_visit=lambda: Visit(players), **attributes)


class _Embedded(Graph):
    """`invoke`, `batch` and the rest all go through `stream` or `astream`."""

    def __init__(self, new_visit: Callable[[], Visit], **attributes: Any) -> None:
        super().__init__(**attributes)
        self.new_visit = new_visit

    def stream(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> Iterator[Any]:
        visit = self.new_visit()
        graph = self.with_config(callbacks=[visit])
        try:
            yield from CompiledStateGraph.stream(graph, input, self._unlimited(config), **options)
        finally:
            visit.end()

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> AsyncIterator[Any]:
        visit = self.new_visit()
        graph = self.with_config(callbacks=[visit])
        chunks = CompiledStateGraph.astream(graph, input, self._unlimited(config), **options)
        try:
            async with aclosing(cast(AsyncGenerator[Any], chunks)):
                async for chunk in chunks:
                    yield chunk
        finally:
            await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, visit.end))

    def _unlimited(self, config: RunnableConfig | None) -> RunnableConfig:
        """A parent's limit on steps is meant for its own loop. Ours has a budget."""
        assert self.config
        return {**(config or {}), "recursion_limit": self.config["recursion_limit"]}
