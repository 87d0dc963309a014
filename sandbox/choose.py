"""Turns `--sandbox` and `--python` into a sandbox."""

import importlib.util
import re
import sys
from pathlib import Path
from typing import Literal

from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.sandbox.cluster.sandbox import RaySandbox
from flopsmith.sandbox.host import HostSandbox
from flopsmith.sandbox.interface import Isolation, Sandbox
from flopsmith.sandbox.interpreter import find_interpreter
from flopsmith.sandbox.local import local_sandbox
from flopsmith.worker.isolation import limits

SandboxKind = Literal["auto", "local", "docker", "ray", "process"]

_PROCESS = Isolation(
    "process", "no isolation", ("Kernels can reach your files, your processes and the network.",)
)


def choose_sandbox(kind: SandboxKind, python: Path | None = None) -> Sandbox:
    """Raises `UsageError` for a bad `python`, and `EnvironmentFault` with no engine or cluster."""
    if sys.platform != "linux":
        raise EnvironmentFault("flopsmith runs on Linux only, as Triton does. Use WSL 2 or a VM.")
    limits.runner_memory()  # A bad setting is refused here, not in a dying worker.
    if kind == "ray":
        return RaySandbox(python)
    if kind == "docker" or (kind == "auto" and prefers_docker(python)):
        return _docker_sandbox(python)
    interpreter = find_interpreter(python)
    if kind == "process":
        return HostSandbox(_PROCESS, interpreter, confines_runners=False)
    return local_sandbox(interpreter)


def prefers_docker(python: Path | None = None) -> bool:
    """Whether `auto` means `docker`: an AMD card is here that only an image's torch can drive."""
    if python is not None or not Path("/dev/kfd").exists() or _torch_is_rocm():
        return False
    from flopsmith.sandbox.container.engine import engine_version
    from flopsmith.sandbox.container.gpus import has_amd

    return has_amd() and engine_version() is not None


def _torch_is_rocm() -> bool:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    version = Path(spec.origin).with_name("version.py")
    return version.exists() and bool(re.search(r"^hip\b.*= *['\"]", version.read_text(), re.M))


def _docker_sandbox(python: Path | None) -> Sandbox:
    if python is not None:
        raise UsageError(
            "--python does not go with --sandbox docker, which uses the image's Python. "
            "Drop one, or choose the image with FLOPSMITH_BASE_IMAGE."
        )
    from flopsmith.sandbox.container.sandbox import DockerSandbox  # The SDK is slow to import.

    return DockerSandbox()
