"""Trains a small model with three exported ops, and compares its loss with the original's.

Needs a GPU: python benchmarks/training_loss.py BENCH_FOLDER

The folder is that of `flopsmith bench --suite training`. All three ops run at their BENCH shapes.
"""

import runpy
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import flopsmith
from flopsmith.formats.task_folder import BUILT_IN

OPS = ("causal_conv1d", "rmsnorm_residual_training", "qk_norm_rope")
_STEPS, _VOCABULARY = 100, 256
_BATCH, _LENGTH, _WIDTH, _HEAD = 8, 2048, 4096, 128


def exported(run: Path) -> ModuleType:
    export = flopsmith.export(run)
    sys.path.append(export["folder"])
    return import_module(Path(export["module"]).stem)


def text() -> Tensor:
    """Each token is the one before it plus a step of 0 to 3, so the loss can fall to log 4."""
    return torch.randint(4, (_BATCH, _LENGTH + 1)).cumsum(1) % _VOCABULARY


def losses(ops: list[Callable[..., Any]], dtype: torch.dtype) -> Tensor:
    """Of each step. The weights are kept in fp32, and the model computes in `dtype`."""
    torch.manual_seed(0)
    convolve, add_and_norm, norm_and_rotate = ops
    table, taps = torch.randn(_VOCABULARY, _WIDTH), torch.randn(_WIDTH, 4) / 2
    head = torch.randn(_WIDTH, _VOCABULARY) / _WIDTH**0.5
    weights = [table, taps, torch.zeros(_WIDTH), torch.ones(_WIDTH), torch.ones(_HEAD), head]
    optimizer = torch.optim.Adam([weight.requires_grad_() for weight in weights], lr=3e-4)
    angles = torch.arange(2 * _LENGTH)[:, None] * 1e4 ** -torch.linspace(0, 1, _HEAD // 2)
    found = []
    for _ in range(_STEPS):
        table, taps, bias, gain, head_gain, head = (weight.to(dtype) for weight in weights)
        tokens = text()
        x = torch.nn.functional.embedding(tokens[:, :-1], table)
        y, residual = add_and_norm(convolve(x, taps, bias).flatten(0, 1), x.flatten(0, 1), gain)
        heads = y.view(_BATCH // 2, 2 * _LENGTH, -1, _HEAD)
        y = norm_and_rotate(heads, head_gain, angles.cos(), angles.sin()).view_as(y)
        logits = ((y + residual) @ head).float()
        loss = torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.detach())
    return torch.stack(found)


def main() -> None:
    with ThreadPoolExecutor() as threads:
        modules = list(threads.map(exported, (Path(sys.argv[1], op) for op in OPS)))
    originals = [runpy.run_path(str(BUILT_IN / op / "task.py"))["reference"] for op in OPS]
    torch.backends.cudnn.allow_tf32 = False
    with torch.device("cuda"):
        exact, original = losses(originals, torch.float32), losses(originals, torch.bfloat16)
        ours = losses([module.run for module in modules], torch.bfloat16)
    for op, module in zip(OPS, modules, strict=True):
        print(f"{op}: {module.call_counts()}")
    print(f"The loss in fp32 falls from {exact[0]:.3f} to {exact[-1]:.3f}.")
    gaps = {
        "the original in bf16, from fp32": original - exact,
        "the exported ops in bf16, from fp32": ours - exact,
        "the exported ops in bf16, from the original in bf16": ours - original,
    }
    for name, gap in gaps.items():
        print(f"{name}: mean {gap.abs().mean():.2e}, largest {gap.abs().max():.2e}")


if __name__ == "__main__":
    main()
