"""The line to a referee, which is started again when a kernel has taken it down."""

import threading
from typing import Any

from pydantic import BaseModel

from flopsmith.judge.cards import Card, card_for_device, card_for_target
from flopsmith.judge.evidence import Survey
from flopsmith.judge.sources import TaskSources
from flopsmith.judge.verdict import Failure
from flopsmith.sandbox.interface import Sandbox, Worker, WorkerLost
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


class Referee:
    def __init__(
        self, sandbox: Sandbox, task: TaskSources, target: str | None, seconds: float
    ) -> None:
        self._sandbox, self._task = sandbox, task
        self._start_seconds = max(seconds, _LEAST_START_SECONDS)
        self._lock = threading.RLock()
        self._opening: Opening | None = None
        self._worker: Worker | None = None
        try:
            self.machine: Message = self._start_worker()
            self.card, self.on_gpu = _choose_card(self.machine["device"], target)
        except BaseException:
            self.stop()
            raise

    def open(self) -> Opening:
        with self._lock:
            if self._worker is None:
                self._start_worker()
            if self._opening is None:
                self._opening = Opening.model_validate(self._open_task())
            return self._opening

    def ask(self, do: str, kernel_seconds: float, **arguments: Any) -> Any:
        """`kernel_seconds` is the most that kernels may take in answering."""
        with self._lock:
            for _ in range(2):
                self.open()
                try:
                    return self._request(do, kernel_seconds + 2 * self._start_seconds, arguments)
                except (WorkerLost, Disturbed) as error:
                    self.stop()
                    reason = str(error)
            self.open()  # If even this fails, the fault is the machine's.
            raise Disturbed(reason)

    def stop(self) -> None:
        worker, self._worker, self._opening = self._worker, None, None
        if worker:
            worker.stop()

    def _start_worker(self) -> Any:
        self._worker = self._sandbox.start("flopsmith.worker.serve")
        try:
            return self._request("machine", 0, {})
        except WorkerLost as lost:
            raise EnvironmentFault(f"{lost}\nRun `flopsmith doctor` to find the cause.") from lost

    def _open_task(self) -> Any:
        arguments = {
            "files": self._task.files,
            "start": self._task.start,
            "card": self.card.model_dump(),
            "on_gpu": self.on_gpu,
            "seconds": self._start_seconds,
        }
        try:
            return self._request("open", 2 * self._start_seconds, arguments)
        except Disturbed as error:
            raise EnvironmentFault(
                f"The task does not fit the GPU's free memory: {error}"
            ) from error
        except WorkerLost as lost:
            raise UsageError(
                f"The task {self._task.name} could not be opened. Check that task.py neither "
                f"hangs nor crashes, and that its shapes fit in memory.\n{lost}"
            ) from lost

    def _request(self, do: str, seconds: float, arguments: Message) -> Any:
        assert self._worker
        reply = self._worker.ask({"do": do, **arguments}, _OWN_SECONDS + seconds)
        if "disturbed" in reply:
            raise Disturbed(reply["disturbed"])
        if "error" in reply:
            fault = UsageError if reply["exit_code"] == UsageError.exit_code else EnvironmentFault
            raise fault(reply["error"])
        return reply["answer"]


def _choose_card(device: Message | None, target: str | None) -> tuple[Card, bool]:
    """The card to judge for, and whether it is here."""
    if device:
        card = card_for_device(device)
        if target in (None, card.target):
            return card, True
    return card_for_target(target or DEFAULT_TARGET), False
