from typing import TypedDict

import pytest
from langchain_core.runnables import RunnableLambda
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langgraph.graph import START, StateGraph

from flopsmith.agents.draft import MAX_TOOL_CALLS
from flopsmith.agents.optimizer import Brief, propose
from tests.support.model_server import block, calls, cut_off, http_error, prompt_of
from tests.support.scripted_judge import KERNEL, ScriptedJudge, failed

BRIEF = Brief(source=KERNEL)
ADD = block("x * 2.0", "x + x")
NOTE = block("import torch", "# A note.\nimport torch")
ADDED = KERNEL.replace("x * 2.0", "x + x")
BOTH = f"# A note.\n{ADDED}"
CHECK = ("check", {})


def applying(diff):
    return ("apply_diff", {"diff": diff})


def tool_results(request):
    return [message["content"] for message in request["messages"] if message["role"] == "tool"]


def test_an_answer_with_blocks_is_the_attempt_in_one_call(serve):
    server, model = serve(f"<think>Let me see.</think>**Add instead of multiplying.**\n{ADD}")
    judge = ScriptedJudge()
    proposal = propose(model, judge, BRIEF)
    assert (proposal.source, proposal.summary) == (ADDED, "Add instead of multiplying.")
    assert (len(server.requests), judge.checked) == (1, [])
    offered = [tool["function"]["name"] for tool in server.requests[0]["tools"]]
    assert offered == ["apply_diff", "check", "profile"]


@pytest.mark.parametrize(
    ("reply", "named"),
    [
        (block("x * 3.0 + y", "x"), "nearest real lines"),
        ("Use larger blocks.", "SEARCH"),
        (cut_off(ADD), "cut off"),
        (calls(applying(ADD), CHECK, finish_reason="length"), "cut off"),
    ],
)
def test_a_refused_edit_is_a_failure_without_another_call(serve, reply, named):
    server, model = serve(reply)
    judge = ScriptedJudge()
    proposal = propose(model, judge, BRIEF)
    assert (proposal.source, proposal.failure.kind) == (None, "edit")
    assert named in proposal.failure.message
    assert (len(server.requests), judge.checked) == (1, [])


def test_tools_work_on_the_draft(serve):
    server, model = serve(calls(applying(ADD)), calls(CHECK, CHECK, ("profile", {})), "All done.")
    judge = ScriptedJudge(lambda _: failed("runtime", "NameError: q is not defined", 10))
    proposal = propose(model, judge, BRIEF)
    assert (proposal.source, judge.checked, judge.profiled) == (ADDED, [ADDED], [ADDED])
    assert "line 10: `tl.store(y_ptr + offs, x + x" in tool_results(server.requests[-1])[1]


@pytest.mark.parametrize(
    "final", [ADD, NOTE + ADD, f"```python\n{BOTH}```"], ids=["new", "repeated and new", "whole"]
)
def test_the_final_answer_adds_to_the_draft(serve, final):
    _, model = serve(calls(applying(NOTE)), final)
    assert propose(model, ScriptedJudge(), BRIEF).source == BOTH


@pytest.mark.parametrize(
    "final",
    [
        NOTE + ADD,
        ADD,
        ADD + block("import torch\nimport triton", "# A note.\nimport torch\nimport triton"),
        f"```python\n{BOTH}```",
        "So:\n```\nx + x\n```",
    ],
    ids=["all", "one", "reworded", "whole", "fragment"],
)
def test_restating_the_draft_changes_nothing(serve, final):
    _, model = serve(calls(applying(NOTE), applying(ADD)), final)
    assert propose(model, ScriptedJudge(), BRIEF).source == BOTH


@pytest.mark.parametrize(("checks", "source"), [([CHECK], ADDED), ([], None)])
def test_only_a_checked_draft_outlives_a_cut_off_answer(serve, checks, source):
    _, model = serve(calls(applying(ADD), *checks), cut_off(NOTE))
    assert propose(model, ScriptedJudge(), BRIEF).source == source


@pytest.mark.parametrize("at_once", [1, 3, 50])
def test_a_model_that_never_stops_is_bounded_and_every_call_is_answered(serve, at_once):
    server, model = serve(calls(applying(ADD)), calls(*[("profile", {})] * at_once))
    judge = ScriptedJudge()
    assert propose(model, judge, BRIEF).source == ADDED
    assert len(judge.profiled) == MAX_TOOL_CALLS - 1
    assert len(server.requests) <= MAX_TOOL_CALLS + 1
    messages = server.requests[-1]["messages"]
    asked = [call["id"] for message in messages for call in message.get("tool_calls", [])]
    assert asked == [message["tool_call_id"] for message in messages if message["role"] == "tool"]


def test_bad_tool_calls_are_explained_to_the_model(serve):
    bad = calls(("shell", {}), ("apply_diff", {"diff": 3}), applying("?"), ("apply_diff", "{oops"))
    server, model = serve(bad, ADD)
    assert propose(model, ScriptedJudge(), BRIEF).source == ADDED
    openings = [result.split()[0] for result in tool_results(server.requests[-1])]
    assert openings == ["There", "Bad", "Refused.", "Bad"]


def test_tools_refused_midway_leave_a_plain_history(serve):
    server, model = serve(calls(applying(ADD)), http_error(400, "role tool is unknown"), NOTE)
    assert propose(model, ScriptedJudge(), BRIEF).source == BOTH
    assert tool_results(server.requests[-1]) == []
    assert "Applied." in prompt_of(server.requests[-1])


def test_tool_calls_show_in_a_trace(serve):
    _, model = serve(calls(applying(ADD), CHECK), "All done.")
    collector = RunCollectorCallbackHandler()
    node = RunnableLambda(lambda brief: propose(model, ScriptedJudge(), brief))
    node.invoke(BRIEF, {"callbacks": [collector]})
    steps = [run.name for run in collector.traced_runs[0].child_runs]
    assert steps == ["ChatOpenAI", "apply_diff", "check", "ChatOpenAI"]


def test_a_parent_graph_may_stream_our_calls(serve):
    class State(TypedDict):
        proposals: list

    server, model = serve(calls(applying(ADD)), NOTE, cut_off(ADD))
    graph = StateGraph(State).add_edge(START, "twice")
    graph.add_node(
        "twice", lambda _: {"proposals": [propose(model, ScriptedJudge(), BRIEF) for _ in "12"]}
    )
    events = graph.compile().stream({"proposals": []}, stream_mode=["messages", "values"])
    whole, cut = [value for mode, value in events if mode == "values"][-1]["proposals"]
    assert all(request["stream"] for request in server.requests)
    assert (whole.source, cut.source) == (BOTH, None)
