"""What the evaluator is told about one attempt."""

from pydantic import BaseModel

from flopsmith.agents.attempt import Attempt
from flopsmith.judge.verdict import Verdict
from flopsmith.profiler.profile import Profile


class Outcome(BaseModel):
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
        """Of the kernel that advice is about."""
        return self.best_profile or self.profile

    @property
    def next_source(self) -> str | None:
        """That kernel's text, where it is known."""
        if self.best_profile is None:
            return self.source
        return self.parent_source if self.best_profile == self.parent_profile else None
