"""On a node: one worker in the node's `local` sandbox, with errors turned into plain data."""

from dataclasses import asdict
from pathlib import Path

from flopsmith.sandbox.interface import Worker, WorkerLost
from flopsmith.sandbox.interpreter import find_interpreter
from flopsmith.sandbox.local import local_sandbox
from flopsmith.worker.errors import FlopsmithError
from flopsmith.worker.wire import Message


class Tenant:
    def __init__(self) -> None:
        self._worker: Worker | None = None

    def start(self, module: str, python: str | None) -> Message:
        """The worker sees the GPU that Ray has named in this process's environment."""
        try:
            sandbox = local_sandbox(find_interpreter(Path(python) if python else None))
            self._worker = sandbox.start(module)
        except FlopsmithError as error:
            return {"place_lost": str(error)}
        return {"isolation": asdict(sandbox.isolation)}

    def ask(self, request: Message, timeout: float) -> Message:
        assert self._worker
        try:
            return {"reply": self._worker.ask(request, timeout)}
        except WorkerLost as error:
            return {"worker_lost": str(error)}
        except FlopsmithError as error:
            return {"place_lost": str(error)}

    def stop(self) -> None:
        if self._worker:
            self._worker.stop()
