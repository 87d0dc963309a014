"""A referee on stand-in GPUs. It has no torch, but takes its turns as the real one does.

A kernel's source is a name and then orders. Each event is a line in the diary, and `hold` lasts
until the test makes a file named after the kernel.
"""

import json
import os
import time
from contextlib import closing
from pathlib import Path

from flopsmith.worker.process.link import connect
from flopsmith.worker.process.turn import Turn

WORLD = json.loads(os.environ["STAND_IN"])
FOLDER = Path(WORLD["folder"])
CHOSEN = os.environ.get("CUDA_VISIBLE_DEVICES")
SEEN = [int(each) for each in CHOSEN.split(",")] if CHOSEN else [*range(len(WORLD["cards"]))]
MODELS = [WORLD["cards"][number] for number in SEEN]


def note(event, name=""):
    entry = {"event": event, "name": name, "pid": os.getpid(), "card": SEEN[0] if SEEN else None}
    with (FOLDER / "diary").open("a") as diary:
        diary.write(json.dumps(entry) + "\n")


def obey(event, source):
    name, *orders = source.split()
    note(event, name)
    if "crash" in orders:
        os._exit(1)
    while f"hold-{event}" in orders and not (FOLDER / name).exists():
        time.sleep(0.01)


def machine():
    sizes = {"target": "sm_90", "units": 1, "shared_bytes": 1, "cache_bytes": 1}
    return {
        "device": {"name": MODELS[0], **sizes} if MODELS else None,
        "twins": [number for number, model in enumerate(MODELS) if model == MODELS[0]],
        "torch": WORLD["torch"],
        "triton": "0",
    }


def answer(turn, do, source="", sources=(), on_gpu=False, **_):
    note(do)
    if do == "machine":
        return machine()
    if do == "open":
        if on_gpu:
            turn.use(f"stand-in-{SEEN[0]}", settle=lambda: None)
        return {"failure": None, "survey": {}, "needs": {}, "bench": [], "card_use": WORLD["use"]}
    if do == "check":
        obey("compile", source)
        turn.take("shared")
        obey("examine", source)
        with turn.meanwhile("alone"):
            obey("time", source)
            note("timed", source.split()[0])
    for each in sources:
        obey(do, each)
    return {"pid": os.getpid(), "card": SEEN[0] if SEEN else None}


if __name__ == "__main__":
    line = connect()
    turn = Turn(line)
    while True:
        with closing(turn):
            reply = {"answer": answer(turn, **line.receive())}
        line.send(reply)
