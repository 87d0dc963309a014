"""A worker that reports the packages, GPUs and tools that a kernel would find."""

import importlib
import platform
import re
import shutil
import subprocess
import sys

from flopsmith.protocol.codec import Message
from flopsmith.worker.isolation import visible
from flopsmith.worker.isolation.linux import connect

_TOOLS = ("cc", "nvcc", "hipcc", "ncu", "rocprofv3")
_USUAL_FOLDERS = "/usr/local/cuda/bin:/opt/rocm/bin"


def _take_inventory() -> Message:
    packages = {name: _package(name) for name in visible.PACKAGES}
    return {
        "python": f"{platform.python_version()} at {sys.executable}",
        "packages": packages,
        "gpu": _gpus() if "version" in packages["torch"] else {"error": "torch is missing"},
        "tools": {name: _tool(name) for name in _TOOLS},
    }


def _package(name: str) -> Message:
    try:
        return {"version": str(importlib.import_module(name).__version__)}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


def _gpus() -> Message:
    import torch

    if not (torch.version.hip or torch.version.cuda):
        return {"error": "this torch is a CPU build"}
    try:
        torch.ones(1, device="cuda").item()  # A card can be listed and still refuse to run.
        return {"cards": [_card(index) for index in range(torch.cuda.device_count())]}
    except Exception as error:
        return {"error": str(error).partition("\n")[0]}


def _card(index: int) -> str:
    import torch

    card = torch.cuda.get_device_properties(index)
    target = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    return f"{card.name} ({target}, {card.total_memory / 2**30:.0f} GB)"


def _tool(name: str) -> str | None:
    path = shutil.which(name) or shutil.which(name, path=_USUAL_FOLDERS)
    if path is None:
        return None
    try:
        answer = subprocess.run([path, "--version"], capture_output=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    version = re.search(rb"\d+(\.\d+)+", answer.stdout + answer.stderr)
    return f"{version[0].decode()} at {path}" if version else path


if __name__ == "__main__":
    line = connect()
    line.receive()
    line.send(_take_inventory())
