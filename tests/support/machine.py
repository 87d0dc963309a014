"""What this machine offers the tests."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.worker.isolation.linux import has_gpu_device

ROOT = Path(__file__).parents[2]
CASES = ROOT / "tests" / "cases"


@cache
def has_gpu() -> bool:
    probe = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    return has_gpu_device() and subprocess.run(probe, check=False).returncode == 0


@cache
def sandbox_kind() -> str:
    """`local`, unless this machine can isolate nothing and would refuse model-written code."""
    return "local" if choose_sandbox("local").isolation.admits_model_code else "process"


def flopsmith(*arguments, env=None, cwd=ROOT, timeout=300) -> subprocess.CompletedProcess:
    """The command line, as a user runs it."""
    return subprocess.run(
        [sys.executable, "-m", "flopsmith", *map(str, arguments)],
        env=os.environ | (env or {}),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
