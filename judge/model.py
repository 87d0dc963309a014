"""The orchestrator's end of the worker that runs an app."""

from typing import Self, TypeVar

from flopsmith.judge.ceilings import stored_ceilings
from flopsmith.judge.pool import Connection, Pool
from flopsmith.judge.referees import card_of
from flopsmith.profiler.cards import datasheet_ceilings
from flopsmith.protocol import model as requests
from flopsmith.protocol.errors import Disturbed, EnvironmentFault
from flopsmith.protocol.machine import Ceilings
from flopsmith.protocol.model import AppRequest, AppSetup, AppSources
from flopsmith.sandbox.interface import Place, WorkerLost

_Value = TypeVar("_Value")

_APP_SEAT = -1
"""No task is given this seat, so no task's kernel meets the app's weights or compile caches."""


class AppJudge:
    """One worker that may read the app's weights. It keeps what was compiled until it is closed.

    It serves one thread at a time. After `close`, the next request starts a new worker.
    """

    def __init__(self, app: AppSources, pool: Pool, target: str | None = None) -> None:
        self._pool, self._place = pool, Place(seat=_APP_SEAT, readable=app.readable)
        self._connection: Connection | None = None
        try:
            self.machine = self._connected().machine
            self.card, self.has_gpu = card_of(self.machine, target)
        except BaseException:
            self.close()
            raise
        self.setup = AppSetup(app, self.card, self.has_gpu)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            self._pool.drop(connection)

    def ask(self, request: AppRequest[_Value], seconds: float = 0) -> _Value:
        """`seconds` is the most that the app may take in answering."""
        try:
            return self._connected().ask(request, seconds)
        except (WorkerLost, Disturbed) as error:
            self.close()
            raise EnvironmentFault(
                f"The worker that runs {self.setup.app.name} failed. Check that the machine and "
                f"the GPU have free memory, and run `flopsmith doctor`.\n{error}"
            ) from error

    def ceilings(self) -> Ceilings:
        if not self.has_gpu:
            return datasheet_ceilings(self.card)
        request = requests.MeasureCard(self.setup)
        return stored_ceilings(self.card, self.machine, lambda: self.ask(request))

    def _connected(self) -> Connection:
        self._connection = self._connection or self._pool.take(self._place)
        return self._connection
