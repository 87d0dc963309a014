"""Run folders as a finished run leaves them, made without a judge."""

import ast
import os
import subprocess
import sys
from pathlib import Path

from rich.console import Console

from flopsmith.export.outcome import show_export
from flopsmith.formats.task import Origin, TaskSources
from flopsmith.judge.verdict import Speed, Verdict
from flopsmith.report.result import Best, Result, RunDevice, Spend
from flopsmith.store.run_folder import Manifest
from tests.support.machine import ROOT

CASES = Path(__file__).parent / "cases"
HOSTILE = 'axpy é """ \\\nraise SystemExit'
NO_CARD = RunDevice(name="MI300X", target="gfx942", present=False, torch="2.13.0", triton="3.9.0")
H100 = RunDevice(
    name="NVIDIA H100", target="sm_90", present=True, torch="2.11.0+cu130", triton="3.6.0"
)


def task_in(folder: Path, name: str | None = None) -> TaskSources:
    files = {
        str(file.relative_to(folder)): file.read_text() for file in sorted(folder.rglob("*.py"))
    }
    files.pop("winner.py", None)
    if "kernel.py" in files:
        start, origin = files.pop("kernel.py"), Origin.of("folder", folder / "kernel.py")
    else:
        start, origin = files["original.py"], Origin.of("function", folder / "original.py")
    return TaskSources(name=name or folder.name, files=files, start=start, origin=origin)


def finished_run(
    folder: Path, task: TaskSources, winner: str, device: RunDevice = NO_CARD, status: str = "done"
) -> Path:
    speed = Speed(speedup=1.5, basis="estimated", time_us=2, start_us=3)
    best = Best(file="best.py", verdict=Verdict(correct=True, speed=speed), attempt=1)
    about = {"run": "r", "task": task.name, "model": "builtin", "device": device, "status": status}
    result = Result(**about, best=best, attempts=[], usage=Spend())
    manifest = Manifest(name="r", owner="test", settings={}, task=task)
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(manifest.model_dump_json())
    (folder / "result.json").write_text(result.model_dump_json())
    (folder / "best.py").write_text(winner)
    return folder


def shown(export):
    show_export(export, console := Console(record=True, width=400))
    return console.export_text()


def packages_in(file):
    """Those that it imports, without the standard library."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


def python(*arguments, cwd=ROOT, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def library_winner(start: str) -> str:
    """As a whole-file reply: one change that is judged, one that is not, and the end dropped."""
    winner = start.replace("x * w * gain", "x * (w * gain)").replace("x + 1", "1 + x")
    return winner[: winner.index("\n\nif __name__")]
