"""A worker that answers one request: whether its sandbox works, or what a kernel would find."""

import importlib.util
import platform
import re
import subprocess
import sys
from contextlib import suppress

from flopsmith.protocol.codec import decode
from flopsmith.protocol.sandbox import Inventory, Probe, ProbeReport, TakeInventory
from flopsmith.worker.isolation import landlock, linux
from flopsmith.worker.isolation.confinement import PACKAGES
from flopsmith.worker.vendor_tool import find_tool

_TOOLS = ("cc", "nvcc", "hipcc", "ncu", "rocprofv3")


def _probe() -> ProbeReport:
    missing = [name for name in PACKAGES if importlib.util.find_spec(name) is None]
    if version := landlock.abi():  # As a runner will.
        linux.drop_privileges()
        landlock.restrict(read=[], use=[], own=[])
    return ProbeReport(version, missing)


def _take_inventory() -> Inventory:
    versions, errors, gpus = {}, {}, []
    for name in PACKAGES:
        try:
            versions[name] = str(importlib.import_module(name).__version__)
        except Exception as error:
            errors[name] = f"{type(error).__name__}: {error}"
    try:
        gpus = _gpus()
    except Exception as error:
        errors["gpu"] = str(error).partition("\n")[0]
    versions |= {name: version for name in _TOOLS if (version := _tool_version(name))}
    return Inventory(f"{platform.python_version()} at {sys.executable}", versions, gpus, errors)


def _gpus() -> list[str]:
    import torch

    if not (torch.version.hip or torch.version.cuda):
        raise RuntimeError("this torch is a CPU build")
    torch.ones(1, device="cuda").item()  # A card can be listed and still refuse to run.
    gpus = []
    for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
        target = gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
        gpus.append(f"{gpu.name} ({target.split(':')[0]}, {gpu.total_memory / 2**30:.0f} GB)")
    return gpus


def _tool_version(name: str) -> str | None:
    if path := find_tool(name):
        with suppress(OSError, subprocess.SubprocessError):
            said = subprocess.run([path, "--version"], capture_output=True, timeout=20, check=True)
            version = re.search(rb"\d+(\.\d+)+", said.stdout + said.stderr)
            return f"{version[0].decode()} at {path}" if version else path
    return None


def main() -> None:
    channel = linux.connect()
    request: Probe | TakeInventory = decode(Probe | TakeInventory, channel.receive())
    if isinstance(request, Probe):
        channel.send(request.answer(_probe()))
    else:
        channel.send(request.answer(_take_inventory()))


if __name__ == "__main__":
    main()
