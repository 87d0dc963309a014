"""Finds the Ray cluster, and starts a driver that joins it."""

import importlib.util
import os
import re
import socket
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from flopsmith.protocol.codec import Message
from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.sandbox.connection import start_subprocess_worker
from flopsmith.sandbox.interface import Worker, WorkerLost

_KNOCK_SECONDS = 3.0
_JOIN_SECONDS = 30.0
_PASSED_ON = re.compile(r"RAY_\w+|PATH|HOME|USER|TMPDIR|LANG|LD_LIBRARY_PATH")
_REMEDY = (
    "flopsmith starts none: set RAY_ADDRESS to the HOST:PORT of one that is running "
    "(`ray start --head` makes one), or use --sandbox local."
)


def cluster_address() -> str:
    if importlib.util.find_spec("ray") is None:
        raise EnvironmentFault("--sandbox ray needs Ray. Run `pip install 'flopsmith[ray]'`.")
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        with suppress(Exception):  # Ray Client does not tell.
            return str(ray.get_runtime_context().gcs_address)
    return os.environ.get("RAY_ADDRESS", "").strip() or "auto"


def join(address: str) -> tuple[Worker, list[Message]]:
    """A driver, and the nodes that are alive."""
    if known := _last_started() if address == "auto" else address:
        _knock(known)
    environment = {name: value for name, value in os.environ.items() if _PASSED_ON.fullmatch(name)}
    environment |= {
        "PYTHONPATH": os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path),
        "RAY_ADDRESS": address,
        "RAY_USAGE_STATS_ENABLED": "0",
        # Else, under `uv run`, Ray uploads the working directory, with any keys in it.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }
    command = [sys.executable, "-m", "flopsmith.sandbox.cluster.driver"]
    driver = start_subprocess_worker(command, Path("/"), environment)
    try:
        answer = driver.ask({"do": "join", "address": address}, _JOIN_SECONDS)
    except WorkerLost as lost:
        answer = {"error": str(lost)[-1000:]}
    if "error" in answer:
        driver.stop()
        raise EnvironmentFault(f"No Ray cluster answers ({address}). {_REMEDY}\n{answer['error']}")
    return driver, answer["nodes"]


def _last_started() -> str | None:
    """Where `auto` leads if no head runs here: to the last `ray start`, which may have died."""
    for name in Path("/proc").glob("[0-9]*/comm"):
        with suppress(OSError):
            if name.read_bytes() == b"gcs_server\n":
                return None
    folder = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    try:
        return Path(folder, "ray", "ray_current_cluster").read_text().strip()
    except OSError:
        return None


def _knock(address: str) -> None:
    """Ray itself tries a dead address for minutes, and takes `local` as an order to start one."""
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        port = url.port or (10001 if url.scheme == "ray" else None)
        if url.scheme not in ("", "ray") or not url.hostname or port is None:
            raise ValueError("that is neither HOST:PORT nor ray://HOST:PORT")
        socket.create_connection((url.hostname, port), _KNOCK_SECONDS).close()
    except (OSError, ValueError) as error:
        raise EnvironmentFault(
            f"No Ray cluster answers at {address}: {error}. {_REMEDY}"
        ) from error
