"""What a run has spent of its rounds, time, tokens and dollars."""

import math
import threading
import time

from flopsmith.agents.access.reply import Reply
from flopsmith.graph.prices import spend_on
from flopsmith.report.result import Spend
from flopsmith.store.events import Events
from flopsmith.store.settings import Settings


class Budget:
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

    def charge(self, *replies: tuple[str, Reply]) -> None:
        """Each comes with the name of its model."""
        with self._lock:
            for model, reply in replies:
                spend = spend_on(model, reply)
                self.spend = self.spend.plus(spend)
                self._known_dollars += spend.dollars or 0
                if spend.dollars is None and model not in self._unpriced:
                    self._unpriced.add(model)
                    self._events.send("notice", text=_unenforced(model, spend))
            if replies:
                self._events.send("spent", usage=self.spend.model_dump())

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
        """A round is narrowed to what is left, at the average cost of an attempt."""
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
