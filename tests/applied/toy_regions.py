"""The toy app's regions as tasks, and winners for them."""

import importlib.util
import sys
from pathlib import Path
from types import FunctionType

from flopsmith.protocol.model import AppSources
from flopsmith.protocol.step import RegionWinner

SCRIPT = (Path(__file__).parent / "toy_app.py").read_text(encoding="utf-8")
IMPORTS = "import torch\nimport triton\nimport triton.language as tl\n"
MLP = """
CALLS = []

@triton.autotune([triton.Config({"BLOCK": 64})], key=["n"])
@triton.jit
def kernel(both, out, n, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    a = tl.load(both + 2 * row * n + at, at < n)
    b = tl.load(both + (2 * row + 1) * n + at, at < n)
    tl.store(out + row * n + at, a / (1 + tl.exp(-b)), at < n)

def prepare(a_weight, b_weight):
    CALLS.append(type(a_weight))
    return (torch.cat([a_weight, b_weight]),)

def run(x, down_weight, down_bias, a_weight, b_weight, prepared):
    both, out = x @ prepared[0].T, x.new_empty(len(x), 48)
    kernel[(len(x),)](both, out, 48)
    return out @ down_weight.T + down_bias
"""
MEMORY = """
ADDRESSES = []
WORKSPACE = {}

@triton.jit
def kernel(x, rows, position):
    at = tl.arange(0, 32)
    tl.store(rows + 32 * tl.load(position) + at, tl.load(x + at))

def run(x, rows, position):
    if type(rows) is torch.Tensor:
        ADDRESSES.append(rows.data_ptr())
    kernel[(1,)](WORKSPACE.setdefault(0, torch.empty_like(x)).copy_(x), rows, position)
    position.copy_((position + 1) % 64)
    return x + rows.sum(0)
"""
GATE = """
@triton.jit
def kernel(a, b, out, n):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + at, tl.load(a + at, at < n) / (1 + tl.exp(-tl.load(b + at, at < n))), at < n)

class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(b, out := torch.empty_like(a))
        kernel[(triton.cdiv(a.numel(), 1024),)](a, b, out, a.numel())
        return out

    @staticmethod
    def backward(ctx, upstream):
        b, out = ctx.saved_tensors
        return upstream * b.sigmoid(), upstream * out * (1 - b.sigmoid())

def run(a, b):
    return Gate.apply(a, b)
"""


def sources(trains):
    text = SCRIPT.replace("TRAINS = False", f"TRAINS = {trains}")
    return AppSources("toy", "project/toy_app.py", {"project/toy_app.py": text})


def imported(path, name):
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def winners(folder, trains):
    """By name. The function's is for training, and the modules' are for decoding."""
    from flopsmith.worker.model import region_task
    from flopsmith.worker.model.region_call import record

    files, calls = sources(trains).files, {"gate": [], "Mlp": [], "Memory": []}
    (path := folder / "toy_app.py").write_text(files["project/toy_app.py"], encoding="utf-8")
    app = imported(path, "toy_app")
    built = app.build()

    def watch(frame, event, _):
        code, given = frame.f_code, frame.f_locals
        if event == "call" and code is app.gate.__wrapped__.__code__:
            calls["gate"].append(record(app.gate, (given["a"], given["b"]), {}))
        elif event == "call" and code.co_qualname in ("Mlp.forward", "Memory.forward"):
            module, *args = (given[name] for name in code.co_varnames[: code.co_argcount])
            calls[type(module).__name__].append(record(module, args, {}))

    # Only flopsmith's own frames are left out of a function's callers.
    watch = FunctionType(watch.__code__, {"__name__": "flopsmith.test"}, closure=watch.__closure__)
    sys.setprofile(watch)
    try:
        app.step(*built)
    finally:
        sys.setprofile(None)
    kernels = {"gate": GATE} if trains else {"Mlp": MLP, "Memory": MEMORY}
    return {
        name: RegionWinner(name, region_task.write(calls[name], app, files).files, IMPORTS + text)
        for name, text in kernels.items()
    }
