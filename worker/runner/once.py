"""Calls a kernel once on each set of inputs, for a vendor's profiler or sanitizer to watch.

Such a tool must start the process that it watches, so this file is a program that reads its job.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from flopsmith.protocol.codec import decode, encode
from flopsmith.protocol.launches import CounterReport
from flopsmith.protocol.runner import Configure, StartProfiler
from flopsmith.worker.analysis.counters import collect
from flopsmith.worker.native.build import watch_builds
from flopsmith.worker.runner.kernel import KernelFile
from flopsmith.worker.runner.preparing import prepared_for
from flopsmith.worker.tensors import Arguments, copy_of, map_tensors
from flopsmith.worker.triton_api import startup

_READY, _GO = "ready", "go"
_POLL_SECONDS = 0.005


def command_for(source: str, inputs: list[Arguments], config: Configure) -> list[str]:
    job = Path("job.pt").resolve()
    torch.save({"source": source, "inputs": inputs, "config": encode(config)}, job)
    return [sys.executable, "-m", "flopsmith.worker.runner.once", str(job)]


class Profiler:
    """Making one waits until the profiled process has imported everything and has its inputs."""

    def __init__(self, request: StartProfiler, inputs: list[Arguments], config: Configure) -> None:
        command = [*command_for(request.source, inputs, config), "--wait"]
        job = (command, Path.cwd(), config.card.vendor, request.kernel_names, request.seconds)
        self._report = ThreadPoolExecutor(1).submit(collect, *job)
        while not (self._report.done() or Path(_READY).exists()):
            time.sleep(_POLL_SECONDS)

    def finish(self) -> CounterReport:
        Path(_GO).touch()
        return self._report.result()


def main() -> None:
    job = torch.load(sys.argv[1], mmap=True)
    config = decode(Configure, job["config"])
    startup.use_cache(Path.cwd())
    startup.set_precision(config.tf32)
    watch_builds(config.card, on_gpu=True)
    run = KernelFile(job["source"]).load(config.weights)
    inputs = map_tensors(lambda tensor: copy_of(tensor, "cuda"), job["inputs"])
    if "--wait" in sys.argv:
        Path(_READY).touch()
        while not Path(_GO).exists():
            time.sleep(_POLL_SECONDS)
    with torch.no_grad():
        for arguments in inputs:
            run(*arguments, *prepared_for(run, arguments))
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
