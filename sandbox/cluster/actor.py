"""The Ray actor. It travels by value, so it may use nothing of flopsmith before it has unpacked."""

import importlib
import sys
import tempfile
from pathlib import Path
from typing import Any

import ray


class Actor:
    """It hosts one worker. Only plain data goes in and out."""

    def __init__(self) -> None:
        self._tenant: Any = None

    def start(self, files: dict[str, bytes], **arguments: Any) -> Any:
        with tempfile.TemporaryDirectory(prefix="flopsmith-") as folder:
            for name, content in files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            sys.path.insert(0, folder)  # Ahead of any other version that the node has.
            try:
                self._tenant = importlib.import_module("flopsmith.sandbox.cluster.tenant").Tenant()
            finally:
                sys.path.remove(folder)
            return self._tenant.start(gpus=[*map(str, ray.get_gpu_ids())], **arguments)

    def ask(self, request: dict[str, Any], timeout: float) -> Any:
        return self._tenant.ask(request, timeout)

    def locate(self) -> dict[str, Any]:
        return {"node": ray.get_runtime_context().get_node_id()}

    def stop(self) -> None:
        if self._tenant:
            self._tenant.stop()
