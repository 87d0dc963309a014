"""`torch.compile` of a task's reference, as a kernel to be timed like any other."""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from flopsmith.worker.modules import import_file
from flopsmith.worker.project import import_as, write_files
from flopsmith.worker.runtime.calls import Caller


def peer_source(files: dict[str, str]) -> str:
    return f"from {__name__} import compiled_reference\nrun = compiled_reference({files!r})\n"


def compiled_reference(files: dict[str, str]) -> Callable[..., Any]:
    """Each call starts afresh, and keeps nothing that an earlier compile has chosen."""
    from torch._inductor import config, utils

    folder = Path.cwd()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(prefix="inductor-", dir=folder)
    torch.compiler.reset()
    utils.clear_caches()
    # After an idle minute its pool of processes shuts down. A runner is frozen while it waits, so
    # that falls together with the next compile, whose new pool can then deadlock.
    config.compile_threads = 1
    write_files(folder, files)
    sys.path.append(str(folder))
    task = import_file(folder / "task.py")

    def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function, mode="max-autotune-no-cudagraphs", dynamic=False)

    if isinstance(task.reference, str):
        return Caller(import_as(folder / task.reference, getattr(task, "MODULE", None)), compiled)
    return compiled(task.reference)
