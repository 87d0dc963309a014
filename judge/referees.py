"""The referees of one task: each started again when a kernel takes it down, and more of them
while requests wait."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from flopsmith.formats.registry import format_of
from flopsmith.formats.task import TaskSources
from flopsmith.judge.pool import Connection, Pool
from flopsmith.profiler.cards import card_for_device, card_for_target
from flopsmith.protocol import referee as requests
from flopsmith.protocol.channel import Request
from flopsmith.protocol.errors import Disturbed, EnvironmentFault, FlopsmithError, UsageError
from flopsmith.protocol.machine import Card, Machine
from flopsmith.sandbox.interface import Cards, Place, PlaceLost, WorkerLost

_Value = TypeVar("_Value")

_OF_TIMED_SHAPES = ("calls_untimed", "larger_bench", "smaller_bench")
DEFAULT_TARGET = "gfx942"
_LEAST_START_SECONDS = 60.0
_PATIENCE_SECONDS = 1.0
_REST_SECONDS = 120.0
"""For a place where a referee could not be started."""
_MOST_FRESH_LOSSES = 3
_MOST_A_CARD = 4
_CORES_BESIDE_PEERS = 2
"""`torch.compile` is soon done, and mostly works while the run waits for a model."""
_MOST_SHARE_BESIDE_PEERS = 1 / 8
"""An estimate: with `torch.compile`, a referee grows to five times its share, and else to three."""
_GROWTH_ON_A_CARD = 3
"""An estimate: a referee's peak over what it takes once open, with one runner out of four."""


def card_of(machine: Machine, target: str | None) -> tuple[Card, bool]:
    """The card to judge for, and whether it is there."""
    if machine.device:
        card = card_for_device(machine.device)
        if target in (None, card.target):
            return card, True
    return card_for_target(target or DEFAULT_TARGET), False


class Terms:
    """What all referees of a task agree on. The first to start settles the card and versions."""

    def __init__(self, task: TaskSources, target: str | None, seconds: float) -> None:
        self.task, self._target = task, target
        self.start_seconds = max(seconds, _LEAST_START_SECONDS)
        self._settled: str | None = None

    def card_of(self, machine: Machine) -> tuple[Card, bool]:
        return card_of(machine, self._target)

    def objection(self, machine: Machine) -> str | None:
        """Why a worker on this machine cannot take part, if it cannot."""
        card, on_gpu = self.card_of(machine)
        device = f"{card.name} ({card.units} units)" if on_gpu else "no GPU"
        found = f"{device}, torch {machine.torch} and Triton {machine.triton}"
        self._settled = self._settled or found
        if found == self._settled:
            return None
        return (
            f"A worker found {found}, but the verdicts so far had {self._settled}. "
            "Run `flopsmith doctor` to check the GPU."
        )


