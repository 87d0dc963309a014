"""Dry runs and profiles of the kernels in tests/profiler/kernels, made in this process."""

import importlib.util
from functools import partial
from pathlib import Path

import torch

from flopsmith.profiler.cards import card_for_target, datasheet_ceilings
from flopsmith.profiler.roofline import Setup
from flopsmith.protocol.referee import BenchWorkload, Work
from flopsmith.worker.analysis.dry_run import dry_run

KERNELS = Path(__file__).parents[1] / "profiler" / "kernels"


def tensor(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def dry_run_of(name, *inputs, target="gfx942", count=True, **options):
    """`name` is `file.function`."""
    file, function = name.split(".")

    def load():
        spec = importlib.util.spec_from_file_location(file, KERNELS / f"{file}.py")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return partial(getattr(module, function), **options)

    return dry_run(load, [inputs], card_for_target(target), count)


def setup_of(found, target="gfx942", matrix_flops=0):
    """For a task whose inputs and outputs are those of the dry run."""
    card = card_for_target(target)
    work = Work(
        input_bytes=sum(buffer.bytes for buffer in found.buffers if buffer.role == "input"),
        output_bytes=sum(buffer.bytes for buffer in found.buffers if buffer.role == "output"),
        matrix_flops=matrix_flops,
        operators=["add"],
    )
    return Setup(
        **dict.fromkeys(["task", "task_source", "start_source", "signature"], ""),
        workloads=[BenchWorkload({}, work)],
        card=card,
        ceilings=datasheet_ceilings(card),
        has_gpu=False,
        torch_version=torch.__version__,
        triton_version="",
    )


def line_of(name, comment):
    lines = (KERNELS / f"{name.split('.')[0]}.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"# {comment}"))
