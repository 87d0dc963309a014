"""Turns `--sandbox` and `--python` into a sandbox."""

import importlib.util
import pkgutil
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.sandbox.interface import Sandbox
from flopsmith.worker.isolation import limits

# Each takes `--python` and returns a `Sandbox`. By name, as Docker's SDK is slow to import.
SANDBOXES = {
    "local": "flopsmith.sandbox.local:local_sandbox",
    "docker": "flopsmith.sandbox.docker:DockerSandbox",
    "ray": "flopsmith.sandbox.ray:RaySandbox",
    "process": "flopsmith.sandbox.local:process_sandbox",
}

if TYPE_CHECKING:
    SandboxKind = str
else:  # For pydantic, which checks a setting against it.
    SandboxKind = Literal[("auto", *SANDBOXES)]


def choose_sandbox(kind: SandboxKind, python: Path | None = None) -> Sandbox:
    """Raises `UsageError` for a bad `python`, and `EnvironmentFault` with no engine or cluster."""
    if sys.platform != "linux":
        raise EnvironmentFault("flopsmith runs on Linux only, as Triton does. Use WSL 2 or a VM.")
    limits.runner_memory()  # A bad setting is refused here, not in a dying worker.
    if kind == "auto":
        kind = "docker" if prefers_docker(python) else "local"
    if kind not in SANDBOXES:
        raise UsageError(f"--sandbox {kind} is unknown. Choose from auto, {', '.join(SANDBOXES)}.")
    sandbox: Sandbox = pkgutil.resolve_name(SANDBOXES[kind])(python)
    return sandbox


def prefers_docker(python: Path | None = None) -> bool:
    """Whether `auto` means `docker`: an AMD card is here that only an image's torch can drive."""
    if python is not None or not Path("/dev/kfd").exists() or _torch_is_rocm():
        return False
    from flopsmith.sandbox.docker import engine_version, has_amd

    return has_amd() and engine_version() is not None


def _torch_is_rocm() -> bool:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    version = Path(spec.origin).with_name("version.py")
    return version.exists() and bool(re.search(r"^hip\b.*= *['\"]", version.read_text(), re.M))
