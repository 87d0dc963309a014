"""A tiled matrix product that unpacks and scales each tile of weights as it loads it."""

import torch
import triton
import triton.language as tl


@triton.jit
def gemm_w4a16_kernel(
    x_ptr,
    packed_ptr,
    scales_ptr,
    y_ptr,
    m,
    n,
    k,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        offs_k = start + tl.arange(0, BLOCK_K)
        x_mask = (offs_m < m) & (offs_k[None, :] < k)
        x = tl.load(x_ptr + offs_m * k + offs_k[None, :], mask=x_mask, other=0.0)
        rows = offs_k[:, None]
        w_mask = (rows < k) & (offs_n < n)
        packed = tl.load(packed_ptr + rows // 2 * n + offs_n, mask=w_mask, other=0)
        scales = tl.load(scales_ptr + rows // 128 * n + offs_n, mask=w_mask, other=0.0)
        nibbles = (packed >> (rows % 2 * 4)) & 15
        acc = tl.dot(x, (nibbles - 8).to(tl.float16) * scales, acc)
    tl.store(y_ptr + offs_m * n + offs_n, acc, mask=(offs_m < m) & (offs_n < n))


def run(x, packed, scales):
    x, packed, scales = x.contiguous(), packed.contiguous(), scales.contiguous()
    (m, k), n = x.shape, packed.shape[1]
    y = torch.empty((m, n), dtype=x.dtype, device=x.device)
    grid = (triton.cdiv(m, 16), triton.cdiv(n, 32))
    gemm_w4a16_kernel[grid](x, packed, scales, y, m, n, k, BLOCK_M=16, BLOCK_N=32, BLOCK_K=32)
    return y
