"""Shares requests among referees, and starts more of them only while requests wait."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from flopsmith.judge.referee import Opening, Referee, Terms
from flopsmith.judge.sources import TaskSources
from flopsmith.sandbox.interface import Cards, Place, PlaceLost, Sandbox
from flopsmith.worker.errors import EnvironmentFault, FlopsmithError
from flopsmith.worker.wire import Message

_Answer = TypeVar("_Answer")

_PATIENCE_SECONDS = 1.0
_REST_SECONDS = 120.0
"""For a place where a referee could not be started."""
_MOST_FRESH_LOSSES = 3
_MOST_A_CARD = 4
_GROWTH_ON_A_CARD = 3
"""An estimate: a referee's peak over what it takes once open, with one runner out of four."""


@dataclass(eq=False)
class _Request:
    do: str
    arguments: Message
    referee: Referee | None = None
    is_cancelled: bool = False


class Pool:
    """Making one starts the first referee. Any thread may use it."""

    def __init__(
        self, sandbox: Sandbox, task: TaskSources, target: str | None, seconds: float
    ) -> None:
        self._sandbox, self._terms = sandbox, Terms(task, target, seconds)
        self._changed = threading.Condition()
        self._referees: list[Referee] = []
        self._busy: set[Referee] = set()
        self._starting: set[Referee] = set()
        self._waiting: list[_Request] = []
        self._resting: dict[Place, float] = {}
        self._card_use: float | None = None
        """None until the task has opened well, and until then there is only one referee."""
        try:
            self.machine = self._serve(_Request("machine", {}), Referee.start)
            if task.pending:
                self._serve(_Request("lower", {}), Referee.lower)
        except BaseException:
            self.stop()
            raise
        self.task = self._terms.task
        self.card, self.on_gpu = self._terms.card_of(self.machine)

    def open(self) -> Opening:
        opening = self._serve(_Request("open", {}), Referee.open)
        if opening.failure is None and self._card_use is None:
            self._card_use = opening.card_use
        return opening

    def ask(self, do: str, kernel_seconds: float, **arguments: Any) -> Any:
        """`kernel_seconds` is the most that kernels may take in answering. Waiting is extra."""
        request = _Request(do, arguments)
        return self._serve(request, lambda referee: referee.ask(do, kernel_seconds, **arguments))

    def stop(self) -> None:
        """Requests under way raise `EnvironmentFault`. Later ones get new referees."""
        with self._changed:
            referees, self._referees = self._referees, []
            for request in self._waiting:
                request.is_cancelled = True
            self._waiting.clear()
            self._changed.notify_all()
        for referee in referees:
            referee.dismiss()

    def _serve(self, request: _Request, work: Callable[[Referee], _Answer]) -> _Answer:
        # A node that is lost takes its idle referees with it, and each is found out in turn.
        for _ in range(len(self._referees) + _MOST_FRESH_LOSSES):
            try:
                referee = self._wait_for_referee(request)
                return work(referee)
            except PlaceLost as lost:
                self._remove(referee)
                last = lost
            finally:
                self._leave(request)
        raise last

    def _wait_for_referee(self, request: _Request) -> Referee:
        impatient_at = time.monotonic() + _PATIENCE_SECONDS
        with self._changed:
            self._waiting.append(request)
            self._hand_out()
            while request.referee is None:
                if request.is_cancelled:
                    raise EnvironmentFault("The judge was closed while a request waited for it.")
                if time.monotonic() > impatient_at:
                    self._grow()
                self._changed.wait(_PATIENCE_SECONDS / 4)
            return request.referee

    def _leave(self, request: _Request) -> None:
        with self._changed:
            if request in self._waiting:
                self._waiting.remove(request)
            if request.referee:
                self._busy.discard(request.referee)
                request.referee = None
            self._hand_out()

    def _remove(self, referee: Referee) -> None:
        referee.dismiss()
        with self._changed:
            if referee in self._referees:
                self._referees.remove(referee)

    def _hand_out(self) -> None:
        """First come, first served."""
        if self._waiting and not self._referees:
            self._referees.append(Referee(self._sandbox, Place(), self._terms))
        for request in list(self._waiting):
            able = self._bound_to(request) or self._referees
            if idle := [each for each in able if each not in self._busy]:
                best = request.arguments.get("best")
                request.referee = max(idle, key=lambda each: best in each.warm)
                self._busy.add(request.referee)
                self._waiting.remove(request)
        self._changed.notify_all()

    def _bound_to(self, request: _Request) -> list[Referee]:
        """Variants are timed where they were compiled, or they would compile in the GPU's time."""
        if request.do != "time_quickly":
            return []
        sources = request.arguments["sources"]
        counts = {each: each.count_compiled(sources) for each in self._referees}
        return [each for each, count in counts.items() if 0 < count == max(counts.values())]

    def _grow(self) -> None:
        if len(self._starting) >= sum(not self._bound_to(each) for each in self._waiting):
            return
        taken = {each.place for each in self._referees}
        for place in self._places():
            if place not in taken and time.monotonic() > self._resting.get(place, 0):
                referee = Referee(self._sandbox, place, self._terms)
                self._referees.append(referee)
                self._busy.add(referee)
                self._starting.add(referee)
                threading.Thread(target=self._bring_in, args=(referee,), daemon=True).start()
                return

    def _places(self) -> Sequence[Place]:
        if self._card_use is None:
            return []
        if not self.on_gpu:
            return self._sandbox.places(None)
        fit = int(1 / max(_GROWTH_ON_A_CARD * self._card_use, 1 / _MOST_A_CARD))
        cards = Cards(self.machine["twins"], self.card.vendor == "amd", max(fit, 1))
        return self._sandbox.places(cards)

    def _bring_in(self, referee: Referee) -> None:
        """In the background, so that a request takes whichever referee is free first."""
        problem: object = "it was interrupted"
        try:
            problem = referee.open().failure
        except FlopsmithError as error:
            problem = error
        finally:
            if problem and referee in self._referees:
                logging.getLogger(__name__).info("One more referee did not start: %s", problem)
                self._resting[referee.place] = time.monotonic() + _REST_SECONDS
                self._remove(referee)
            with self._changed:
                self._starting.remove(referee)
                self._busy.discard(referee)
                self._hand_out()
