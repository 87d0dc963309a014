"""The referee's answers to requests about an app."""

from typing import Any

from flopsmith.protocol import model as requests
from flopsmith.protocol.channel import Answer
from flopsmith.protocol.step import JudgeStep
from flopsmith.worker.model.comparison import judge_step
from flopsmith.worker.model.host import AppHost
from flopsmith.worker.model.scan import scan
from flopsmith.worker.referee.peers import measure_ceilings
from flopsmith.worker.timer import Timer


def answer(request: requests.AppRequest[Any], host: AppHost) -> Answer:
    match request:
        case JudgeStep():
            return request.answer(judge_step(request, host))
        case requests.MeasureCard():
            return request.answer(measure_ceilings(Timer(host.setup.card.cache_bytes), host.lease))
        case requests.ScanApp():
            return request.answer(scan(request, host))
    raise TypeError(f"no referee answers a {type(request).__name__}")
