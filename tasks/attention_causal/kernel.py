"""A block of queries a program, with a running softmax over the keys up to the diagonal."""

import torch
import triton
import triton.language as tl


@triton.jit
def attention_kernel(
    q_ptr,
    k_ptr,
    v_ptr,
    y_ptr,
    length,
    scale,
    DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_d = tl.program_id(1) * length * DIM + tl.arange(0, DIM)[None, :]
    q = tl.load(q_ptr + offs_m * DIM + offs_d, mask=offs_m < length, other=0.0)
    top = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, DIM), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BLOCK_M, BLOCK_N):
        offs_n = start + tl.arange(0, BLOCK_N)
        in_range = offs_n[:, None] < length
        k = tl.load(k_ptr + offs_n[:, None] * DIM + offs_d, mask=in_range, other=0.0)
        v = tl.load(v_ptr + offs_n[:, None] * DIM + offs_d, mask=in_range, other=0.0)
        scores = tl.where(offs_n[None, :] <= offs_m, tl.dot(q, tl.trans(k)) * scale, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * shrink + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v, acc * shrink[:, None])
        top = new_top
    tl.store(y_ptr + offs_m * DIM + offs_d, acc / total[:, None], mask=offs_m < length)


def run(q, k, v):
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    batch, heads, length, dim = q.shape
    y = torch.empty_like(q)
    grid = (triton.cdiv(length, 32), batch * heads)
    attention_kernel[grid](q, k, v, y, length, dim**-0.5, DIM=dim, BLOCK_M=32, BLOCK_N=32)
    return y
