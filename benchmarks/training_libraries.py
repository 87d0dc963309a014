"""The training suite's winners beside the same ops from Liger-Kernel and flash-linear-attention.

Needs a GPU, liger-kernel and fla-core:

    python benchmarks/training_libraries.py BENCH_FOLDER [TASK ...]

Times are the device's, for forward plus backward on a cold cache, in turns in one process.
"""

import runpy
import statistics
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flopsmith.formats.task_folder import BUILT_IN
from flopsmith.worker.tensors import tensors_in
from flopsmith.worker.timer import Timer

_TURNS = 15
_MOST_ERROR = 0.03
"""Over the norm of the reference's result. More would mean that it is another op."""
liger = import_module("liger_kernel.transformers.functional")


def fla(module: str, function: str) -> Any:
    return getattr(import_module(f"fla.{module}"), function)


def liger_distillation(student: Tensor, teacher: Tensor) -> Any:
    own, wanted = student.log_softmax(-1), teacher.log_softmax(-1)
    return liger.liger_kl_div(own, wanted, reduction="batchmean", log_target=True)


def liger_groupnorm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    normalised = liger.liger_group_norm(x, weight, bias, len(weight), 32, 1e-5)
    return torch.nn.functional.silu(normalised)


def fla_decay_attention(*inputs: Tensor) -> Any:
    chunked = fla("ops.simple_gla", "chunk_simple_gla")
    return chunked(*(tensor.transpose(1, 2) for tensor in inputs))[0].transpose(1, 2)


LIBRARIES: dict[str, dict[str, Callable[..., Any]]] = {
    "rmsnorm_residual_training": {
        "Liger": lambda *inputs: liger.liger_fused_add_rms_norm(*inputs, 1e-6, in_place=False),
    },
    "cross_entropy_training": {
        "Liger": lambda *inputs: liger.liger_cross_entropy(*inputs),
        "FLA": lambda *inputs: fla("modules", "FusedCrossEntropyLoss")()(*inputs),
    },
    "distillation": {"Liger, after PyTorch's log_softmax": liger_distillation},
    "groupnorm_silu": {"Liger, with PyTorch's SiLU": liger_groupnorm},
    "causal_conv1d": {
        "FLA": lambda *inputs: fla("modules.causal_conv1d", "causal_conv1d")(
            *inputs, activation="silu"
        )[0]
    },
    "decay_attention": {"FLA": fla_decay_attention},
}


def tokens_first(tensor: Tensor) -> Tensor:
    """The same values in flash-linear-attention's own layout, so that it copies nothing."""
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def step(function: Callable[..., Any], inputs: list[Tensor], upstream: list[Tensor]) -> Any:
    outputs = tensors_in(function(*inputs))
    given = [grad.to(output.dtype) for grad, output in zip(upstream, outputs, strict=True)]
    return torch.autograd.grad(outputs, [t for t in inputs if t.requires_grad], given)


def compare(name: str, bench: Path) -> None:
    task = runpy.run_path(str(BUILT_IN / name / "task.py"))
    with torch.device("cuda"):
        inputs = list(task["make_inputs"](**task["BENCH"][0]))
    if not any(tensor.requires_grad for tensor in inputs):
        inputs = [tensor.requires_grad_(tensor.is_floating_point()) for tensor in inputs]
    upstream = [torch.randn_like(output) for output in tensors_in(task["reference"](*inputs))]
    wanted = step(task["reference"], inputs, upstream)[0].float()
    winner = runpy.run_path(str(bench / name / "best.py"))["run"]
    steps = {}
    for version, function in ({"ours": winner} | LIBRARIES[name]).items():
        laid_out = tokens_first if function is fla_decay_attention else torch.clone
        own = [laid_out(t.detach()).requires_grad_(t.requires_grad) for t in inputs]
        steps[version] = partial(step, function, own, list(map(laid_out, upstream)))
        error = (steps[version]()[0] - wanted).norm() / wanted.norm()
        assert error < _MOST_ERROR, f"{name}: the gradient of {version} is off by {error:.1%}"
    timer = Timer(torch.cuda.get_device_properties(0).L2_cache_size)
    timer.start(traced=True)
    for call in [*steps.values()] * _TURNS:
        timer.time(call)
    times = [timed.sample.span_us for timed in timer.stop().calls]
    for at, version in enumerate(steps):
        print(f"{name:26} {statistics.median(times[at :: len(steps)]):8.1f} us  {version}")


if __name__ == "__main__":
    for task_name in sys.argv[2:] or LIBRARIES:
        compare(task_name, Path(sys.argv[1]))
