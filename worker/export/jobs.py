"""What the export asks of a runner. Each runner does one job."""

import importlib
from pathlib import Path

import torch
import triton

from flopsmith.protocol.channel import Channel
from flopsmith.protocol.codec import Message
from flopsmith.worker.export.stage import Stage
from flopsmith.worker.modules import summary
from flopsmith.worker.referee.lease import GpuLease
from flopsmith.worker.triton_api.startup import warm_up


def load_before_forking() -> None:
    importlib.import_module("torch._dynamo")
    # Importing Inductor asks whether there is a GPU, and after that no fork can use one.
    if not torch.backends.cuda.is_built():
        for module in ("torch._functorch.aot_autograd", "torch._inductor.ir"):
            importlib.import_module(module)
    warm_up()
    torch.set_num_threads(1)


def find_machine(lease: GpuLease) -> Message:
    card = None
    if torch.cuda.is_available():
        card = torch.cuda.get_device_name()
        lease.use(str(torch.cuda.get_device_properties(0).uuid), torch.cuda.synchronize)
    return {"card": card, "torch": torch.__version__, "triton": triton.__version__}


def serve(channel: Channel, arena: int) -> None:
    request = channel.receive()
    try:
        reply = {"answer": _do(**request)}
    except BaseException as error:
        reply = {"failed": summary(error)[:600]}
    channel.send(reply)


def _do(do: str, stage: Message, **arguments: object) -> object:
    set_up = Stage(Path.cwd(), interprets=do not in ("trace", "stores"), **stage)
    # Only now, because the code that is exported asks on import whether Triton interprets.
    job = importlib.import_module(f"flopsmith.worker.export.{do}")
    return getattr(job, do)(set_up, **arguments)