class RefereeClient:
    """It serves one thread at a time, though any may dismiss it. It starts on first use."""

    def __init__(self, pool: Pool, place: Place, terms: Terms) -> None:
        self._pool, self.place, self._terms = pool, place, terms
        self.warm: tuple[str, ...] = ()
        """The kernels whose runners it has kept from its last verdict."""
        self._compiled: set[int] = set()
        self._opened: requests.OpenedTask | None = None
        self._connection: Connection | None = None
        self._is_dismissed = False

    def start(self) -> Machine:
        while (connection := self._connection) is None:
            self._require_not_dismissed()
            self._connection = connection = self._pool.take(self.place)
            try:
                objection = self._terms.objection(connection.machine)
            except BaseException:
                self._stop()
                self._require_not_dismissed()
                raise
            if objection:
                self._stop()
                if not self._pool.sandbox.avoid(connection.worker):
                    raise PlaceLost(objection)
        return connection.machine

    def import_task(self) -> None:
        """Gives the task of all referees its task.py."""
        task, seconds = self._terms.task, self._terms.start_seconds
        assert task.pending
        card, on_gpu = self._terms.card_of(self.start())
        request = requests.ImportTask(task.files, task.pending, card, on_gpu, seconds)
        try:
            imported = self._request(request, 4 * seconds)
        except (WorkerLost, Disturbed) as error:
            self._stop()
            raise UsageError(
                f"{task.pending.name} could not be read. Check that it neither hangs nor crashes, "
                f"and that its tensors fit in memory.\n{error}"
            ) from error
        # A replay with other shapes keeps what its recording said of all but the timed ones.
        notes = [n for n in task.notes if n.code not in _OF_TIMED_SHAPES] + imported.notes
        changes = {"files": task.files | imported.files, "notes": notes, "pending": None}
        self._terms.task = task.model_copy(update=changes)

    def open(self) -> requests.OpenedTask:
        self._opened = opened = self._opened or self._open_task()
        return opened

    def ask(self, request: Request[_Value], kernel_seconds: float) -> _Value:
        """Raises `Disturbed` if the request fails in a second, new referee too."""
        for _ in range(2):
            self.open()
            try:
                answer = self._request(request, kernel_seconds + 2 * self._terms.start_seconds)
            except WorkerLost as error:
                self._stop()
                reason = str(error)
            except Disturbed as error:
                self.restart()
                reason = str(error)
            else:
                self._remember(request)
                return answer
        self.open()  # If even this fails, the fault is the machine's.
        raise Disturbed(reason)

    def count_compiled(self, sources: Sequence[str]) -> int:
        return sum(hash(source) in self._compiled for source in sources)

    def restart(self) -> None:
        """Goes on in new processes of the same worker, which has kept the compiled kernels."""
        self._opened, self.warm, self._compiled = None, (), set()
        try:
            if self._connection:
                self._connection.ask(requests.Restart())
        except (WorkerLost, FlopsmithError):
            self._stop()

    def dismiss(self) -> None:
        self._is_dismissed = True
        connection, self._connection = self._connection, None
        if connection:
            self._pool.put_back(connection)

    def _stop(self) -> None:
        connection, self._connection = self._connection, None
        self._opened, self.warm, self._compiled = None, (), set()
        if connection:
            self._pool.drop(connection)

    def _remember(self, request: Request[Any]) -> None:
        if isinstance(request, requests.DryRunKernels):
            self._compiled.update(map(hash, request.sources))
        elif isinstance(request, requests.Evaluate):
            self.warm = tuple(filter(None, (request.source, request.best)))

    def _open_task(self) -> requests.OpenedTask:
        task, seconds = self._terms.task, self._terms.start_seconds
        for _ in range(2):
            card, on_gpu = self._terms.card_of(self.start())
            is_a_problem = format_of(task).answer_is_added
            request = requests.OpenTask(task.files, task.start, card, on_gpu, seconds, is_a_problem)
            try:
                return self._request(request, 2 * seconds)
            except Disturbed as error:
                self._stop()
                raise EnvironmentFault(
                    f"The task does not fit the GPU's free memory: {error}"
                ) from error
            except WorkerLost as error:
                self._stop()
                lost = error
        raise UsageError(
            f"The task {task.name} could not be opened. Check that task.py neither "
            f"hangs nor crashes, and that its shapes fit in memory.\n{lost}"
        ) from lost

    def _request(self, request: Request[_Value], kernel_seconds: float) -> _Value:
        connection = self._connection
        self._require_not_dismissed()
        assert connection
        try:
            return connection.ask(request, kernel_seconds)
        except (WorkerLost, PlaceLost):
            self._require_not_dismissed()
            raise
        except BaseException as error:
            if not isinstance(error, Exception):  # An interrupt has ended the worker.
                self._stop()
            raise

    def _require_not_dismissed(self) -> None:
        if self._is_dismissed:
            raise EnvironmentFault("The judge was closed while it worked on a request.")


@dataclass(eq=False)
class _Job:
    request: Request[Any] | None = None
    referee: RefereeClient | None = None
    is_cancelled: bool = False


