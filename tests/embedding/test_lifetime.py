"""Several runs at once, and runs that do not reach their end."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver

import flopsmith
from flopsmith.graph.invocation import wait_until_left
from tests.embedding.stand_ins import PATIENCE, TASK, CallingModel, answer, fake_model

THREAD = {"configurable": {"thread_id": "one"}}


class Gate:
    """Holds a thread until the test lets it through."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def pass_through(self):
        self.reached.set()
        assert self.opened.wait(PATIENCE)


@pytest.mark.parametrize(("graphs", "out"), [(1, None), (1, "run"), (2, None)])
@pytest.mark.parametrize("way", ["threads", "asyncio"])
def test_two_runs_at_once(build, parent_of, leftovers, way, graphs, out):
    both = threading.Barrier(2, timeout=PATIENCE)
    model = CallingModel(reply=lambda: (both.wait(), answer())[1])
    parents = [parent_of(build(model, out=out)) for _ in range(graphs)]
    calls = [(parents[0], TASK), (parents[-1], {"task": "softmax"})]

    async def gathered():
        return await asyncio.gather(*(parent.ainvoke(entry) for parent, entry in calls))

    with ThreadPoolExecutor() as pool:
        if way == "threads":
            outputs = list(pool.map(lambda call: call[0].invoke(call[1]), calls))
        else:
            outputs = asyncio.run(gathered())
    results = [output["result"] for output in outputs]
    assert [(result["task"], len(result["attempts"])) for result in results] == [
        ("relu", 1),
        ("softmax", 1),
    ]
    assert results[0]["run"] != results[1]["run"]
    assert not leftovers()


def test_a_run_that_is_opening_holds_up_no_other(build, judges):
    graph, gate = build(fake_model()), Gate()
    judges.on_start = gate.pass_through
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(graph.invoke, TASK)
        assert gate.reached.wait(PATIENCE)
        judges.on_start = lambda: None
        assert graph.invoke(TASK)["result"]["status"] == "done"
        assert not slow.done()
        gate.opened.set()
    assert slow.result()["result"]["status"] == "done"


@pytest.mark.parametrize("inside_parent", [False, True])
def test_an_abandoned_stream_leaves_nothing(build, parent_of, leftovers, inside_parent):
    gate = Gate()
    graph = build(CallingModel(reply=lambda: (gate.pass_through(), answer())[1]))
    outer = parent_of(graph) if inside_parent else graph
    for _ in outer.stream(TASK, stream_mode="updates", subgraphs=True):
        assert leftovers()
        gate.opened.set()
        break
    assert not leftovers()


@pytest.mark.parametrize("inside_parent", [False, True])
def test_an_abandoned_async_stream_leaves_nothing(
    build, parent_of, leftovers, inside_parent, tmp_path
):
    gate = Gate()
    graph = build(CallingModel(reply=lambda: (gate.pass_through(), answer())[1]))
    outer = parent_of(graph) if inside_parent else graph

    async def walk_away():
        async for _ in outer.astream(TASK, stream_mode="updates", subgraphs=True):
            assert leftovers()
            break
        gate.opened.set()

    asyncio.run(walk_away())
    # A node that was under way has a thread of its own, for which the loop does not wait.
    wait_until_left(next(tmp_path.glob("runs/*")))
    assert not leftovers()


def test_a_breakpoint_leaves_nothing(build, leftovers):
    graph = build(fake_model()).copy({"checkpointer": InMemorySaver()})
    graph.invoke(TASK, THREAD, interrupt_before=["judge"])
    assert not leftovers()
    assert graph.invoke(None, THREAD)["result"]["status"] == "done"


def test_a_failing_checkpointer_leaves_nothing(build, parent_of, leftovers):
    class FullSaver(InMemorySaver):
        def put(self, config, checkpoint, metadata, new_versions):
            if config["configurable"]["checkpoint_ns"] and metadata["step"] > 0:
                raise OSError("no room")
            return super().put(config, checkpoint, metadata, new_versions)

    with pytest.raises(OSError, match="no room"):
        parent_of(build(fake_model()), FullSaver()).invoke(TASK, THREAD, durability="sync")
    assert not leftovers()


def test_a_run_that_cannot_open_frees_its_out(build, judges, leftovers, tmp_path):
    def no_engine():
        raise flopsmith.EnvironmentFault("no engine")

    graph, judges.on_start = build(fake_model(), out="run"), no_engine
    with pytest.raises(flopsmith.EnvironmentFault, match="no engine"):
        graph.invoke(TASK)
    judges.on_start = lambda: None
    assert graph.invoke(TASK)["result"]["run"] == "run"
    assert not leftovers()


@pytest.fixture
def cancelled(build, parent_of):
    """A parent, and a way to cancel it while its model thinks of calling a tool."""
    gate, asked = Gate(), []

    def reply():
        asked.append(True)
        if len(asked) > 1:
            return answer()
        gate.pass_through()
        return AIMessage("", tool_calls=[{"name": "profile", "args": {}, "id": "1"}])

    parent = parent_of(build(CallingModel(reply=reply)), InMemorySaver())

    async def cancel():
        call = asyncio.create_task(parent.ainvoke(TASK, THREAD))
        assert await asyncio.to_thread(gate.reached.wait, PATIENCE)
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call

    return parent, cancel, gate, asked


def test_a_cancelled_run_asks_nothing_more_and_leaves_nothing(cancelled, leftovers, tmp_path):
    _, cancel, gate, asked = cancelled

    async def main():
        await cancel()
        gate.opened.set()

    asyncio.run(main())
    wait_until_left(next(tmp_path.glob("runs/*")))
    assert len(asked) == 1
    assert not leftovers()


def test_a_cancelled_run_can_be_resumed_at_once_and_keeps_its_last_reply(cancelled, leftovers):
    parent, cancel, gate, asked = cancelled

    async def main():
        await cancel()
        asyncio.get_running_loop().call_later(0.3, gate.opened.set)
        return await parent.ainvoke(None, THREAD)

    assert asyncio.run(main())["result"]["best"]["attempt"] == 1
    assert len(asked) == 2
    assert not leftovers()


def test_a_run_that_is_cancelled_while_its_judge_opens_can_be_resumed_at_once(
    build, parent_of, judges, leftovers, tmp_path
):
    parent, gate = parent_of(build(fake_model(), out="run"), InMemorySaver()), Gate()
    judges.on_start = gate.pass_through

    async def main():
        call = asyncio.create_task(parent.ainvoke(TASK, THREAD))
        assert await asyncio.to_thread(gate.reached.wait, PATIENCE)
        call.cancel()
        await asyncio.wait([call])
        asyncio.get_running_loop().call_later(0.1, gate.opened.set)
        return await parent.ainvoke(None, THREAD)

    assert asyncio.run(main())["result"]["run"] == "run"
    assert (leftovers(), len(list(tmp_path.rglob("run.json")))) == ([], 1)
