import torch
import triton
import triton.language as tl


@triton.jit
def gemm(a_ptr, b_ptr, c_ptr, m, n, k, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    cols = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    acc = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, TILE):
        ks = start + tl.arange(0, TILE)
        a_mask, b_mask = (rows < m) & (ks[None, :] < k), (ks[:, None] < k) & (cols < n)
        a = tl.load(a_ptr + rows * k + ks[None, :], mask=a_mask, other=0.0)
        b = tl.load(b_ptr + ks[:, None] * n + cols, mask=b_mask, other=0.0)
        acc += tl.dot(a, b)
    result = 2 * tl.sigmoid(acc * 0.25) - 1
    tl.store(c_ptr + rows * n + cols, result, mask=(rows < m) & (cols < n))


def run(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = torch.empty((m, n), dtype=a.dtype, device=a.device)
    gemm[(triton.cdiv(m, 64), triton.cdiv(n, 64))](a, b, c, m, n, k, TILE=64)
    return c
