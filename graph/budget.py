"""What a run has spent of its rounds, time, tokens and dollars."""

import math
import threading
import time
from collections.abc import Sequence

from flopsmith.report.result import Spend
from flopsmith.store.events import Events
from flopsmith.store.replies import StoredReply
from flopsmith.store.settings import Settings


class RunBudget:
    """Each `out_of_` method gives the reason to stop, or None while something is left."""

    def __init__(self, settings: Settings, events: Events, seconds: float) -> None:
        self.spend = Spend()
        self._settings, self._events = settings, events
        self._began = time.monotonic() - seconds
        self._known_dollars = 0.0
        self._unpriced: set[str] = set()
        self._lock = threading.Lock()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def deadline(self) -> float:
        """When the time is spent, on the clock of `time.monotonic`."""
        return self._began + 60 * self._settings.max_minutes

    def charge(self, *replies: StoredReply) -> None:
        with self._lock:
            for reply in replies:
                spend = reply.spend
                self.spend = Spend.total([self.spend, spend])
                self._known_dollars += spend.dollars or 0
                if spend.dollars is None and reply.model not in self._unpriced:
                    self._unpriced.add(reply.model)
                    self._events.notice(_unenforced(reply.model, spend))
            if replies:
                self._events.send("spent", usage=self.spend.model_dump())

    def recount(self, replies: Sequence[StoredReply]) -> None:
        """Takes these as all that was paid for. Their runs have already sent the events."""
        spends = [reply.spend for reply in replies]
        self.spend = Spend.total(spends)
        self._known_dollars = sum(spend.dollars or 0 for spend in spends)

    def out_of_rounds(self, done: int) -> str | None:
        allowed = self._settings.rounds
        if done >= allowed:
            return f"the budget of {allowed} round{'s' * (allowed != 1)} is spent"
        return None

    def out_of_credit(self) -> str | None:
        if self.spend.tokens >= self._settings.max_tokens:
            return f"the budget of {self._settings.max_tokens:,} tokens is spent"
        if self._known_dollars >= self._settings.max_dollars:
            return f"the budget of ${self._settings.max_dollars:g} is spent"
        return None

    def out_of_time(self) -> str | None:
        minutes = self._settings.max_minutes
        if self.seconds >= 60 * minutes:
            return f"the budget of {minutes:g} minute{'s' * (minutes != 1)} is spent"
        return None

    def affordable_width(self, attempts_so_far: int) -> int:
        """How many attempts of the next round are left to pay for, at their average cost."""
        settings = self._settings
        used = max(
            self.spend.tokens / settings.max_tokens, self._known_dollars / settings.max_dollars
        )
        if not (used and attempts_so_far):
            return settings.width
        return max(1, min(settings.width, math.floor(attempts_so_far * (1 - used) / used)))


def _unenforced(model: str, spend: Spend) -> str:
    if spend.tokens:
        return f"The price of {model} is unknown, so --max-dollars cannot be enforced for it."
    return (
        f"{model} reports no token counts, so its cost is unknown and neither --max-tokens nor "
        "--max-dollars can be enforced for it."
    )
