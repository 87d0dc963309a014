import asyncio
import json
import operator
import runpy
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest
from langchain_core.language_models import FakeListChatModel
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import BaseModel

import flopsmith
from examples import parent_agent
from tests.embedding.conftest import QUICK
from tests.embedding.stand_ins import TASK, answer, fake_model
from tests.support.machine import ROOT
from tests.support.model_server import ModelServer, calls
from tests.support.toy_judge import toy_optimize


def speedup(output):
    return output["result"]["best"]["verdict"]["speed"]["speedup"]


def chunks_of(graph, way, **options):
    async def collect():
        return [chunk async for chunk in graph.astream(TASK, **options)]

    return list(graph.stream(TASK, **options)) if way == "stream" else asyncio.run(collect())


@pytest.mark.parametrize("way", ["invoke", "ainvoke"])
def test_a_parent_gets_the_result(build, parent_of, leftovers, tmp_path, way):
    parent = parent_of(build(fake_model(), out="run"))
    output = parent.invoke(TASK) if way == "invoke" else asyncio.run(parent.ainvoke(TASK))
    assert speedup(output) == 2
    assert output["result"] == json.loads((tmp_path / "run" / "result.json").read_text())
    assert not leftovers()


@pytest.mark.parametrize("way", ["stream", "astream"])
def test_progress_reaches_the_parents_stream(build, parent_of, way):
    parent = parent_of(build(fake_model()))
    chunks = chunks_of(parent, way, stream_mode="custom", subgraphs=True)
    events = [event["event"] for _, event in chunks]
    milestones = ["started", "baseline", "attempt", "promoted", "finished"]
    assert [event for event in events if event in milestones] == milestones
    assert all(path[0].startswith("speed_up:") for path, _ in chunks)
    assert json.loads(json.dumps(chunks[-1][1]))["basis"] == "estimated"


@pytest.mark.parametrize("way", ["stream", "astream"])
def test_a_parent_that_streams_messages_gets_whole_counted_replies(build, parent_of, way):
    with ModelServer([calls(("profile", {})), answer()]) as server:
        parent = parent_of(build("some-model", base_url=server.url))
        chunks = chunks_of(parent, way, stream_mode=["messages", "values"], subgraphs=True)
    assert [request["stream"] for request in server.requests] == [True, True]
    assert answer() in "".join(data[0].text for _, mode, data in chunks if mode == "messages")
    assert speedup(chunks[-1][2]) == 2
    assert chunks[-1][2]["result"]["usage"]["input_tokens"] == 200


def test_a_parents_own_keys_and_context_are_left_alone(build, parent_of):
    class Crowded(MessagesState):
        task: str
        result: dict
        folder: str
        stopped: bool
        attempt: int
        finalist: str
        branches: Annotated[list[str], operator.add]
        attempts: Annotated[list[str], operator.add]

    @dataclass
    class Context:
        model: str

    own = {"folder": "inbox", "stopped": False, "attempt": 7, "finalist": "Ada"}
    own |= {"branches": ["main"], "attempts": ["one"]}
    parent = parent_of(build(fake_model()), state=Crowded, context_schema=Context)
    output = parent.invoke(TASK | own | {"messages": ["hello"]}, context=Context("theirs"))
    assert {name: output[name] for name in own} == own
    assert len(output["messages"]) == 1
    assert speedup(output) == 2


def test_a_parents_state_may_be_a_pydantic_model(build, parent_of):
    class Modelled(BaseModel):
        task: str
        result: dict = {}

    assert speedup(parent_of(build(fake_model()), state=Modelled).invoke(TASK)) == 2


def test_a_parents_step_limit_does_not_end_our_rounds(build, parent_of):
    parent = parent_of(build(fake_model("broken", "same", "faster"), rounds=3))
    output = parent.invoke(TASK, {"recursion_limit": 5})
    assert [attempt["route"] for attempt in output["result"]["attempts"]] == [
        "failed",
        "slow",
        "good",
    ]


@pytest.mark.parametrize("call", ["graph", "optimize"])
def test_a_parents_node_may_call_us_itself(build, judges, leftovers, call):
    class Theirs(TypedDict):
        task: int
        gain: float

    def speed_up(_):
        model = FakeListChatModel(responses=[answer()])
        if call == "graph":
            return {"gain": speedup(build(model).invoke(TASK))}
        return {
            "gain": speedup({"result": toy_optimize(TASK["task"], model, judges.new(), **QUICK)})
        }

    parent = StateGraph(Theirs).add_node(speed_up).add_edge(START, "speed_up").compile()
    assert parent.invoke({"task": 5}) == {"task": 5, "gain": 2}
    assert not leftovers()


@pytest.mark.parametrize("given", [{"task": None}, {"task": 5}, {"other": 1}, {"task": "nope"}])
def test_bad_input_is_refused_in_the_stream_too(build, tmp_path, given):
    chunks = build(fake_model()).stream(given, stream_mode="custom")
    event = next(chunks)
    with pytest.raises(flopsmith.UsageError, match="task") as refusal:
        next(chunks)
    assert event == {"event": "error", "message": str(refusal.value)}
    assert not list(tmp_path.iterdir())


def test_building_starts_nothing_and_writes_nothing(build, judges, tmp_path):
    graph = build(fake_model(), out="run")
    assert graph.get_input_jsonschema()["required"] == ["task"]
    assert list(graph.get_output_jsonschema()["properties"]) == ["result"]
    assert not judges.all
    assert not list(tmp_path.iterdir())


def test_the_drawing_shows_the_three_routes(build, parent_of):
    graph = build("builtin")
    routes = {edge.data: edge.target for edge in graph.get_graph().edges if edge.source == "judge"}
    assert routes == {"failed": "diagnose", "slow": "find_bottleneck", "good": "push_further"}
    assert "speed_up:push_further" in parent_of(graph).get_graph(xray=True).nodes


def test_the_example_works_through_its_backlog(build, leftovers, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(flopsmith, "build_graph", build)
    parent_agent.main([TASK["task"], "softmax"], model=fake_model(), **QUICK)
    printed = capsys.readouterr()
    lines = [line.split(", in ") for line in printed.out.splitlines()]
    assert [gain for gain, _ in lines] == ["relu: 2.00x (estimated)", "softmax: 2.00x (estimated)"]
    assert all("'faster'" in (tmp_path / file).read_text() for _, file in lines)
    assert "attempt 1" in printed.err
    assert not leftovers()


def test_the_dev_servers_graph_keeps_its_runs_out_of_the_project(build, tmp_path, monkeypatch):
    monkeypatch.setattr(flopsmith, "build_graph", build)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    file, name = json.loads((ROOT / "langgraph.json").read_text())["graphs"]["flopsmith"].split(":")
    assert runpy.run_path(str(ROOT / file))[name].invoke(TASK)["result"]["status"] == "done"
    assert [path.name for path in tmp_path.iterdir()] == ["state"]
