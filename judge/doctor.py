"""Checks a machine from inside its sandbox, judges a kernel there, and says how to mend a fault."""

import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, computed_field

from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge, WrongStart
from flopsmith.judge.verdict import Verdict
from flopsmith.profiler.units import time_text
from flopsmith.protocol.errors import EnvironmentFault, FlopsmithError
from flopsmith.protocol.sandbox import Inventory, Isolation, TakeInventory
from flopsmith.sandbox.choose import SandboxKind, choose_sandbox
from flopsmith.sandbox.docker import engine_version
from flopsmith.sandbox.environment import reported_variables
from flopsmith.sandbox.interface import Cards, Sandbox, WorkerLost, ask_inventory
from flopsmith.version import __version__
from flopsmith.worker.isolation import landlock
from flopsmith.worker.isolation.confinement import PACKAGES
from flopsmith.worker.isolation.linux import has_gpu_device

Status = Literal["ok", "limited", "broken"]

_TASK = "swiglu"
_KERNEL_SECONDS = 60.0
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
_REPORT = "Please report this, with the output of `flopsmith doctor --json`."


class Diagnostic(BaseModel):
    name: str
    status: Status
    """`limited`: some feature is missing. `broken`: no run can work."""
    found: str
    remedy: str | None = None


class MachineReport(BaseModel):
    findings: list[Diagnostic]
    system: dict[str, str] = {}
    variables: dict[str, str] = {}
    verdict: Verdict | None = None
    """On a built-in kernel. On a GPU it is timed against itself."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def can_run(self) -> bool:
        return all(finding.status != "broken" for finding in self.findings)

    def as_public_json(self) -> str:
        """With `~` for anyone's home folder, so that it can be pasted into a bug report."""
        homes = {re.escape(str(home)) for home in (Path.home(), Path.home().resolve())} - {"/"}
        either = "|".join([*homes, r"/(home|Users)/[^/\s\"':\\]+"])
        return re.sub(rf"({either})(?![\w-])", "~", self.model_dump_json(indent=2))

    def add(self, name: str, status: Status, found: str, remedy: str | None = None) -> None:
        self.findings.append(Diagnostic(name=name, status=status, found=found, remedy=remedy))


def check_machine(kind: SandboxKind = "auto", python: Path | None = None) -> MachineReport:
    """Raises `UsageError` for bad arguments. What the machine lacks is in the report."""
    report = MachineReport(findings=[], system=dict(_system()), variables=reported_variables())
    try:
        sandbox = choose_sandbox(kind, python)
        _check_isolation(report, sandbox.isolation)
        _check_software(report, sandbox, ask_inventory(sandbox, TakeInventory()))
    except WorkerLost as error:
        remedy = "Check that this Python can import torch, or pass --python with one that can."
        report.add("python", "broken", str(error), remedy)
    except EnvironmentFault as error:
        report.add("sandbox", "broken", f"--sandbox {kind} cannot start a worker.", str(error))
    if report.can_run:
        _check_a_kernel(report, sandbox, python)
    _check_other_sandboxes(report)
    return report


def _system() -> Iterator[tuple[str, str]]:
    yield "flopsmith", __version__
    yield "platform", platform.platform()
    yield "landlock", str(landlock.abi() if sys.platform == "linux" else 0)
    yield "cores", str(os.cpu_count())
    for driver in ("amdgpu", "nvidia"):
        with suppress(OSError):
            yield driver, Path("/sys/module", driver, "version").read_text().strip()


def _check_isolation(report: MachineReport, isolation: Isolation) -> None:
    if not isolation.gaps:
        return report.add("isolation", "ok", str(isolation))
    remedy = (
        "Full isolation needs unprivileged user namespaces that may mount, and the Landlock of "
        "Linux 6.12 or later. A container's or AppArmor's profile can forbid either."
    )
    return report.add("isolation", "limited", " ".join([f"{isolation}.", *isolation.gaps]), remedy)


