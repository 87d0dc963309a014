"""The graph: its nodes and edges."""

from functools import cache
from typing import Any, Literal

from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Send

from flopsmith.graph.invocation import InInvocation, NodeFunction
from flopsmith.graph.nodes import attempt, rounds
from flopsmith.graph.state import Input, Output, State
from flopsmith.store.events import GRAPH_NAME
from flopsmith.store.settings import MAX_ROUNDS, MAX_WIDTH

Graph = CompiledStateGraph[State, None, Input, Output]

_STEPS_A_ROUND = 5
_SPARE_THREADS = 8
"""LangGraph saves checkpoints and feeds streams from the pool that runs the branches."""


@cache
def wire() -> Graph:
    """The same for all runs: its nodes get theirs from an `Invocation` among the callbacks."""
    graph = StateGraph(State, input_schema=Input, output_schema=Output)

    def add(name: str, node: NodeFunction, destinations: Any = None, defer: bool = False) -> None:
        graph.add_node(name, InInvocation(node), destinations=destinations, defer=defer)

    routes = {node: route for route, node in attempt.NODE_OF_ROUTE.items()}
    add("baseline", rounds.baseline)
    add("optimize", attempt.optimize, {"tune": "", "settle": "nothing found"})
    add("tune", attempt.tune, ("judge",))
    add("judge", attempt.judge, routes)
    for route_node in routes:
        add(route_node, attempt.give_feedback)
        graph.add_edge(route_node, "settle")
    add("settle", rounds.settle, defer=True)
    add("polish", rounds.polish)
    add("confirm", rounds.confirm)
    add("translate", attempt.translate, {"judge": "", "settle": "out of time"})
    add("deliver", rounds.deliver)

    graph.add_edge(START, "baseline")
    graph.add_conditional_edges("baseline", _next_round, ["optimize", "polish"])
    graph.add_conditional_edges(
        "settle", _next_round, ["optimize", "polish", "translate", "deliver"]
    )
    graph.add_edge("polish", "confirm")
    graph.add_conditional_edges("confirm", _after_confirm, ["translate", "deliver", END])
    graph.add_edge("deliver", END)
    compiled = graph.compile(name=GRAPH_NAME)
    # The run's own settings limit it, never LangGraph's defaults.
    return compiled.with_config(
        recursion_limit=2 * _STEPS_A_ROUND * (MAX_ROUNDS + 2),
        max_concurrency=MAX_WIDTH + _SPARE_THREADS,
    )


def _next_round(state: State) -> list[Send] | Literal["polish", "deliver"]:
    if state["translating"]:
        return [Send("translate", branch) for branch in state["branches"]] or "deliver"
    return [Send("optimize", branch) for branch in state["branches"]] or "polish"


def _after_confirm(state: State) -> list[Send] | str:
    return _next_round(state) if state["translating"] else END
