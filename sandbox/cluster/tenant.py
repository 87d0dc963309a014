"""On a node: one worker in the node's `local` sandbox, with errors turned into plain data."""

from dataclasses import asdict
from pathlib import Path

from flopsmith.protocol.codec import Message
from flopsmith.protocol.errors import FlopsmithError
from flopsmith.sandbox.interface import Place, Worker, WorkerLost
from flopsmith.sandbox.interpreter import find_interpreter
from flopsmith.sandbox.local import local_sandbox

_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


class Tenant:
    def __init__(self) -> None:
        self._worker: Worker | None = None

    def start(self, module: str, python: str | None, gpus: list[str]) -> Message:
        """The worker sees only `gpus`, which Ray has reserved for it."""
        # Ray hides no card on a node with RAY_EXPERIMENTAL_NOSET_*, which serving images often set.
        place = Place(variables=dict.fromkeys(_VISIBILITY, ",".join(gpus)) if gpus else {})
        try:
            sandbox = local_sandbox(find_interpreter(Path(python) if python else None))
            self._worker = sandbox.start(module, place)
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
