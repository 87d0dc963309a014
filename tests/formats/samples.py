"""Users' files, in each format."""

OPS = '''\
"""Our kernels."""

import torch
import triton
import triton.language as tl

from .util import block_for


@triton.jit
def _rms(x_ptr, w_ptr, y_ptr, stride_x, cols, scale, BLOCK: tl.constexpr):
    row, offs = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * stride_x + offs, mask=offs < cols, other=0.0).to(tl.float32)
    w = tl.load(w_ptr + offs, mask=offs < cols)
    rstd = 1 / tl.sqrt(tl.sum(x * x) / cols + 1e-6)  # Keep this in fp32.
    tl.store(y_ptr + row * cols + offs, x * rstd * w * scale, mask=offs < cols)


def rms_norm(x, weight, scale=1.0):
    assert x.is_cuda
    y = torch.empty(x.shape, dtype=x.dtype, device="cuda")
    _rms[(x.shape[0],)](x, weight, y, x.stride(0), x.shape[1], scale, BLOCK=block_for(x.shape[1]))
    return y


@triton.jit
def _pick(x_ptr, at_ptr, y_ptr, cols):
    row = tl.program_id(0)
    tl.store(y_ptr + row, tl.load(x_ptr + row * cols + tl.load(at_ptr + row)))


def pick(x, labels):
    y = x.new_empty(len(x))
    _pick[(len(x),)](x, labels, y, x.shape[1])
    return y


@triton.jit
def _times(a_ptr, b_ptr, y_ptr, n, FACTOR: tl.constexpr):
    offs = tl.program_id(0) * 256 + tl.arange(0, 256)
    product = tl.load(a_ptr + offs, offs < n) * tl.load(b_ptr + offs, offs < n)
    tl.store(y_ptr + offs, product * FACTOR, offs < n)


def _product(a, b, factor):
    y = torch.empty(a.shape, device=a.device)
    _times[(triton.cdiv(a.numel(), 256),)](a, b, y, a.numel(), factor)
    return y


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return _product(x, x, 1)

    @staticmethod
    def backward(ctx, upstream):
        assert upstream.is_cuda
        return _product(upstream.contiguous(), ctx.saved_tensors[0], 2)


square = Square.apply

if __name__ == "__main__":
    print("{not json")
'''

PACKAGE = {
    "my lib/fast/__init__.py": "from .ops import pick, rms_norm, square\n",
    "my lib/fast/ops.py": OPS,
    "my lib/fast/util.py": "import triton\n\nblock_for = triton.next_power_of_2\n",
    "my lib/fast/unrelated.py": "raise SystemExit\n",
    "my lib/try_it.py": """\
import torch
from fast import rms_norm

x = torch.randn(6, 3, 40, dtype=torch.float16).cuda()[:, 1]
print(rms_norm(x, torch.ones(40, device="cuda", dtype=torch.float16), scale=2.0).sum())
open("result.txt", "w").write("done")
""",
    "my lib/tests/conftest.py": """\
import pytest
import torch


@pytest.fixture
def labels():
    return torch.tensor([30, 2, -0, 11, 7], device="cuda")
""",
    "my lib/tests/test_ops.py": """\
import pytest
import torch
import fast


@pytest.mark.parametrize("cols", [33, 64])
def test_pick(cols, labels):
    x = torch.randn(5, cols, device="cuda")
    assert torch.equal(fast.pick(x, labels), x[range(5), labels])


def test_square():
    assert fast.square(torch.randn(300, device="cuda")).min() >= 0
""",
}

KERNEL_ABOVE_TESTS = """\
import torch
import triton
import triton.language as tl


@triton.jit
def add_kernel(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr):
    # EVOLVE-BLOCK-START
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x_ptr + offs, offs < n) + tl.load(y_ptr + offs, offs < n)
    tl.store(out_ptr + offs, total, offs < n)
    # EVOLVE-BLOCK-END


def add_into(x, y, out, n):
    add_kernel[(triton.cdiv(n, 128),)](x, y, out, n, BLOCK=128)


"""
TESTS = f"""\
{"#" * 146}


def test_add():
    x, y = torch.randn(200, device="cuda"), torch.rand(200, device="cuda")
    out = torch.empty_like(x)
    add_into(x, y, out, 200)
    return {{"test_case_1": out}}


result_gold = test_add()
"""

PROBLEM = """\
import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, features, outputs, bias_shape):
        super().__init__()
        self.linear = nn.Linear(features, outputs)
        self.drop = nn.Dropout(0.5)
        self.gain = nn.Parameter(torch.ones(bias_shape))

    def forward(self, x):
        return torch.relu(self.drop(self.linear(x))) * self.gain


batch_size = 1024 * 1024
features = outputs = 4096
bias_shape = (outputs,)


def get_inputs():
    return [torch.rand(batch_size, features, device="cuda")]


def get_init_inputs():
    return [features, outputs, bias_shape]
"""
ANSWER = """\
import torch
import torch.nn as nn
import triton
import triton.language as tl


@triton.jit
def finish(y_ptr, gain_ptr, n, cols, BLOCK: tl.constexpr):
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    y = tl.maximum(tl.load(y_ptr + offs, offs < n), 0.0)
    tl.store(y_ptr + offs, y * tl.load(gain_ptr + offs % cols), offs < n)


class ModelNew(nn.Module):
    def __init__(self, features, outputs, bias_shape):
        super().__init__()
        self.product = nn.Linear(features, outputs)
        self.gain = nn.Parameter(torch.ones(bias_shape))

    def forward(self, x):
        y = self.product(x)
        finish[(triton.cdiv(y.numel(), 4096),)](y, self.gain, y.numel(), y.shape[1], BLOCK=4096)
        return y
"""

DOUBLE = """\
import torch
import triton
import triton.language as tl


@triton.jit
def _double(x_ptr, y_ptr, n):
    offs = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y_ptr + offs, 2 * tl.load(x_ptr + offs, offs < n), offs < n)


def double(x):
    y, n = torch.empty_like(x), x.numel()
    _double[(triton.cdiv(n, 1024),)](x, y, n)
    return y
"""
_DESCRIBED = """\
import torch

reference = "original.py"
BENCH = [{{"n": 400}}]
CHECK = [{{"n": 77}}, {{"n": 300}}]  # No hidden shape comes near the first.
{}

def make_inputs(n):
    return {{"function": "double", "args": {{"x": {}}}}}
"""


def described_folder(folder, original, settings="", start=None, draw="torch.randn(n)"):
    """A task folder as an import on another machine leaves it."""
    task = _DESCRIBED.format(settings, draw)
    return write(folder, {"task.py": task, "original.py": original, "kernel.py": start or original})


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def edited(text, old, new):
    assert text.count(old) == 1
    return text.replace(old, new)