class Referees:
    """Shares requests among a task's referees. Making one finds the machine."""

    def __init__(self, pool: Pool, task: TaskSources, target: str | None, seconds: float) -> None:
        self._pool, self._terms = pool, Terms(task, target, seconds)
        self._changed = threading.Condition()
        self._referees: list[RefereeClient] = []
        self._busy: set[RefereeClient] = set()
        self._starting: set[RefereeClient] = set()
        self._waiting: list[_Job] = []
        self._resting: dict[Place, float] = {}
        self._aside: RefereeClient | None = None
        self._memory_share: float | None = None
        """None until the task has opened well, and until then there is only one referee."""
        try:
            self.machine = self._serve(_Job(), RefereeClient.start)
        except BaseException:
            self.stop()
            raise
        self.card, self.on_gpu = self._terms.card_of(self.machine)
        if self.on_gpu and len(self.machine.same_model) > 1:
            pool.cards = Cards(self.machine.same_model, self.card.vendor == "amd", 1)

    def imported_task(self) -> TaskSources:
        """The task with its task.py, which for most formats a referee has to write."""
        if self._terms.task.pending:
            self._serve(_Job(), RefereeClient.import_task)
        return self._terms.task

    def open(self) -> requests.OpenedTask:
        opened = self._serve(_Job(), RefereeClient.open)
        if opened.failure is None and self._memory_share is None:
            self._memory_share = opened.memory_share
        return opened

    def ask(self, request: Request[_Value], kernel_seconds: float = 0) -> _Value:
        """`kernel_seconds` is the most that kernels may take in answering. Waiting is extra."""
        return self._serve(_Job(request), lambda referee: referee.ask(request, kernel_seconds))

    def set_aside(self) -> RefereeClient | None:
        """A new referee that gets no request but its caller's, if there is room for one."""
        with self._changed:
            has_memory = (self._memory_share or 0) <= _MOST_SHARE_BESIDE_PEERS
            places = self._places(cores_each=_CORES_BESIDE_PEERS)
            if has_memory and self._pool.workers_in_use < len(places):
                self._aside = self._add(places[::-1])  # The best places are for verdicts.
            return self._aside

    def restart(self, keeping: RefereeClient | None = None) -> None:
        """The next request is served by new processes. Only one referee's worker stays.

        `keeping` was set aside, so it is new as it is.
        """
        with self._changed:
            idle = [referee for referee in self._referees if referee not in self._busy]
            kept = [keeping] if keeping in self._referees else idle[:1]
            self._busy.update(kept)
            self._aside = None
            others = [referee for referee in self._referees if referee not in kept]
            self._referees = kept
        for referee in others:
            referee.dismiss()
        for referee in kept:
            try:
                if referee is not keeping:
                    referee.restart()
            finally:
                self._leave(_Job(referee=referee))

    def stop(self) -> None:
        """Requests under way raise `EnvironmentFault`. Later ones get new referees."""
        with self._changed:
            referees, self._referees = self._referees, []
            for job in self._waiting:
                job.is_cancelled = True
            self._waiting.clear()
            self._changed.notify_all()
        self._pool.leave(self)
        for referee in referees:
            referee.dismiss()

    def _serve(self, job: _Job, work: Callable[[RefereeClient], _Value]) -> _Value:
        # A node that is lost takes its idle referees with it, and each is found out in turn.
        for _ in range(len(self._referees) + _MOST_FRESH_LOSSES):
            try:
                referee = self._wait_for_referee(job)
                return work(referee)
            except PlaceLost as lost:
                self.remove(referee)
                last = lost
            finally:
                self._leave(job)
        raise last

    def _wait_for_referee(self, job: _Job) -> RefereeClient:
        impatient_at = time.monotonic() + _PATIENCE_SECONDS
        with self._changed:
            self._waiting.append(job)
            self._hand_out()
            while job.referee is None:
                if job.is_cancelled:
                    raise EnvironmentFault("The judge was closed while a request waited for it.")
                if time.monotonic() > impatient_at:
                    self._grow()
                self._changed.wait(_PATIENCE_SECONDS / 4)
            return job.referee

    def _leave(self, job: _Job) -> None:
        with self._changed:
            if job in self._waiting:
                self._waiting.remove(job)
            if job.referee:
                self._busy.discard(job.referee)
                job.referee = None
            self._hand_out()

    def remove(self, referee: RefereeClient) -> None:
        referee.dismiss()
        with self._changed:
            if referee in self._referees:
                self._referees.remove(referee)

    def _hand_out(self) -> None:
        """First come, first served."""
        if self._waiting and self._referees in ([], [self._aside]):
            self._referees.append(RefereeClient(self._pool, self._pool.home_of(self), self._terms))
        for job in list(self._waiting):
            able = self._bound_to(job) or self._referees
            if idle := [referee for referee in able if referee not in self._busy]:
                best = job.request.best if isinstance(job.request, requests.Evaluate) else None
                job.referee = max(idle, key=lambda referee: best in referee.warm)
                self._busy.add(job.referee)
                self._waiting.remove(job)
        self._changed.notify_all()

    def _bound_to(self, job: _Job) -> list[RefereeClient]:
        """Variants are timed where they were compiled, or they would compile in the GPU's time."""
        if not isinstance(job.request, requests.TimeQuickly):
            return []
        sources = job.request.sources
        counts = {referee: referee.count_compiled(sources) for referee in self._referees}
        return [referee for referee, count in counts.items() if 0 < count == max(counts.values())]

    def _grow(self) -> None:
        if len(self._starting) >= sum(not self._bound_to(job) for job in self._waiting):
            return
        if referee := self._add(self._places()):
            self._starting.add(referee)
            threading.Thread(target=self._bring_in, args=(referee,), daemon=True).start()

    def _add(self, places: Sequence[Place]) -> RefereeClient | None:
        """A busy one, in the first place that is free."""
        taken = {referee.place for referee in self._referees}
        for place in places:
            if place not in taken and time.monotonic() > self._resting.get(place, 0):
                self._referees.append(referee := RefereeClient(self._pool, place, self._terms))
                self._busy.add(referee)
                return referee
        return None

    def _places(self, cores_each: int = Cards.cores_each) -> Sequence[Place]:
        if self._memory_share is None:
            return []
        if not self.on_gpu:
            return self._pool.sandbox.places(None)
        fit = int(1 / max(_GROWTH_ON_A_CARD * self._memory_share, 1 / _MOST_A_CARD))
        # Tasks that run side by side fill the same cards.
        others = max(self._pool.workers_in_use - len(self._referees), 0)
        numbers = self._pool.cards.numbers if self._pool.cards else self.machine.same_model
        fit -= others // max(len(numbers), 1)
        cards = Cards(numbers, self.card.vendor == "amd", max(fit, 1), cores_each)
        return self._pool.sandbox.places(cards)

    def _bring_in(self, referee: RefereeClient) -> None:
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
                self.remove(referee)
            with self._changed:
                self._starting.remove(referee)
                self._busy.discard(referee)
                self._hand_out()
