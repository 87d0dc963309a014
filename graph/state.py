"""What passes between the nodes. Only plain JSON, since all of it is checkpointed.

Attempts live in the run folder, so a checkpoint stays small however long the run.
"""

from typing import Annotated, Any, NotRequired

from langgraph.channels import EphemeralValue

# Before Python 3.12, pydantic makes a schema only from this one, and LangGraph's server needs it.
from typing_extensions import TypedDict

from flopsmith.agents.attempt import Agent

Update = dict[str, Any]
"""What a node changes in the state."""


_Shape = str | dict[str, int | float | str]


class Input(TypedDict):
    """The optional keys last for one step, or a thread's next task would inherit them."""

    task: str
    example: NotRequired[Annotated[str | None, EphemeralValue]]
    shape: NotRequired[Annotated[_Shape | list[_Shape] | None, EphemeralValue]]
    mode: NotRequired[Annotated[str | None, EphemeralValue]]
    hint: NotRequired[Annotated[str | list[str] | None, EphemeralValue]]


class Output(TypedDict):
    result: dict[str, Any]


class Branch(TypedDict):
    """One attempt on its way through a round."""

    folder: str
    agent: Agent
    id: int
    round: int
    parent: int
    answers: int | None
    """The attempt whose feedback it gets."""
    repairs: int
    technique: str | None
    hints: NotRequired[list[str]]
    source: NotRequired[str | None]
    summary: NotRequired[str]
    refusal: NotRequired[str]
    """Why the edit gave no `source`."""
    verdict: NotRequired[dict[str, Any]]
    terms: NotRequired[str]
    """The card, versions and time limit under which the verdict holds."""


def _latest(_: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return new


class State(Input, Output, total=False):
    folder: str
    branches: list[Branch]
    """Of the next round. Empty when the run stops."""
    stopped: str | None
    translating: bool
    """The Triton kernel is final, and the rounds are now the translator's."""
    attempt: Annotated[dict[str, Any], _latest]
    """The last one to be reviewed, for those who stream the updates."""
    finalist: dict[str, str] | None
    """The best kernel after the closing parameter search: `source` and `summary`."""
