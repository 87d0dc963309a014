"""What the agents and the graph hand to one another."""

from collections.abc import Sequence
from itertools import groupby
from typing import Literal

from pydantic import BaseModel

from flopsmith.judge.verdict import Verdict
from flopsmith.profiler.profile import Bottleneck
from flopsmith.protocol.failures import Failure

Agent = Literal["optimizer", "translator"]
Route = Literal["failed", "slow", "good"]
Rating = Literal["Excellent", "Good", "Fair", "Poor"]

GOOD_SPEEDUP = 1.3
TUNING_MARK = " [tuned: "
"""In a summary, it parts the author's words from what the tuner changed."""


class Usage(BaseModel):
    input_tokens: int = 0
    output_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
        )


class Proposal(BaseModel):
    """An optimizer's answer: a new kernel, or the reason why its edit was refused."""

    source: str | None
    failure: Failure | None = None
    summary: str
    """One line on what was changed."""


class Review(BaseModel):
    """The evaluator's answer."""

    feedback: str
    rating: Rating | None = None
    advised: Bottleneck | None = None
    """What the feedback tells the next attempt to work on."""
    fallback: str | None = None
    """Why the rules' feedback stands although a model was asked."""


class Attempt(BaseModel):
    id: int
    """From 1."""
    parent: int
    """The attempt whose kernel was edited; 0 is the starting kernel."""
    route: Route
    feedback: str
    file: str | None
    verdict: Verdict
    summary: str
    rating: Rating | None = None
    advised: Bottleneck | None = None
    agent: Agent = "optimizer"
    round: int = 1
    """Each agent counts its own."""
    repairs: int = 0
    """How many failures in a row it follows up."""
    promoted: bool = False
    """Whether it became the best kernel."""


def in_rounds(attempts: Sequence[Attempt]) -> list[list[Attempt]]:
    return [list(each) for _, each in groupby(attempts, lambda attempt: attempt.round)]


def leader_of(siblings: Sequence[Attempt]) -> Attempt:
    """The attempt that speaks for its round: the winner, else one that ran, else the last."""
    return max(siblings, key=lambda each: (each.promoted, each.route != "failed", each.id))


def lags_behind_triton(verdict: Verdict) -> bool:
    """Whether a translation is slower than the kernel it was timed against, beyond the noise."""
    speed = verdict.speed
    return verdict.language == "native" and speed is not None and speed.gain.standing == "slower"


def route_of(verdict: Verdict) -> Route:
    if verdict.failure is not None:
        return "failed"
    if lags_behind_triton(verdict) or (verdict.speed and verdict.speed.depends_on_the_data):
        return "slow"
    return "good" if verdict.speed and verdict.speed.speedup > GOOD_SPEEDUP else "slow"
