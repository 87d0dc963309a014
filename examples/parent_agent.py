"""A parent agent that hands a backlog of tasks to flopsmith, one at a time.

python examples/parent_agent.py softmax swiglu
"""

import operator
import sys
from typing import Annotated, Any, Literal, TypedDict

from langgraph.graph import START, StateGraph
from langgraph.graph.state import CompiledStateGraph

import flopsmith


class State(TypedDict, total=False):
    backlog: list[str]
    report: Annotated[list[str], operator.add]
    task: str  # flopsmith reads this key,
    result: dict[str, Any]  # and writes this one.


def pick(state: State) -> State:
    task, *rest = state["backlog"]
    return {"task": task, "backlog": rest}


def review(state: State) -> State:
    result = state["result"]
    best = result["best"]
    speed = best["verdict"]["speed"]
    gain = f"{speed['speedup']:.2f}x ({speed['basis']})" if speed else "not timed"
    return {"report": [f"{result['task']}: {gain}, in runs/{result['run']}/{best['file']}"]}


def what_next(state: State) -> Literal["pick", "__end__"]:
    return "pick" if state["backlog"] else "__end__"


def build_agent(**settings: Any) -> CompiledStateGraph[State]:
    agent = StateGraph(State)
    agent.add_node(pick)
    agent.add_node("speed_up", flopsmith.build_graph(**settings))
    agent.add_node(review)
    agent.add_conditional_edges(START, what_next)
    agent.add_edge("pick", "speed_up")
    agent.add_edge("speed_up", "review")
    agent.add_conditional_edges("review", what_next)
    return agent.compile()


def main(tasks: list[str], **settings: Any) -> None:
    chunks = build_agent(**settings).stream(
        {"backlog": tasks}, stream_mode=["custom", "updates"], subgraphs=True, version="v2"
    )
    for chunk in chunks:
        if chunk["type"] == "custom" and chunk["data"]["event"] == "working":
            print(chunk["data"]["text"], file=sys.stderr)
        elif chunk["type"] == "updates" and "review" in chunk["data"]:
            print(*chunk["data"]["review"]["report"])


if __name__ == "__main__":
    main(sys.argv[1:], rounds=2)
