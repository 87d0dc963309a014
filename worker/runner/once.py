"""Calls a kernel once on each set of inputs, for a vendor's profiler or sanitizer to watch."""

import sys
from pathlib import Path

import torch

from flopsmith.worker.native.build import watch_builds
from flopsmith.worker.runner.kernel import KernelFile
from flopsmith.worker.tensors import copy_of, map_tensors
from flopsmith.worker.triton_api import caches, startup


def main() -> None:
    job = torch.load(sys.argv[1], mmap=True)
    caches.use_cache(Path.cwd())
    startup.set_precision(job["tf32"])
    watch_builds(job["card"], on_gpu=True)
    run = KernelFile(job["source"]).load()
    with torch.no_grad():
        for arguments in job["inputs"]:
            run(*map_tensors(lambda tensor: copy_of(tensor, "cuda"), arguments))
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
