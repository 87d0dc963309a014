"""A referee on stand-in GPUs. It has no torch, but takes its leases as the real one does.

A kernel's source is a name and then orders. Each event is a line in the diary, and `hold` lasts
until the test makes a file named after the kernel.
"""

import json
import os
import time
from pathlib import Path

from flopsmith.protocol import referee as requests
from flopsmith.protocol.codec import decode
from flopsmith.protocol.launches import DryRun
from flopsmith.protocol.machine import Device, Machine
from flopsmith.worker.isolation.linux import connect
from flopsmith.worker.referee.lease import GpuLease

WORLD = json.loads(os.environ["STAND_IN"])
FOLDER = Path(WORLD["folder"])
CHOSEN = os.environ.get("CUDA_VISIBLE_DEVICES")
SEEN = [int(card) for card in CHOSEN.split(",")] if CHOSEN else [*range(len(WORLD["cards"]))]
MODELS = [WORLD["cards"][number] for number in SEEN]


def note(event, name=""):
    entry = {"event": event, "name": name, "pid": os.getpid(), "card": SEEN[0] if SEEN else None}
    with (FOLDER / "diary").open("a") as diary:
        diary.write(json.dumps(entry) + "\n")


def obey(event, source, checks_in=lambda: None):
    name, *orders = source.split()
    note(event, name)
    if "crash" in orders:
        os._exit(1)
    while f"hold-{event}" in orders and not (FOLDER / name).exists():
        time.sleep(0.01)
        if "checks-in" in orders:
            checks_in()


def answer(request, lease):
    """Who served it comes back as JSON, in a field that takes any text."""
    note(type(request).__name__)
    who = json.dumps({"pid": os.getpid(), "card": SEEN[0] if SEEN else None})
    match request:
        case requests.DescribeMachine():
            same = [number for number, model in enumerate(MODELS) if model == MODELS[0]]
            device = Device(MODELS[0], "sm_90", 1, 1, 1, 1) if MODELS else None
            return Machine(device, same, WORLD["torch"], "0", 1)
        case requests.OpenTask():
            if request.on_gpu:
                lease.use(f"stand-in-{SEEN[0]}", lambda: None)
            nothing = (None, DryRun(), "", [], [])
            return requests.OpenedTask(*nothing, memory_share=WORLD["use"])
        case requests.Evaluate(source):
            obey("compile", source)
            with lease.held("shared"):
                obey("check", source, lease.check_in)
                with lease.held("alone"):
                    obey("time", source)
                    note("timed", source.split()[0])
            return requests.Evaluation(True, None, DryRun(gap=who))
        case requests.DryRunKernels():
            return [DryRun(gap=who)]
        case requests.TimeQuickly():
            return [requests.QuickTime(dropped=who)]


if __name__ == "__main__":
    channel = connect()
    lease = GpuLease(channel)
    while True:
        request = decode(requests.RefereeRequest, channel.receive())
        channel.send(request.answer(answer(request, lease)))
