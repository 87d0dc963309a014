"""Takes the judge's requests, and says whose fault it is when one cannot be answered."""

import gc
import importlib
import traceback
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
import triton

from flopsmith.worker.errors import EnvironmentFault, FlopsmithError, UsageError
from flopsmith.worker.formats.folder import broken
from flopsmith.worker.modules import line_in
from flopsmith.worker.process.spawner import Spawner
from flopsmith.worker.process.turn import Turn
from flopsmith.worker.referee import devices
from flopsmith.worker.referee.entrant import Entrant
from flopsmith.worker.referee.lanes import RivalFailed
from flopsmith.worker.referee.lowering import lower
from flopsmith.worker.referee.original import OriginalFailed
from flopsmith.worker.referee.remote import Stage
from flopsmith.worker.referee.session import TASK_FOLDER, Session
from flopsmith.worker.referee.surveys import parallelism
from flopsmith.worker.runner.main import serve
from flopsmith.worker.triton_api.startup import warm_up
from flopsmith.worker.wire import Message

# Any other request shares the GPU from start to end, except where the session says otherwise.
_TIMINGS = ("time_quickly", "counters", "ceilings")
_BEGIN_BY_COMPILING = ("survey", "check")


class Desk:
    def __init__(self, turn: Turn) -> None:
        """Ends the start-up, during which the collector is off."""
        # Dispatch modes and meta tensors import these on first use, in every runner.
        for module in ("torch._dynamo", "numpy.testing"):
            importlib.import_module(module)
        warm_up()
        torch.set_num_threads(1)
        gc.freeze()
        gc.enable()
        self._spawner, self._turn = Spawner(serve), turn
        self._session: Session | None = None
        self._forerunner: Entrant | None = None
        self._has_card = False

    def answer(self, request: Message) -> Message:
        try:
            with torch.no_grad(), closing(self._turn):
                return {"answer": self._do(request.pop("do"), request)}
        except (RivalFailed, torch.OutOfMemoryError) as error:
            return {"disturbed": str(error)}
        except Exception as error:
            fault = _as_fault(error)
            return {"error": str(fault), "exit_code": fault.exit_code}

    def _do(self, what: str, arguments: Message) -> Any:
        if what == "machine":
            return _machine()
        if what == "open":
            return self._open(arguments)
        if what == "lower":
            return self._lower(arguments)
        if what in _TIMINGS:
            self._turn.take("alone")
        elif what not in _BEGIN_BY_COMPILING:
            self._turn.take("shared")
        return getattr(self._session, what)(**arguments)

    def _open(self, arguments: Message) -> Message:
        self._share_card(on_gpu := arguments["on_gpu"])
        self._session = Session(self._spawner, self._turn, self._forerunner, **arguments)
        return self._session.open() | {"card_use": devices.memory_in_use() if on_gpu else 0}

    def _lower(self, arguments: Message) -> Message:
        self._share_card(on_gpu := arguments["on_gpu"])
        stage = Stage(self._spawner, "cuda" if on_gpu else "cpu", arguments["card"], tf32=False)
        lowered = lower(stage, arguments["files"], arguments["job"], arguments["seconds"])
        self._forerunner = lowered.original
        return {"files": lowered.files, "notes": lowered.notes}

    def _share_card(self, on_gpu: bool) -> None:
        if on_gpu and not self._has_card:
            self._turn.use(devices.card_id(), settle=torch.cuda.synchronize)
            self._has_card = True
        self._turn.take("shared")


def _machine() -> Message:
    device = None
    if torch.cuda.is_available():
        found = torch.cuda.get_device_properties(0)
        amd = torch.version.hip is not None
        device = {
            "name": found.name,
            "target": found.gcnArchName if amd else f"sm_{found.major}{found.minor}",
            "units": found.multi_processor_count,
            "shared_bytes": getattr(found, "shared_memory_per_block_optin", 0)
            or found.shared_memory_per_block,
            "cache_bytes": found.L2_cache_size,
        }
    return {
        "device": device,
        "twins": devices.twins() if device else [],
        "torch": torch.__version__,
        "triton": triton.__version__,
        "parallelism": parallelism(),
    }


def _as_fault(error: Exception) -> FlopsmithError:
    if isinstance(error, FlopsmithError):
        return error
    if isinstance(error, OriginalFailed):
        return UsageError(f"The original fails on some of the task's inputs: {error}.")
    task = Path(TASK_FOLDER, "task.py").resolve()
    if line_in(task, error) and not isinstance(error, torch.AcceleratorError):
        return broken(task, "fails", error)
    where = "".join(traceback.format_exception(error, limit=-3)[1:])
    return EnvironmentFault(
        f"The referee failed, outside any kernel. Run `flopsmith doctor` to check the GPU.\n{where}"
    )
