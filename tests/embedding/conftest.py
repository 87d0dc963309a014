from types import SimpleNamespace

import pytest
from langgraph.graph import START, StateGraph

import flopsmith
from flopsmith.graph import context
from tests.embedding.stand_ins import QuickJudge, is_locked

QUICK = {"rounds": 1, "tune": False, "evaluator": "builtin", "sandbox": "process"}


@pytest.fixture
def judges(monkeypatch, tmp_path):
    """Every judge that a run has started. Runs go to `tmp_path`."""
    started = SimpleNamespace(all=[], on_start=lambda: None)

    def start(*arguments):
        started.on_start()
        started.all.append(judge := QuickJudge(*arguments))
        return judge

    monkeypatch.setattr(context, "SandboxedJudge", SimpleNamespace(alone=start))
    monkeypatch.chdir(tmp_path)
    return started


@pytest.fixture
def leftovers(judges, tmp_path):
    """The judges that still run, and the run folders that are still locked."""

    def find():
        assert judges.all
        folders = [manifest.parent for manifest in tmp_path.rglob("run.json")]
        return [each for each in judges.all if each.is_running] + list(filter(is_locked, folders))

    return find


@pytest.fixture
def build(judges):
    return lambda model, **settings: flopsmith.build_graph(model, **QUICK | settings)


@pytest.fixture
def parent_of():
    def parent(graph, checkpointer=None, state=dict, **schemas):
        outer = StateGraph(state, **schemas)
        outer.add_node("speed_up", graph)
        outer.add_edge(START, "speed_up")
        return outer.compile(checkpointer, name="parent")

    return parent
