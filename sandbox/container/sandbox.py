"""`docker`: a container for each worker. No file of this machine is in it unless asked for."""

import io
import tarfile
import time
from contextlib import ExitStack, suppress
from typing import Any

from docker.errors import APIError, DockerException
from docker.models.containers import Container

from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.sandbox import staging
from flopsmith.sandbox.connection import ChannelWorker
from flopsmith.sandbox.container.engine import connect_engine, faults
from flopsmith.sandbox.container.image import ensure_image
from flopsmith.sandbox.container.options import CODE_FOLDER, LABEL, container_options
from flopsmith.sandbox.container.stream import Attachment
from flopsmith.sandbox.interface import Cards, Isolation, Place, Worker, WorkerLost
from flopsmith.sandbox.local import RUNNERS_UNCONFINED
from flopsmith.sandbox.places import local_places

_PROBE_SECONDS = 120.0
_REMOVAL_SECONDS = 30.0
_ABANDONED_SECONDS = 60
_REMEDY = (
    "The image needs python3 (3.11 or later) on its PATH, for a user that is not root, and an "
    "NVIDIA card needs the NVIDIA Container Toolkit. --sandbox local needs neither."
)


class DockerSandbox:
    def __init__(self) -> None:
        """Builds the image if need be, and tries it. Raises `EnvironmentFault`."""
        self._client = connect_engine()
        self._image = ensure_image(self._client)
        self._remove_abandoned()
        if self._has_landlock():
            self.isolation = Isolation("docker", "a container + Landlock")
        else:
            self.isolation = Isolation("docker", "a container", (RUNNERS_UNCONFINED,))

    def start(self, module: str, place: Place | None = None) -> Worker:
        with ExitStack() as undo, faults("The container did not start", _REMEDY):
            options = container_options(self._image, module, place or Place())
            container = self._client.containers.create(self._image, **options)
            undo.callback(_remove, container)
            container.put_archive(CODE_FOLDER, _code_archive())
            attachment = Attachment(container)
            undo.callback(attachment.close)
            container.start()
            undo_later = undo.pop_all()

        def clean_up() -> str:
            undo_later.close()
            return "ended, or its container was removed"

        return ChannelWorker(attachment.line, attachment.output, clean_up)

    def places(self, cards: Cards | None) -> list[Place]:
        return local_places(cards)

    def avoid(self, worker: Worker) -> bool:
        return False

    def _has_landlock(self) -> bool:
        worker = self.start("flopsmith.worker.isolation.probe")
        try:
            return bool(worker.ask({}, _PROBE_SECONDS)["landlock"])
        except WorkerLost as error:
            raise EnvironmentFault(f"The image cannot run a worker. {_REMEDY}\n{error}") from error
        finally:
            worker.stop()

    def _remove_abandoned(self) -> None:
        """A container removes itself only once started: `kill -9` can come just before that."""
        with suppress(DockerException, OSError):
            unstarted: dict[str, Any] = {"label": LABEL, "status": "created"}
            for container in self._client.containers.list(all=True, filters=unstarted, sparse=True):
                if container.attrs["Created"] < time.time() - _ABANDONED_SECONDS:
                    _remove(container)


def _code_archive() -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, content in staging.worker_files().items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return archive.getvalue()


def _remove(container: Container) -> None:
    deadline = time.monotonic() + _REMOVAL_SECONDS
    with suppress(DockerException, OSError):  # It is gone, or the engine is.
        while time.monotonic() < deadline:
            with suppress(APIError):  # The engine may be removing it already.
                container.remove(force=True, v=True)
            container.reload()
            time.sleep(0.02)
