"""`docker`: a container for each worker. No file of this machine is in it unless asked for."""

import hashlib
import io
import logging
import os
import re
import socket
import tarfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import docker
from docker.errors import APIError, DockerException, ImageNotFound
from docker.models.containers import Container
from docker.models.images import Image
from docker.types import DeviceRequest, LogConfig, Mount
from docker.utils.socket import STDOUT, SocketError, frames_iter

from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.protocol.sandbox import Isolation, Probe
from flopsmith.sandbox import environment
from flopsmith.sandbox.connection import ChannelWorker
from flopsmith.sandbox.interface import Place, Worker, WorkerLost, ask_inventory
from flopsmith.sandbox.local import OnThisMachine, gaps_between_runners
from flopsmith.worker.isolation import limits
from flopsmith.worker.isolation.linux import Tail

LABEL = "flopsmith.worker"
DEVICE_FOLDER = Path("/dev")
TOPOLOGY_FOLDER = Path("/sys/class/kfd/kfd/topology/nodes")

_DOCKERFILE = Path(__file__).with_name("Dockerfile.rocm")
_NVIDIA_BASE = "pytorch/pytorch:2.10.0-cuda12.8-cudnn9-devel"
_CODE_FOLDER, _SCRATCH = "/flopsmith", "/scratch"
_NOBODY = 65534
_MOST_INTEGRATED_SIMDS = 32
_REMOVAL_SECONDS = 30.0
_ABANDONED_SECONDS = 60
_REMEDY = (
    "The image needs python3 (3.11 or later) on its PATH, for a user that is not root, and an "
    "NVIDIA card needs the NVIDIA Container Toolkit. --sandbox local needs neither."
)


class DockerSandbox(OnThisMachine):
    def __init__(self, python: Path | None) -> None:
        """Builds the image if need be, and tries it. Raises `EnvironmentFault`."""
        if python is not None:
            raise UsageError(
                "--python does not go with --sandbox docker, which uses the image's Python. "
                "Drop one, or choose the image with FLOPSMITH_BASE_IMAGE."
            )
        with _faults(
            "No Docker engine answers",
            "Start one and check that you may use its socket, or set DOCKER_HOST; "
            "--sandbox local needs none.",
        ):
            self._client = docker.from_env()
            self._client.ping()
        self._image = _ensure_image(self._client)
        self._remove_abandoned()
        try:
            abi = ask_inventory(self, Probe()).landlock
        except WorkerLost as error:
            raise EnvironmentFault(f"The image cannot run a worker. {_REMEDY}\n{error}") from error
        means = "a container + Landlock" if abi else "a container"
        self.isolation = Isolation("docker", means, tuple(gaps_between_runners(abi)))

    def start(self, module: str, place: Place | None = None) -> Worker:
        with ExitStack() as undo, _faults("The container did not start", _REMEDY):
            options = _container_options(self._image, module, place or Place())
            container = self._client.containers.create(self._image, **options)
            undo.callback(_remove, container)
            container.put_archive(_CODE_FOLDER, _code_archive())
            streams = undo.enter_context(closing(_Streams(container)))
            container.start()
            undo_later = undo.pop_all()

        def clean_up() -> str:
            undo_later.close()
            return "ended, or its container was removed"

        return ChannelWorker(streams.socket, streams.output, clean_up)

    def _remove_abandoned(self) -> None:
        # A container removes itself only once started, and `kill -9` can come just before that.
        with suppress(DockerException, OSError):
            unstarted: dict[str, Any] = {"label": LABEL, "status": "created"}
            for container in self._client.containers.list(all=True, filters=unstarted, sparse=True):
                if container.attrs["Created"] < time.time() - _ABANDONED_SECONDS:
                    _remove(container)


def engine_version() -> str | None:
    """None when no engine answers."""
    with suppress(DockerException, OSError), closing(docker.from_env(timeout=5)) as client:
        return str(client.version()["Version"])
    return None


def has_amd() -> bool:
    """Whether a container should get AMD's GPUs. Integrated graphics give way to an NVIDIA card."""
    if not (DEVICE_FOLDER / "kfd").exists():
        return False
    simds: list[str] = []
    for node in TOPOLOGY_FOLDER.glob("*/properties"):
        with suppress(OSError):  # A GPU outside our cgroup cannot be read.
            simds += re.findall(r"^simd_count (\d+)$", node.read_text(), re.MULTILINE)
    return not _has_nvidia() or max(map(int, simds), default=0) > _MOST_INTEGRATED_SIMDS


def gpu_options() -> dict[str, Any]:
    """The options that let a container reach this machine's GPUs. Empty without one."""
    if has_amd():
        nodes = [DEVICE_FOLDER / "kfd", *sorted(DEVICE_FOLDER.glob("dri/renderD*"))]
        return {
            "devices": [f"{node}:/dev/{node.relative_to(DEVICE_FOLDER)}:rw" for node in nodes],
            # By number: the image may lack `render`, or number it differently.
            "group_add": sorted({str(node.stat().st_gid) for node in nodes}),
        }
    request = DeviceRequest(count=-1, capabilities=[["gpu", "compute", "utility"]])
    return {"device_requests": [request]} if _has_nvidia() else {}


def _has_nvidia() -> bool:
    return (DEVICE_FOLDER / "nvidiactl").exists()


