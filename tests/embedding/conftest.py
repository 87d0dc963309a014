from types import SimpleNamespace

import pytest
from langgraph.graph import START, StateGraph

from tests.embedding.stand_ins import QuickJudge, is_locked
from tests.support.toy_judge import ToyJudges, toy_graph

QUICK = {"rounds": 1, "tune": False, "evaluator": "builtin", "sandbox": "process"}


@pytest.fixture
def judges(monkeypatch, tmp_path, no_waits):
    """Every judge that a run has opened, and `new` for an invocation. Runs go to `tmp_path`."""
    started = SimpleNamespace(all=[], on_start=lambda: None)

    def on_open(judge):
        started.on_start()
        started.all.append(judge)

    started.new = lambda: ToyJudges(QuickJudge, on_open)
    monkeypatch.chdir(tmp_path)
    return started


@pytest.fixture
def leftovers(judges, tmp_path):
    """The judges that still run, and the run folders that are still locked."""

    def find():
        assert judges.all
        folders = [manifest.parent for manifest in tmp_path.rglob("run.json")]
        return [
            *(judge for judge in judges.all if not judge.is_closed),
            *filter(is_locked, folders),
        ]

    return find


@pytest.fixture
def build(judges):
    return lambda model=None, **settings: toy_graph(model, judges.new, **QUICK | settings)


@pytest.fixture
def parent_of():
    def parent(graph, checkpointer=None, state=dict, **schemas):
        outer = StateGraph(state, **schemas)
        outer.add_node("speed_up", graph)
        outer.add_edge(START, "speed_up")
        return outer.compile(checkpointer, name="parent")

    return parent
