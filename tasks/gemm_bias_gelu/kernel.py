"""A tiled matrix product, then a second kernel for the bias and the GELU."""

import torch
import triton
import triton.language as tl


@triton.jit
def matmul_kernel(
    a_ptr,
    b_ptr,
    c_ptr,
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
        a_mask = (offs_m < m) & (offs_k[None, :] < k)
        b_mask = (offs_k[:, None] < k) & (offs_n < n)
        a = tl.load(a_ptr + offs_m * k + offs_k[None, :], mask=a_mask, other=0.0)
        b = tl.load(b_ptr + offs_k[:, None] * n + offs_n, mask=b_mask, other=0.0)
        acc = tl.dot(a, b, acc)
    tl.store(c_ptr + offs_m * n + offs_n, acc, mask=(offs_m < m) & (offs_n < n))


@triton.jit
def bias_gelu_kernel(c_ptr, bias_ptr, y_ptr, count, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offs < count
    x = tl.load(c_ptr + offs, mask=mask).to(tl.float32) + tl.load(bias_ptr + offs % n, mask=mask)
    tl.store(y_ptr + offs, 0.5 * x * (1 + tl.erf(x * 0.7071067811865476)), mask=mask)


def run(a, b, bias):
    a, b, bias = a.contiguous(), b.contiguous(), bias.contiguous()
    (m, k), n = a.shape, b.shape[1]
    c = torch.empty((m, n), dtype=a.dtype, device=a.device)
    y = torch.empty_like(c)
    grid = (triton.cdiv(m, 32), triton.cdiv(n, 32))
    matmul_kernel[grid](a, b, c, m, n, k, BLOCK_M=32, BLOCK_N=32, BLOCK_K=32)
    bias_gelu_kernel[(triton.cdiv(m * n, 1024),)](c, bias, y, m * n, n, BLOCK=1024)
    return y
