import asyncio
from unittest.mock import AsyncMock

import pytest
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command
from mcp.server.mcpserver.exceptions import ToolError

from flopsmith.cli.mcp_model_tools import ModelTools
from flopsmith.cli.mcp_queue import CallQueue
from flopsmith.graph.model.wiring import embedded
from flopsmith.store.settings import Settings
from tests.embedding.stand_ins import is_locked
from tests.support.toy_judge import ToyJudges, rewrite

QUICK = {"rounds": 1, "tune": False, "evaluator": "builtin", "sandbox": "process"}


def test_a_parent_graph_answers_the_prompts(model):
    parent = StateGraph(dict)
    parent.add_node("faster", embedded({"model": "manual", "out": model.out, **QUICK}, ToyJudges))
    parent.add_edge(START, "faster")
    graph, config = parent.compile(InMemorySaver()), {"configurable": {"thread_id": "1"}}
    (asked,) = graph.invoke({"app": str(model.app), "hint": "Fuse."}, config)["__interrupt__"]
    assert list(asked.value["prompts"]) == ["Block-001", "Head-001"]
    assert not is_locked(model.out)
    (asked,) = graph.invoke(Command(resume={"Head-001": rewrite(4, "step: 1.1")}), config)[
        "__interrupt__"
    ]
    assert "Fuse." in asked.value["prompts"]["Block-001"]
    result = graph.invoke(Command(resume={"Block-001": rewrite(4, "step: 2")}), config)["result"]
    assert model.kept(result) == {"Block": True, "Head": True}
    assert model.work.count("scan") == 1


def test_it_streams_its_own_events_and_its_regions(model, toy):
    model.serve(Block=2)
    given = {"model": "scripted", "base_url": toy.server.url, "out": model.out, "max_regions": 1}
    graph = embedded(given | QUICK, ToyJudges)

    async def events():
        stream = graph.astream({"app": str(model.app)}, stream_mode="custom")
        return [(event["event"], event.get("region")) async for event in stream]

    seen = iter(asyncio.run(events()))
    own = [("started", None), ("scanned", None), ("chosen", None)]
    for event in (*own, ("attempt", "Block"), ("judged", "Block"), ("finished", None)):
        assert event in seen
    second = graph.invoke({"app": str(model.app)})["result"]
    assert (model.out / second["run"] / second["module"]).is_file()


def test_a_regions_run_is_a_child_in_one_trace(model):
    graph = embedded({"model": "builtin", "max_regions": 1, **QUICK}, ToyJudges)
    graph.invoke(
        {"app": str(model.app)}, {"callbacks": [collector := RunCollectorCallbackHandler()]}
    )
    (span,) = collector.traced_runs
    assert span.name == "flopsmith.accelerate"
    for name in ("optimize_region", "flopsmith", "baseline", "sandbox.check"):
        span = next(child for child in span.child_runs if child.name == name)


def test_an_agent_writes_the_kernels_through_mcp(model):
    tools = ModelTools(Settings(sandbox="process"), ToyJudges(), CallQueue(), lambda: None)

    def call(**arguments):
        return asyncio.run(tools.accelerate(AsyncMock(), **arguments))

    waiting = call(app=str(model.app), max_regions=1, rounds=1)
    (prompt,) = waiting.waiting_for
    with pytest.raises(ToolError, match="Block-001"):
        call(resume=waiting.folder, replies={"Head-001": "?"})
    done = call(resume=waiting.folder, replies={prompt: rewrite(4, "step: 2")})
    assert (done.status, done.module, done.speed.speedup) == ("done", "fast.py", 2)
