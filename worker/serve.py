"""A worker: imports torch once, and then forks one referee after another.

It never sees a task or touches a GPU itself, so each referee starts clean. Run it as
`python -m flopsmith.worker.serve`, inside a sandbox.
"""

import gc
import importlib
import os
import sys
from functools import partial
from pathlib import Path

from flopsmith.protocol.channel import Channel, ChannelClosed, Fault
from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.worker.isolation import linux
from flopsmith.worker.isolation.linux import Descendants, connect, remove_tree

_RESTART = 75
"""The exit status of a referee that was asked to make way for the next."""


def main() -> None:
    channel = connect()
    linux.set_dumpable(False)
    try:
        _import_everything()
    except (ImportError, OSError, EnvironmentFault) as error:
        channel.receive()
        channel.send(Fault("environment", _explain(error)))
        return
    linux.adopt_orphans()
    while (status := linux.wait_for(linux.fork(partial(_be_referee, channel)))) == _RESTART:
        Descendants().kill()
        _clear_folder()
    os._exit(status)


def _import_everything() -> None:
    gc.disable()  # Nothing that an import makes is garbage.
    import torch

    from flopsmith.worker.triton_api.startup import warm_up

    # Dispatch modes and meta tensors import the first two on first use, in every runner.
    for module in ("torch._dynamo", "numpy.testing", "flopsmith.worker.referee.main"):
        importlib.import_module(module)
    warm_up()
    torch.set_num_threads(1)
    gc.freeze()
    gc.enable()


def _be_referee(channel: Channel) -> int:
    from flopsmith.worker.referee.main import Referee
    from flopsmith.worker.triton_api.startup import renew_thread_pool

    linux.die_with_parent()
    renew_thread_pool()
    try:
        Referee(channel).serve()
    except ChannelClosed:
        return 0
    return _RESTART


def _clear_folder() -> None:
    """Removes the last referee's files, but for the compile caches that it saved."""
    from flopsmith.worker.referee.runners import SAVED_CACHE

    for entry in Path.cwd().iterdir():
        if entry.is_dir() and not entry.name.startswith((SAVED_CACHE, ".")):
            remove_tree(entry)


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
