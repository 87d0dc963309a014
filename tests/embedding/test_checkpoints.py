import asyncio
from copy import copy

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.types import Command

import flopsmith
from tests.embedding.stand_ins import TASK, CallingModel, answer, fake_model

THREAD = {"configurable": {"thread_id": "one"}}


@pytest.fixture(
    params=[
        "memory",
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("sqlite", "async sqlite")),
    ]
)
def call(request, parent_of, tmp_path):
    """Calls a new parent around the graph, as a new process would: only the saver's data stays."""
    memory, file = InMemorySaver(), str(tmp_path / "parent.sqlite")

    async def awaited(graph, entry):
        async with AsyncSqliteSaver.from_conn_string(file) as saver:
            return await parent_of(graph, saver).ainvoke(entry, THREAD)

    def called(graph, entry):
        entry = copy(entry)  # LangGraph writes interrupts into it.
        if request.param == "memory":
            return parent_of(graph, memory).invoke(entry, THREAD)
        if request.param == "sqlite":
            with SqliteSaver.from_conn_string(file) as saver:
                return parent_of(graph, saver).invoke(entry, THREAD)
        return asyncio.run(awaited(graph, entry))

    return called


def routes(output):
    return [attempt["route"] for attempt in output["result"]["attempts"]]


@pytest.mark.parametrize("out", [None, "run"])
def test_manual_interrupts_the_parent_and_takes_its_reply(build, call, leftovers, out):
    entry = TASK
    for word in ("broken", "faster"):
        (waiting,) = call(build("manual", rounds=2, out=out), entry)["__interrupt__"]
        assert "relu_kernel" in waiting.value["prompt"]
        assert not leftovers()
        entry = Command(resume=answer(word))
    assert routes(call(build("manual", rounds=2, out=out), entry)) == ["failed", "good"]
    assert not leftovers()


def test_each_branch_of_a_wide_round_is_answered_by_its_id(build, call):
    graph = build("manual", width=2)
    waiting = sorted(call(graph, TASK)["__interrupt__"], key=lambda pause: pause.value["file"])
    replies = {waiting[0].id: answer("broken"), waiting[1].id: answer()}
    assert routes(call(graph, Command(resume=replies))) == ["failed", "good"]


def test_a_failed_run_goes_on_without_asking_again(build, call, leftovers):
    replies = [answer("same"), flopsmith.EnvironmentFault("the key has expired"), answer()]

    def reply():
        if isinstance(replies[0], Exception):
            raise replies.pop(0)
        return replies.pop(0)

    with pytest.raises(flopsmith.EnvironmentFault, match="expired"):
        call(build(CallingModel(reply=reply), rounds=2), TASK)
    assert not leftovers()
    assert routes(call(build(CallingModel(reply=reply), rounds=2), None)) == ["slow", "good"]


def test_a_moved_folder_is_found_through_out(build, call, tmp_path):
    call(build("manual", out="here"), TASK)
    (tmp_path / "here").rename(tmp_path / "there")
    assert routes(call(build("manual", out="there"), Command(resume=answer()))) == ["good"]
    assert not (tmp_path / "here").exists()


def test_a_thread_used_twice_holds_two_runs(build, call, tmp_path):
    graph = build(fake_model("faster", "broken"), out="run")
    first, second = call(graph, TASK), call(graph, {"task": "softmax"})
    assert (routes(first), routes(second)) == (["good"], ["failed"])
    assert "'faster'" in (tmp_path / "run" / "best.py").read_text()
    assert "softmax" in (tmp_path / "run" / second["result"]["run"] / "best.py").read_text()


def test_a_later_run_is_resumed_in_its_own_folder(build, call):
    graph = build("manual", out="run")
    for entry in (TASK, Command(resume=answer("broken")), TASK):
        call(graph, entry)
    assert routes(call(build("manual", out="run"), Command(resume=answer()))) == ["good"]


def test_a_waiting_run_does_not_show_the_result_of_the_one_before(build):
    graph = build("manual").copy({"checkpointer": InMemorySaver()})
    graph.invoke(TASK, THREAD)
    assert routes(graph.invoke(Command(resume=answer()), THREAD)) == ["good"]
    assert not graph.invoke(TASK, THREAD)["result"]


def test_a_new_graph_refuses_an_out_that_holds_another_run(build, tmp_path):
    build(fake_model(), out="run").invoke(TASK)
    with pytest.raises(flopsmith.UsageError, match="another run"):
        build(fake_model("same"), out="run").invoke(TASK)
    assert "'faster'" in (tmp_path / "run" / "best.py").read_text()
