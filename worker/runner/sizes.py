"""Sets a runner up to follow a kernel and the original at sizes that nothing here could hold."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

from flopsmith.protocol.machine import Card
from flopsmith.protocol.runner import GrowSizes, SizeReport
from flopsmith.worker.modules import import_file
from flopsmith.worker.no_gpu import Redirect, pretend_gpu
from flopsmith.worker.runner.kernel import KernelFile, stop_at_native_builds
from flopsmith.worker.runner.watch import unwrapped
from flopsmith.worker.sizes.probes import Prober
from flopsmith.worker.sizes.search import SizeSearch


def grow_sizes(request: GrowSizes, card: Card) -> SizeReport:
    """Raises `Refused` if the task, the kernel or the original cannot be imported without a GPU."""
    pretend_gpu(card)
    stop_at_native_builds()
    sys.path.append(str(Path.cwd()))
    candidate = KernelFile(request.source)
    with Redirect("meta"):
        with candidate.blamed():
            task = import_file(Path("task.py").resolve())
        torch.set_default_device(None)  # A call says if it needs what the import has set.
        original = KernelFile(Path(task.reference).read_text(encoding="utf-8"))
        is_pytorch = getattr(task, "LIBRARY_CALLS", False)
        prober = Prober(task.make_inputs)
        with prober.launches.installed(card):
            loads = partial(_load, candidate), None if is_pytorch else partial(_load, original)
            return SizeSearch(prober, *loads).run(request.shapes)


def _load(file: KernelFile) -> Any:
    with file.blamed():
        return unwrapped(file.load())
