"""A kernel for this task, with both passes in Triton."""

import torch
import triton
import triton.language as tl

STATE = {}


@triton.jit
def forward_kernel(x_ptr, skip_ptr, gain_ptr, y_ptr, h_ptr, n, cols, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    h = tl.load(x_ptr + i, mask=i < n) + tl.load(skip_ptr + i, mask=i < n)
    gain = tl.load(gain_ptr + i % cols, mask=i < n)
    tl.store(h_ptr + i, h, mask=i < n)
    tl.store(y_ptr + i, h * h * gain, mask=i < n)


@triton.jit
def backward_kernel(
    h_ptr, gain_ptr, dy_ptr, dh_ptr, dx_ptr, part_ptr, rows, cols, ROWS: tl.constexpr
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.program_id(1) * 128 + tl.arange(0, 128)
    at, mask = row * cols + col[None, :], (row < rows) & (col[None, :] < cols)
    h, dy = tl.load(h_ptr + at, mask=mask, other=0.0), tl.load(dy_ptr + at, mask=mask, other=0.0)
    gain = tl.load(gain_ptr + col, mask=col < cols)
    tl.store(dx_ptr + at, 2 * h * gain[None, :] * dy + tl.load(dh_ptr + at, mask=mask), mask=mask)
    tl.store(part_ptr + tl.program_id(0) * cols + col, tl.sum(h * h * dy, 0), mask=col < cols)


class Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, skip, gain):
        x, skip, gain = x.contiguous(), skip.contiguous(), gain.contiguous()
        y, h = torch.empty_like(x), torch.empty_like(x)
        grid = (triton.cdiv(x.numel(), 1024),)
        forward_kernel[grid](x, skip, gain, y, h, x.numel(), x.shape[1], BLOCK=1024)
        ctx.save_for_backward(h, gain)
        return y, h

    @staticmethod
    def backward(ctx, dy, dh):
        h, gain = ctx.saved_tensors
        dy, dh = dy.contiguous(), dh.contiguous()
        rows, cols = h.shape
        tile_rows = 32
        grid = (triton.cdiv(rows, tile_rows), triton.cdiv(cols, 128))
        dx, parts = torch.empty_like(h), h.new_empty(grid[0], cols)
        backward_kernel[grid](h, gain, dy, dh, dx, parts, rows, cols, ROWS=tile_rows)
        return dx, dx, parts.sum(0)


def run(x, skip, gain):
    return Gated.apply(x, skip, gain)
