"""One graph, and an example, shapes and hints that differ from call to call."""

import operator
from typing import Annotated, TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

import flopsmith
from tests.embedding.stand_ins import START, TASK, answer, fake_model


@pytest.fixture
def asked(monkeypatch):
    """The example and shapes with which each task was read."""
    from flopsmith.formats.registry import read_task

    seen = []

    def read(task, example, shapes, mode, max_memory, objective):
        seen.append((example and str(example), shapes))
        return read_task(task)

    monkeypatch.setattr("flopsmith.graph.embedded.read_task", read)
    return seen


def hints_of(output):
    return [attempt["hints"] for attempt in output["result"]["attempts"]]


def test_the_input_replaces_the_graphs_shapes_and_adds_to_its_hints(build, asked):
    graph = build(fake_model(), shape="n=8", hint="always")
    first = graph.invoke(TASK | {"example": "a.py", "shape": ["n=1", {"n": 2}], "hint": "now"})
    second = graph.invoke(TASK | {"example": None, "shape": None, "hint": None})
    assert asked == [("a.py", [{"n": 1}, {"n": 2}]), (None, [{"n": 8}])]
    assert (hints_of(first), hints_of(second)) == ([["always", "now"]], [["always"]])


@pytest.mark.parametrize("first_task", [TASK["task"], "no such task"])
def test_a_threads_next_task_inherits_nothing(build, asked, first_task):
    graph = build(fake_model()).copy({"checkpointer": InMemorySaver()})
    config = {"configurable": {"thread_id": "1"}}
    try:
        graph.invoke({"task": first_task, "example": "a.py", "shape": "n=1", "hint": "x"}, config)
    except flopsmith.UsageError:
        assert first_task == "no such task"
    assert hints_of(graph.invoke(TASK, config)) == [[]]
    assert asked == [("a.py", [{"n": 1}]), (None, [])]


def test_a_parents_hints_outlive_an_interrupt_and_are_not_written_back(build, parent_of):
    class Parent(TypedDict):
        task: str
        hint: Annotated[list[str], operator.add]
        result: dict

    parent = parent_of(build("manual", rounds=2), InMemorySaver(), Parent)
    config = {"configurable": {"thread_id": "1"}}
    parent.invoke(TASK | {"hint": ["no atomics"]}, config)
    second = parent.invoke(Command(resume=answer("same")), config)
    assert "- no atomics" in second["__interrupt__"][0].value["prompt"]
    output = parent.invoke(Command(resume=answer()), config)
    assert (hints_of(output), output["hint"]) == ([["no atomics"]] * 2, ["no atomics"])


@pytest.mark.parametrize("bad", [{"shape": "rows"}, {"hint": 3}, {"example": 3}])
def test_a_bad_value_is_named(build, bad, tmp_path):
    with pytest.raises(flopsmith.UsageError, match=f"--{next(iter(bad))} is"):
        build(fake_model()).invoke(TASK | bad)
    assert not (tmp_path / "runs").exists()


def test_the_schema_offers_them_and_requires_only_the_task(build):
    schema = build("builtin").get_input_jsonschema()
    assert list(schema["properties"]) == ["task", "example", "shape", "mode", "hint"]
    assert schema["required"] == ["task"]


def test_a_kernel_may_be_given_as_source(build):
    result = build("builtin", kernel=f"{START}WORD = 'faster'\n").invoke(TASK)["result"]
    assert result["best"]["attempt"] == 1


def test_export_stays_a_function_once_its_package_is_loaded(tmp_path):
    for _ in range(2):
        with pytest.raises(flopsmith.UsageError, match="not a run folder"):
            flopsmith.export(tmp_path)
    with pytest.raises(flopsmith.UsageError, match="no setting 'rounds'"):
        flopsmith.export(tmp_path, rounds=2)