def _check_software(report: MachineReport, sandbox: Sandbox, inventory: Inventory) -> None:
    report.add("python", "ok", inventory.python)
    for name in (*PACKAGES, *_TOOL_REMEDIES):
        if name in inventory.versions:
            report.add(name, "ok", inventory.versions[name])
        elif name in PACKAGES:
            report.add(name, "broken", inventory.errors[name], _INSTALL)
        else:
            is_needed = name == "cc" and inventory.gpus
            report.add(name, "broken" if is_needed else "limited", "none", _TOOL_REMEDIES[name])
    if inventory.gpus:
        report.add("gpu", "ok", _cards_in_use(inventory.gpus, sandbox))
    elif has_gpu_device():
        remedy = (
            "Install the build of torch for this card, or pass --python. If torch sees the card "
            "outside flopsmith, add its driver's folder to FLOPSMITH_SANDBOX_PATHS."
        )
        report.add("gpu", "limited", f"a card is present, but {inventory.errors['gpu']}", remedy)
    else:
        remedy = "Kernels are checked on the CPU and speeds are estimates. Use a GPU to measure."
        report.add("gpu", "limited", "none", remedy)


def _cards_in_use(cards: list[str], sandbox: Sandbox) -> str:
    if len(cards) == 1:
        return f"{cards[0]}; a run uses this one"
    same = [number for number, card in enumerate(cards) if card == cards[0]]
    used = len(sandbox.places(Cards(same, are_amd=False, workers_each=1)))
    listed = ", ".join(f"{cards.count(card)} x {card}" for card in dict.fromkeys(cards))
    limit = ", as many as memory allows" if used < len(same) else ""
    return f"{listed}; a run uses up to {used} of the first model{limit}, given that --width"


def _check_a_kernel(report: MachineReport, sandbox: Sandbox, python: Path | None) -> None:
    outcome = _judge_a_kernel(sandbox)
    if isinstance(outcome, str):
        remedy = "Check that the driver, torch and Triton suit this card and each other."
        # The kernel is our own, so it may run with no isolation.
        is_local = sandbox.isolation.name == "local"
        if is_local and isinstance(_judge_a_kernel(choose_sandbox("process", python)), Verdict):
            remedy = (
                "It works with no isolation, so the sandbox is the cause. Add a folder that is "
                "missing there to FLOPSMITH_SANDBOX_PATHS, or use --sandbox docker."
            )
        return report.add("judge", "broken", outcome, f"{remedy} {_REPORT}")
    report.verdict, speed = outcome, outcome.speed
    report.add("judge", "ok", f"{_TASK}, a built-in kernel, compiles and is correct")
    if speed is None:
        return report.add("timing", "limited", " ".join(outcome.warnings), _REPORT)
    found = f"{time_text(speed.time_us)} ({speed.basis})"
    if speed.low and speed.high:
        found += f", and {speed.speedup:.3f}x ({speed.low:.3f} to {speed.high:.3f}) against itself"
    if speed.standing in ("faster", "slower"):
        remedy = f"That should be 1. Stop other programs on the GPU. If there are none: {_REPORT}"
        return report.add("timing", "limited", found, remedy)
    if "no_trace" in outcome.codes:
        remedy = "Without PyTorch's profiler, times are coarser and fewer cheats are seen."
        return report.add("timing", "limited", f"{found}, with no GPU trace", f"{remedy} {_REPORT}")
    return report.add("timing", "ok", found)


def _judge_a_kernel(sandbox: Sandbox) -> Verdict | str:
    """As `flopsmith check` does. Returns the verdict if it is correct, and else the cause."""
    task = read_task(_TASK)
    try:
        with SandboxedJudge.alone(task, sandbox, timeout=_KERNEL_SECONDS) as judge:
            verdict = judge.check(task.start)
    except WrongStart as wrong:
        verdict = Verdict.refusal(wrong.failure)
    except FlopsmithError as error:
        return str(error)
    if failure := verdict.failure:
        return f"A correct kernel is refused ({failure.kind}): {failure.message}"
    return verdict


def _check_other_sandboxes(report: MachineReport) -> None:
    if engine := engine_version():
        report.add("engine", "ok", f"Docker {engine}")
    else:
        remedy = "Only --sandbox docker needs one. Start Docker, or set DOCKER_HOST."
        report.add("engine", "limited", "none", remedy)
    try:
        report.add("ray", "ok", version("ray"))
    except PackageNotFoundError:
        remedy = "Only --sandbox ray needs it. Install 'flopsmith[ray]'."
        report.add("ray", "limited", "none", remedy)
