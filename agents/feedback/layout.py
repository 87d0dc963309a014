"""The shape of feedback: a line of facts, then the route's three sections."""

from dataclasses import dataclass

from flopsmith.agents.attempt import Rating, Route
from flopsmith.profiler.profile import Bottleneck

HEADINGS: dict[Route, tuple[str, str, str]] = {
    "failed": ("ROOT CAUSE", "SPECIFIC FIX", "WHY"),
    "slow": ("WHAT WORKED", "CURRENT BOTTLENECK", "NEXT OPPORTUNITY"),
    "good": ("WHAT WORKED", "TECHNIQUE USED", "CAN WE PUSH FURTHER"),
}


@dataclass(frozen=True)
class Section:
    facts: str = ""
    """Always written by code."""
    explanation: str = ""
    """Written by rule, unless a model writes a better one."""


@dataclass(frozen=True)
class Feedback:
    route: Route
    headline: str
    sections: tuple[Section, ...]
    rating: Rating | None = None
    advised: Bottleneck | None = None

    def as_text(self) -> str:
        parts = [self.headline]
        for heading, section in zip(HEADINGS[self.route], self.sections, strict=True):
            body = "\n".join(filter(None, (section.facts, section.explanation)))
            parts.append(f"{heading}: {body}")
        return "\n\n".join(parts)
