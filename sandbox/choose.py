"""Turns `--sandbox` and `--python` into a sandbox."""

import sys
from pathlib import Path
from typing import Literal

from flopsmith.sandbox.host import HostSandbox
from flopsmith.sandbox.interface import Isolation, Sandbox
from flopsmith.sandbox.interpreter import find_interpreter
from flopsmith.sandbox.local import local_sandbox
from flopsmith.worker.errors import EnvironmentFault
from flopsmith.worker.process import limits

SandboxKind = Literal["auto", "local", "docker", "process"]

_PROCESS = Isolation(
    "process", "no isolation", ("Kernels can reach your files, your processes and the network.",)
)


def choose_sandbox(kind: SandboxKind, python: Path | None = None) -> Sandbox:
    """Raises `UsageError` for a bad `python`, and `EnvironmentFault` when there is no engine."""
    if sys.platform != "linux":
        raise EnvironmentFault("flopsmith runs on Linux only, as Triton does. Use WSL 2 or a VM.")
    limits.runner_memory()  # A bad setting is refused here, not in a dying worker.
    interpreter = find_interpreter(python)
    if kind == "process":
        return HostSandbox(_PROCESS, interpreter, confines_runners=False)
    return local_sandbox(interpreter)
