import torch
import triton
import triton.language as tl


@triton.jit
def gated(both_ptr, y_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(both_ptr + 2 * i, mask=i < n)
    up = tl.load(both_ptr + 2 * i + 1, mask=i < n)
    tl.store(y_ptr + i, tl.maximum(gate, 0) * up, mask=i < n)


def prepare(up, gate):
    both = torch.stack([gate, up], 1).flatten(0, 1)
    return {"both": both.t().contiguous()}


def run(x, gate, up, *, prepared):
    both = x @ prepared["both"]
    y = x.new_empty(len(x), len(gate))
    gated[(triton.cdiv(y.numel(), 4096),)](both, y, y.numel(), BLOCK=4096)
    return y
