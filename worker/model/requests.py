"""The referee's answers to requests about an app."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flopsmith.protocol import model as requests
from flopsmith.protocol.channel import Answer
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.failures import Refused
from flopsmith.protocol.step import JudgeStep
from flopsmith.worker.model.comparison import judge_step
from flopsmith.worker.model.host import AppHost
from flopsmith.worker.model.scan import scan
from flopsmith.worker.model.trials import Search
from flopsmith.worker.referee.peers import measure_ceilings
from flopsmith.worker.timer import Timer


def answer(request: requests.AppRequest[Any], host: AppHost) -> Answer:
    match request:
        case JudgeStep():
            return request.answer(judge_step(request, host))
        case requests.MeasureCard():
            return request.answer(measure_ceilings(Timer(host.setup.card.cache_bytes), host.lease))
        case requests.TrySettings():
            with _as_the_apps_fault(host):
                return request.answer(Search(request, host).run())
        case requests.ScanApp():
            with _as_the_apps_fault(host):
                return request.answer(scan(request, host))
    raise TypeError(f"no referee answers a {type(request).__name__}")


@contextmanager
def _as_the_apps_fault(host: AppHost) -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        app = host.setup.app
        reason = refusal.message.rstrip(".")
        raise UsageError(f"{Path(app.entry).name} cannot be scanned: {reason}.") from refusal
