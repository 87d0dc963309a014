import torch
import triton
import triton.language as tl


@triton.jit
def stats(x_ptr, bias_ptr, y_ptr, sums_ptr, counts_ptr, gain, stride, cols, BLOCK: tl.constexpr):
    row, offs = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * stride + offs, mask=offs < cols, other=0.0)
    y = (x * gain).to(tl.bfloat16) + tl.load(bias_ptr + offs, mask=offs < cols, other=0.0)
    tl.store(y_ptr + row * cols + offs, y, mask=offs < cols)
    tl.store(sums_ptr + row, y.to(tl.float32).sum(0))
    tl.store(counts_ptr + row, tl.sum((x > 0).to(tl.int64), 0))


def run(x, bias, gain):
    rows, cols = x.shape
    y = torch.empty((rows, cols), dtype=x.dtype, device=x.device)
    sums = torch.empty(rows, dtype=torch.float32, device=x.device)
    counts = torch.empty(rows, dtype=torch.int64, device=x.device)
    block = triton.next_power_of_2(cols)
    stats[(rows,)](x, bias, y, sums, counts, gain, x.stride(0), cols, BLOCK=block)
    return y, sums, counts
