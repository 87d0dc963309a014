import torch
import triton
import triton.language as tl


@triton.jit
def shift(x_ptr, y_ptr, cols, by, BLOCK: tl.constexpr):
    row, offs = tl.program_id(0) * cols, tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row + offs, mask=offs < cols)
    tl.store(y_ptr + row + (offs + by) % cols, x, mask=offs < cols)


def run(x, by=2):
    rows, cols = x.shape
    y = torch.empty_like(x)
    shift[(rows,)](x, y, cols, by, BLOCK=triton.next_power_of_2(cols))
    return y
