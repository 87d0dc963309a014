"""The worker: becomes the referee, after forking the parent of all runners.

Run as `python -m flopsmith.worker.serve`, inside a sandbox.
"""

import gc
import os
import sys

from flopsmith.worker.errors import EnvironmentFault
from flopsmith.worker.process.link import connect
from flopsmith.worker.process.turn import Turn
from flopsmith.worker.wire import ChannelClosed


def main() -> None:
    channel = connect()
    gc.disable()  # Nothing that an import makes is garbage.
    try:
        try:
            from flopsmith.worker.referee.desk import Desk

            desk = Desk(Turn(channel))
        except (ImportError, OSError, EnvironmentFault) as error:
            channel.receive()
            channel.send({"error": _explain(error), "exit_code": EnvironmentFault.exit_code})
            return
        while True:
            channel.send(desk.answer(channel.receive()))
    except ChannelClosed:
        os._exit(0)  # Without waiting for compiles that nobody wants any more.


def _explain(error: Exception) -> str:
    if isinstance(error, EnvironmentFault):
        return str(error)
    return (
        f"{sys.executable} cannot load torch, Triton and NumPy: {error}. With no GPU, run "
        "`pip install torch triton numpy`; with one, install the GPU build of torch, or name a "
        "Python that has it with --python."
    )


if __name__ == "__main__":
    main()
