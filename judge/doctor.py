"""Examines the machine as a worker sees it, and says how to mend what is missing."""

from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from flopsmith.protocol.sandbox import Inventory, Isolation, TakeInventory
from flopsmith.sandbox.choose import choose_sandbox, prefers_docker
from flopsmith.sandbox.docker import engine_version
from flopsmith.sandbox.interface import Cards, Sandbox, WorkerLost, ask_inventory
from flopsmith.sandbox.local import OnThisMachine
from flopsmith.worker.isolation.confinement import PACKAGES
from flopsmith.worker.isolation.linux import has_gpu_device

Status = Literal["ok", "limited", "broken"]

_INSTALL = (
    "Install a GPU build of torch, which brings Triton, or without a GPU 'flopsmith[cpu]'. "
    "Or pass --python with an environment that has them."
)
_TOOL_REMEDIES = {
    "cc": "Triton needs a C compiler to launch on a GPU. Install gcc.",
    "nvcc": "Only translating to CUDA needs it. Install the CUDA toolkit and put it on PATH.",
    "hipcc": "Only translating to HIP needs it. Install ROCm and put it on PATH.",
    "ncu": "Only NVIDIA hardware counters need it. Install Nsight Compute.",
    "rocprofv3": "Only AMD hardware counters need it. Install ROCm's rocprofiler-sdk.",
}


class Finding(BaseModel):
    name: str
    status: Status
    """`limited`: some feature is missing. `broken`: no run can work."""
    found: str
    remedy: str | None = None


def examine_machine(python: Path | None = None) -> list[Finding]:
    sandbox = choose_sandbox("local", python)
    uses_image = prefers_docker(python)
    return [
        *_software(sandbox, uses_image),
        _isolation(sandbox.isolation),
        _engine(uses_image),
        _ray(),
    ]


def _software(sandbox: Sandbox, uses_image: bool) -> Iterator[Finding]:
    lack: Status = "limited" if uses_image else "broken"
    try:
        inventory = ask_inventory(sandbox, TakeInventory())
    except WorkerLost as error:
        remedy = "Check that this Python can import torch, or pass --python with one that can."
        yield Finding(name="python", status=lack, found=str(error), remedy=remedy)
        return
    yield Finding(name="python", status="ok", found=inventory.python)
    for name in (*PACKAGES, *_TOOL_REMEDIES):
        if name in inventory.versions:
            yield Finding(name=name, status="ok", found=inventory.versions[name])
        elif name in PACKAGES:
            yield Finding(name=name, status=lack, found=inventory.errors[name], remedy=_INSTALL)
        else:
            status = lack if name == "cc" and inventory.gpus else "limited"
            yield Finding(name=name, status=status, found="none", remedy=_TOOL_REMEDIES[name])
    yield _gpu(inventory, uses_image)


def _gpu(inventory: Inventory, uses_image: bool) -> Finding:
    if inventory.gpus:
        return Finding(name="gpu", status="ok", found=_cards_in_use(inventory.gpus))
    if uses_image:
        return Finding(name="gpu", status="ok", found="an AMD card, for the container's torch")
    if has_gpu_device():
        found = f"a card is present, but {inventory.errors['gpu']}"
        remedy = (
            "Install the build of torch for this card, or pass --python. If torch sees the card "
            "outside flopsmith, add its driver's folder to FLOPSMITH_SANDBOX_PATHS."
        )
    else:
        found = "none"
        remedy = "Kernels are checked on the CPU and speeds are estimates. Use a GPU to measure."
    return Finding(name="gpu", status="limited", found=found, remedy=remedy)


def _cards_in_use(cards: list[str]) -> str:
    same = [number for number, card in enumerate(cards) if card == cards[0]]
    used = len(OnThisMachine().places(Cards(same, are_amd=False, workers_each=1)))
    listed = ", ".join(f"{cards.count(card)} x {card}" for card in dict.fromkeys(cards))
    if len(cards) == 1:
        return f"{cards[0]}; a run uses this one"
    limit = ", as many as memory allows" if used < len(same) else ""
    return f"{listed}; a run uses up to {used} of the first model{limit}, given that --width"


def _isolation(isolation: Isolation) -> Finding:
    if not isolation.gaps:
        return Finding(name="isolation", status="ok", found=isolation.means)
    return Finding(
        name="isolation",
        status="limited",
        found=" ".join([f"{isolation.means}.", *isolation.gaps]),
        remedy="Full isolation needs unprivileged user namespaces that may mount, and Landlock "
        "(Linux 5.13 or later). A container's or AppArmor's profile can forbid either.",
    )


def _engine(uses_image: bool) -> Finding:
    if engine := engine_version():
        role = ", the default sandbox here" if uses_image else ""
        return Finding(name="engine", status="ok", found=f"Docker {engine}{role}")
    remedy = "Only --sandbox docker needs one. Start Docker, or set DOCKER_HOST."
    return Finding(name="engine", status="limited", found="none", remedy=remedy)


def _ray() -> Finding:
    try:
        return Finding(name="ray", status="ok", found=f"{version('ray')} (no cluster contacted)")
    except PackageNotFoundError:
        remedy = "Only --sandbox ray needs it. Install 'flopsmith[ray]'."
        return Finding(name="ray", status="limited", found="none", remedy=remedy)
