"""How a worker's container is locked down."""

import os
from typing import Any

from docker.models.images import Image
from docker.types import LogConfig, Mount

from flopsmith.sandbox.container.gpus import gpu_options
from flopsmith.sandbox.environment import worker_environment
from flopsmith.sandbox.interface import Place
from flopsmith.worker.isolation import limits

LABEL = "flopsmith.worker"
CODE_FOLDER = "/flopsmith"
_SCRATCH = "/scratch"
_NOBODY = 65534


def container_options(image: Image, module: str, place: Place) -> dict[str, Any]:
    runner = limits.runner_memory()
    # A backstop for the whole container. Each runner meets its own limit first.
    memory = min(4 * runner + 4 * limits.GB, limits.machine_memory() * 7 // 8)
    shared = os.environ.get("FLOPSMITH_SANDBOX_PATHS", "")
    environment = worker_environment(_SCRATCH, place) | {
        "PYTHONPATH": _python_path(image),
        "FLOPSMITH_MEMORY_MB": str(runner // limits.MB),
        "FLOPSMITH_SANDBOX_PATHS": shared,
    }
    return gpu_options() | {
        "entrypoint": ["python3", "-m", "flopsmith.worker.isolation.relay"],
        "command": [module],
        "environment": environment,
        "working_dir": _SCRATCH,
        "labels": [LABEL],
        # Together: the container ends and is removed when our connection to it closes.
        "stdin_open": True,
        "auto_remove": True,
        "log_config": LogConfig(type="none"),
        "network_mode": "none",
        "user": f"{_NOBODY}:{_NOBODY}",
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges"],
        "read_only": True,
        "mounts": [
            Mount(CODE_FOLDER, None),  # Its files are root's, so the worker cannot change them.
            *(Mount(path, path, "bind", read_only=True) for path in shared.split(":") if path),
        ],
        "tmpfs": {_SCRATCH: f"exec,uid={_NOBODY},gid={_NOBODY},size={memory}"},
        "shm_size": 256 * limits.MB,
        "mem_limit": memory,
        "memswap_limit": memory,
        "pids_limit": 2 * limits.MAX_THREADS,
    }


def _python_path(image: Image) -> str:
    settings = dict(entry.partition("=")[::2] for entry in image.attrs["Config"].get("Env") or ())
    return ":".join(filter(None, [CODE_FOLDER, settings.get("PYTHONPATH")]))
