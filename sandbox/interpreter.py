"""The Python that runs a worker on this machine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from flopsmith.files import expanded
from flopsmith.protocol.errors import UsageError
from flopsmith.sandbox.environment import toolchain_environment

_OLDEST = (3, 11)
_REMEDY = "Give --python the interpreter of an environment with torch, such as .venv/bin/python."


def find_interpreter(python: Path | None) -> Path:
    """An absolute path, with links kept: a virtual environment is known by the link's place."""
    if python is None:
        return Path(sys.executable)
    path = expanded(python)
    if path.is_dir():
        path = path / "bin" / "python"
    found = shutil.which(path.absolute()) or shutil.which(path)
    if found is None:
        raise UsageError(f"--python {python} is not a program. {_REMEDY}")
    # A shim, such as pyenv's, needs the user's environment to find the real interpreter.
    answer = _ask(found, "import sys; print(*sys.version_info[:2], sys.executable)")
    words = answer.split(maxsplit=2)
    if len(words) < 3 or not (words[0] + words[1]).isdecimal():
        raise UsageError(f"--python {python} does not run as Python. {_REMEDY}")
    if (int(words[0]), int(words[1])) < _OLDEST:
        raise UsageError(
            f"--python {python} is Python {words[0]}.{words[1]}, and flopsmith needs "
            f"{_OLDEST[0]}.{_OLDEST[1]} or later. {_REMEDY}"
        )
    return Path(words[2])


def python_environment(python: Path, code: Path) -> dict[str, str]:
    """Variables under which `python` finds `code` first, then its own packages and tools."""
    toolchain = toolchain_environment()
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return toolchain | {
        "PATH": os.pathsep.join([toolchain["PATH"], str(python.parent)]),
        "PYTHONPATH": os.pathsep.join([str(code), *(str(Path(p).absolute()) for p in inherited)]),
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE") or str(Path.home() / ".local"),
    }


def _ask(python: str, program: str) -> str:
    try:
        answer = subprocess.run(
            [python, "-c", program],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=30,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return os.fsdecode(answer.stdout).strip().rpartition("\n")[2]