@contextmanager
def _faults(what: str, remedy: str) -> Iterator[None]:
    """Turns the engine's errors into ours. Those of the connection are `OSError`s."""
    try:
        yield
    except (DockerException, OSError) as error:
        cause = str(getattr(error, "explanation", None) or error).rstrip(". \n")
        raise EnvironmentFault(f"{what}: {cause}. {remedy}") from error


def _ensure_image(client: docker.DockerClient) -> Image:
    """A ready image, or `Dockerfile.rocm` built on first use."""
    if ready := os.environ.get("FLOPSMITH_IMAGE"):
        with _faults(f"FLOPSMITH_IMAGE={ready} cannot be used", "Pull or build it, or unset it."):
            return client.images.get(ready)
    default = _NVIDIA_BASE if _has_nvidia() and not has_amd() else None
    base = os.environ.get("FLOPSMITH_BASE_IMAGE") or default
    dockerfile = _DOCKERFILE.read_bytes()
    tag = "flopsmith:" + hashlib.sha256(dockerfile + str(base).encode()).hexdigest()[:12]
    with _faults(
        "The sandbox image could not be built",
        "Set FLOPSMITH_BASE_IMAGE to an image with torch and Triton that the engine can get, "
        "or use --sandbox local.",
    ):
        with suppress(ImageNotFound):
            return client.images.get(tag)
        logging.getLogger(__name__).warning(
            "Building the sandbox image %s, once. Its base may be a download of many GB.", tag
        )
        arguments = {"BASE_IMAGE": base} if base else {}
        return client.images.build(
            fileobj=io.BytesIO(dockerfile), tag=tag, buildargs=arguments, rm=True, forcerm=True
        )[0]


def _container_options(image: Image, module: str, place: Place) -> dict[str, Any]:
    """How a worker's container is locked down."""
    runner = limits.runner_memory()
    # A backstop for the whole container. Each runner meets its own limit first.
    memory = min(4 * runner + 4 * limits.GB, limits.machine_memory() * 7 // 8)
    # A link in a folder that is mounted needs only its target.
    own = (path for path in place.readable if str(Path(path).parent) not in place.readable)
    paths = [*os.environ.get("FLOPSMITH_SANDBOX_PATHS", "").split(":"), *own]
    real = (os.path.realpath(path) for path in place.readable)
    shared = ":".join(filter(None, dict.fromkeys([*paths, *real])))
    of_image = dict(entry.partition("=")[::2] for entry in image.attrs["Config"].get("Env") or ())
    variables = environment.worker_environment(_SCRATCH, place) | {
        "PYTHONPATH": ":".join(filter(None, [_CODE_FOLDER, of_image.get("PYTHONPATH")])),
        "FLOPSMITH_MEMORY_MB": str(runner // limits.MB),
        "FLOPSMITH_SANDBOX_PATHS": shared,
    }
    return gpu_options() | {
        "entrypoint": ["python3", "-m", "flopsmith.worker.isolation.launcher", "--in-container"],
        "command": [module],
        "environment": variables,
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
            Mount(_CODE_FOLDER, None),  # Its files are root's, so the worker cannot change them.
            *(Mount(path, path, "bind", read_only=True) for path in shared.split(":") if path),
        ],
        "tmpfs": {_SCRATCH: f"exec,uid={_NOBODY},gid={_NOBODY},size={memory}"},
        "shm_size": 256 * limits.MB,
        "mem_limit": memory,
        "memswap_limit": memory,
        "pids_limit": 2 * limits.MAX_THREADS,
    }


def _code_archive() -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, content in environment.worker_files().items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return archive.getvalue()


def _remove(container: Container) -> None:
    """Returns when it is gone."""
    deadline = time.monotonic() + _REMOVAL_SECONDS
    with suppress(DockerException, OSError):  # It is gone, or the engine is.
        while time.monotonic() < deadline:
            with suppress(APIError):  # The engine may be removing it already.
                container.remove(force=True, v=True)
            container.reload()
            time.sleep(0.02)


class _Streams:
    """A container's stdin and stdout as one socket, and the end of its stderr.

    Make it before the container starts, so that nothing is missed.
    """

    def __init__(self, container: Container) -> None:
        wanted = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
        # Kept, because the connection closes with it.
        self._response = container.attach_socket(params=wanted)
        self._engine: Any = getattr(self._response, "_sock", self._response)
        self.socket, self._far_end = socket.socketpair()
        self.output = Tail()
        self._pumps = [
            threading.Thread(target=pump, daemon=True) for pump in (self._send, self._receive)
        ]
        for pump in self._pumps:
            pump.start()

    def close(self) -> None:
        for connection in (self._engine, self._far_end):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        for pump in self._pumps:
            pump.join()
        self._far_end.close()
        self._engine.close()

    def _send(self) -> None:
        with suppress(OSError):
            while chunk := self._far_end.recv(65536):
                self._engine.sendall(chunk)

    def _receive(self) -> None:
        with suppress(OSError, SocketError):
            frames = frames_iter(self._engine, tty=False)  # type: ignore[no-untyped-call]
            for stream, chunk in frames:
                (self._far_end.sendall if stream == STDOUT else self.output.add)(chunk)
        with suppress(OSError):
            self._far_end.shutdown(socket.SHUT_RDWR)
