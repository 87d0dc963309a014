"""What the agents and the graph hand to one another: proposals, attempts and feedback."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from pydantic import BaseModel

from flopsmith.judge.verdict import Verdict
from flopsmith.profiler.bottlenecks.finding import Bottleneck
from flopsmith.profiler.profile import Profile
from flopsmith.protocol.failures import Failure

Agent = Literal["optimizer", "translator"]
Route = Literal["failed", "slow", "good"]
Rating = Literal["Excellent", "Good", "Fair", "Poor"]

GOOD_SPEEDUP = 1.3
GIVEN_ROUND = 0
"""The round of the user's own kernel, which no budget counts."""
TUNING_MARK = " [tuned: "
"""In a summary, it parts the author's words from what the tuner changed."""
HEADINGS: dict[Route, tuple[str, str, str]] = {
    "failed": ("ROOT CAUSE", "SPECIFIC FIX", "WHY"),
    "slow": ("WHAT WORKED", "CURRENT BOTTLENECK", "NEXT OPPORTUNITY"),
    "good": ("WHAT WORKED", "TECHNIQUE USED", "CAN WE PUSH FURTHER"),
}


class Usage(BaseModel):
    """The tokens that calls of a model took."""

    input_tokens: int = 0
    output_tokens: int = 0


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
    """One proposal with its verdict and feedback, as the run folder stores it."""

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
    hints: list[str] = []
    """The user's, as its author was given them."""


class AttemptOutcome(BaseModel):
    """What the evaluator is told about one attempt."""

    source: str | None
    """None when the edit was refused."""
    parent_source: str
    verdict: Verdict
    step: float | None = None
    """The speedup over its parent."""
    profile: Profile | None = None
    parent_profile: Profile | None = None
    best_profile: Profile | None = None
    """Set when this attempt did not become the best, which the next one then starts from."""
    attempts: list[Attempt] = []
    """The earlier ones."""

    @property
    def next_profile(self) -> Profile | None:
        """The profile of the kernel that the next attempt edits, which advice is about."""
        return self.best_profile or self.profile

    @property
    def next_source(self) -> str | None:
        """That kernel's text, where it is known."""
        if self.best_profile is None:
            return self.source
        return self.parent_source if self.best_profile == self.parent_profile else None


@dataclass(frozen=True)
class Section:
    """What stands under one heading of feedback."""

    facts: str = ""
    """Always written by code."""
    explanation: str = ""
    """Written by rule, unless a model writes a better one."""

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.facts, self.explanation)))


@dataclass(frozen=True)
class Feedback:
    """A review in its parts: a line of facts, then the route's three sections."""

    route: Route
    headline: str
    sections: tuple[Section, ...]
    rating: Rating | None = None
    advised: Bottleneck | None = None

    def as_text(self) -> str:
        parts = zip(HEADINGS[self.route], self.sections, strict=True)
        return "\n\n".join([self.headline, *(f"{heading}: {part.text}" for heading, part in parts)])

    def as_review(self, fallback: str | None = None) -> Review:
        text = self.as_text()
        return Review(feedback=text, rating=self.rating, advised=self.advised, fallback=fallback)


def in_rounds(attempts: Sequence[Attempt]) -> list[list[Attempt]]:
    return [list(siblings) for _, siblings in groupby(attempts, lambda attempt: attempt.round)]


def leader_of(siblings: Sequence[Attempt]) -> Attempt:
    """The attempt that speaks for its round: the winner, else one that ran, else the last."""
    return max(siblings, key=lambda tried: (tried.promoted, tried.route != "failed", tried.id))


def lags_behind_triton(verdict: Verdict) -> bool:
    """Whether a translation is slower than the kernel it was timed against, beyond the noise."""
    speed = verdict.speed
    if verdict.language != "native" or speed is None:
        return False
    return "slower" in (speed.gain.standing, *(at.gain.standing for at in speed.losses))


def route_of(verdict: Verdict) -> Route:
    if verdict.failure is not None:
        return "failed"
    speed = verdict.speed
    if speed is None or speed.is_barred or lags_behind_triton(verdict):
        return "slow"
    has_a_loss = any(at.standing == "slower" for at in (speed, *speed.losses))
    return "good" if speed.score > GOOD_SPEEDUP and not has_a_loss else "slow"
