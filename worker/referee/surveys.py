"""Compiles kernels side by side, each in a runner that is used once and touches no GPU."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from flopsmith.worker.referee.remote import Remote, Stage, well_formed
from flopsmith.worker.refusal import Refused
from flopsmith.worker.wire import Message

_MOST_AT_ONCE = 16


def parallelism() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_AT_ONCE)


class Surveys:
    def __init__(self, stage: Stage) -> None:
        self._stage = replace(stage, device="meta")
        self._pool = ThreadPoolExecutor(parallelism())

    def start(
        self, source: str, outlines: list[object], folder: Path, seconds: float, count: bool = True
    ) -> Future[Message]:
        """The result has the form of `judge.evidence.Survey`. The binaries land in `folder`."""
        return self._pool.submit(self._survey, source, outlines, folder, seconds, count)

    def _survey(
        self, source: str, outlines: list[object], folder: Path, seconds: float, count: bool
    ) -> Message:
        if None in outlines:
            return {"gap": "The task's inputs cannot be laid out without making their values."}
        try:
            with Remote(self._stage, folder, seconds) as remote:
                answer = remote.ask("survey", source=source, inputs=outlines, count=count)
            with well_formed():
                return dict(answer)
        except Refused as refusal:
            return {"failure": refusal.as_message()}
