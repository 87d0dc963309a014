"""Names the work inside a node for LangSmith, or any other LangChain tracer."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from langchain_core.runnables import RunnableLambda
from langchain_core.tracers import LangChainTracer
from langchain_core.tracers.langchain import wait_for_all_tracers
from langgraph.config import get_config

GRAPH_NAME = "flopsmith"

_Result = TypeVar("_Result")


def traced(name: str, inputs: dict[str, Any], work: Callable[[], _Result]) -> _Result:
    def call(_: dict[str, Any]) -> _Result:
        return work()

    return RunnableLambda(call, name=name).invoke(inputs)


def describe_trace(**metadata: Any) -> None:
    """Adds to the metadata of the current node, and of all that is above it in our graph."""
    callbacks = get_config().get("callbacks")
    for tracer in getattr(callbacks, "handlers", []):
        if isinstance(tracer, LangChainTracer):
            run = tracer.run_map.get(str(getattr(callbacks, "parent_run_id", None)))
            while run:
                run.add_metadata(metadata)
                run = None if run.name == GRAPH_NAME else tracer.run_map.get(str(run.parent_run_id))


def flush_traces(seconds: float) -> bool:
    """Whether the client was done in that time. Left alone, it retries for many minutes."""
    flushing = threading.Thread(target=wait_for_all_tracers, daemon=True)
    flushing.start()
    flushing.join(seconds)
    return not flushing.is_alive()
