"""The line to a referee, which is started again when a kernel has taken it down."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from flopsmith.judge.cards import Card, card_for_device, card_for_target
from flopsmith.judge.evidence import Survey
from flopsmith.judge.sources import TaskSources
from flopsmith.judge.verdict import Failure
from flopsmith.sandbox.interface import Place, PlaceLost, Sandbox, Worker, WorkerLost
from flopsmith.worker.errors import EnvironmentFault, UsageError
from flopsmith.worker.wire import Message

DEFAULT_TARGET = "gfx942"
_OWN_SECONDS = 240.0
"""For the referee's own share of a request: the reference, and starting runners."""
_LEAST_START_SECONDS = 60.0


class Disturbed(Exception):
    """A request took the referee down twice, although the task opens well."""


class Opening(BaseModel):
    """The referee's report on the task and its starting kernel."""

    failure: Failure | None
    survey: Survey
    needs: Message
    bench: list[dict[str, object]]
    library_calls: bool = False
    has_reference: bool = True
    card_use: float = 0
    """The share of the GPU's memory that is taken, now that the task is open."""


class Terms:
    """What all referees of a task agree on. The first to start settles the card and versions."""

    def __init__(self, task: TaskSources, target: str | None, seconds: float) -> None:
        self.task, self._target = task, target
        self.start_seconds = max(seconds, _LEAST_START_SECONDS)
        self._settled: str | None = None

    def card_of(self, machine: Message) -> tuple[Card, bool]:
        """The card to judge for, and whether it is there."""
        if machine["device"]:
            card = card_for_device(machine["device"])
            if self._target in (None, card.target):
                return card, True
        return card_for_target(self._target or DEFAULT_TARGET), False

    def objection(self, machine: Message) -> str | None:
        card, on_gpu = self.card_of(machine)
        device = f"{card.name} ({card.units} units)" if on_gpu else "no GPU"
        found = f"{device}, torch {machine['torch']} and Triton {machine['triton']}"
        self._settled = self._settled or found
        if found == self._settled:
            return None
        return (
            f"A worker found {found}, but the verdicts so far had {self._settled}. "
            "Run `flopsmith doctor` to check the GPU."
        )


class Referee:
    """It serves one thread at a time, though any may dismiss it. It starts on first use."""

    def __init__(self, sandbox: Sandbox, place: Place, terms: Terms) -> None:
        self._sandbox, self.place, self._terms = sandbox, place, terms
        self.warm: tuple[str, ...] = ()
        """The kernels whose runners it has kept from its last verdict."""
        self._compiled: set[int] = set()
        self._machine: Message = {}
        self._opening: Opening | None = None
        self._worker: Worker | None = None
        self._is_dismissed = False

    def start(self) -> Message:
        """What the worker says of its machine."""
        while self._worker is None:
            self._require_not_dismissed()
            self._worker = worker = self._sandbox.start("flopsmith.worker.serve", self.place)
            try:
                self._machine = self._request("machine", 0, {})
            except BaseException as error:
                self._stop()
                if isinstance(error, WorkerLost):
                    remedy = "Run `flopsmith doctor` to find the cause."
                    raise PlaceLost(f"{error}\n{remedy}") from error
                raise
            if objection := self._terms.objection(self._machine):
                self._stop()
                if not self._sandbox.avoid(worker):
                    raise PlaceLost(objection)
        return self._machine

    def open(self) -> Opening:
        opening = self._opening
        if opening is None:
            self._opening = opening = Opening.model_validate(self._open_task())
        return opening

    def lower(self) -> None:
        """Gives the task of all referees its task.py."""
        task, seconds = self._terms.task, self._terms.start_seconds
        assert task.pending
        card, on_gpu = self._terms.card_of(self.start())
        job = {"files": task.files, "job": task.pending.model_dump(), "seconds": seconds}
        try:
            answer = self._request(
                "lower", 4 * seconds, job | {"card": card.model_dump(), "on_gpu": on_gpu}
            )
        except (WorkerLost, Disturbed) as error:
            self._stop()
            raise UsageError(
                f"{task.pending.name} could not be read. Check that it neither hangs nor crashes, "
                f"and that its tensors fit in memory.\n{error}"
            ) from error
        changes = {"files": task.files | answer["files"], "notes": answer["notes"], "pending": None}
        self._terms.task = task.model_copy(update=changes)

    def ask(self, do: str, kernel_seconds: float, **arguments: Any) -> Any:
        """The second try has a new worker, so that only the request can have taken both down."""
        for _ in range(2):
            self.open()
            try:
                seconds = kernel_seconds + 2 * self._terms.start_seconds
                answer = self._request(do, seconds, arguments)
            except (WorkerLost, Disturbed) as error:
                self._stop()
                reason = str(error)
            else:
                self._remember(do, arguments)
                return answer
        self.open()  # If even this fails, the fault is the machine's.
        raise Disturbed(reason)

    def count_compiled(self, sources: Sequence[str]) -> int:
        return sum(hash(source) in self._compiled for source in sources)

    def dismiss(self) -> None:
        self._is_dismissed = True
        self._stop()

    def _stop(self) -> None:
        worker, self._worker, self._opening = self._worker, None, None
        self.warm, self._compiled = (), set()
        if worker:
            worker.stop()

    def _remember(self, do: str, arguments: Message) -> None:
        if do == "survey":
            self._compiled.update(map(hash, arguments["sources"]))
        elif do == "check":
            self.warm = tuple(filter(None, (arguments["source"], arguments["best"])))

    def _open_task(self) -> Any:
        task, seconds = self._terms.task, self._terms.start_seconds
        for _ in range(2):
            card, on_gpu = self._terms.card_of(self.start())
            arguments = {
                "files": task.files,
                "start": task.start,
                "card": card.model_dump(),
                "on_gpu": on_gpu,
                "seconds": seconds,
            }
            try:
                return self._request("open", 2 * seconds, arguments)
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

    def _request(self, do: str, seconds: float, arguments: Message) -> Any:
        worker = self._worker
        self._require_not_dismissed()
        assert worker
        try:
            reply = worker.ask({"do": do, **arguments}, _OWN_SECONDS + seconds)
        except (WorkerLost, PlaceLost):
            self._require_not_dismissed()
            raise
        if "disturbed" in reply:
            raise Disturbed(reply["disturbed"])
        if "error" in reply:
            fault = UsageError if reply["exit_code"] == UsageError.exit_code else EnvironmentFault
            raise fault(reply["error"])
        return reply["answer"]

    def _require_not_dismissed(self) -> None:
        if self._is_dismissed:
            raise EnvironmentFault("The judge was closed while it worked on a request.")
