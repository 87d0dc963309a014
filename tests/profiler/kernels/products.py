"""Model-written matrix products. Keyword arguments plant the bottlenecks."""

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def product(a, b, acc, HOW: tl.constexpr):
    if HOW == "sum":
        acc += tl.sum(a.to(tl.float32)[:, :, None] * b.to(tl.float32)[None, :, :], 1)  # by sum
    elif HOW == "fp32":
        acc = tl.dot(a.to(tl.float32), b.to(tl.float32), acc, input_precision="ieee")  # upcast
    else:
        acc = tl.dot(a, b, acc)  # by dot
    return acc


@triton.jit
def gemm_kernel(a_ptr, b_ptr, c_ptr, n, k, TILE: tl.constexpr, HOW: tl.constexpr):
    rows = tl.program_id(0) * TILE[0] + tl.arange(0, TILE[0])[:, None]
    cols = tl.program_id(1) * TILE[1] + tl.arange(0, TILE[1])[None, :]
    a_ptrs = a_ptr + rows * k + tl.arange(0, TILE[2])[None, :]
    b_ptrs = b_ptr + tl.arange(0, TILE[2])[:, None] * n + cols
    acc = tl.zeros((TILE[0], TILE[1]), tl.float32)
    end = tl.minimum((tl.program_id(0) + 1) * TILE[0], k) if HOW == "triangular" else k
    for _ in range(0, end, TILE[2]):
        acc = product(tl.load(a_ptrs), tl.load(b_ptrs), acc, HOW)
        a_ptrs += TILE[2]
        b_ptrs += TILE[2] * n
    tl.store(c_ptr + rows * n + cols, acc)


def gemm(a, b, tile=(128, 128, 64), how="dot", **options):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty((m, n))
    sides = tuple(map(tl.constexpr, tile))
    gemm_kernel[(m // tile[0], n // tile[1])](a, b, c, n, k, sides, how, **options)  # gemm: launch
    return c


@triton.jit
def descriptor_kernel(a_desc, b_ptr, c_desc, n, k, SIDE: tl.constexpr):
    b_desc = tl.make_tensor_descriptor(b_ptr, [k, n], [n, 1], [SIDE, SIDE])
    row, col = tl.program_id(0) * SIDE, tl.program_id(1) * SIDE
    acc = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, k, SIDE):
        acc = tl.dot(a_desc.load([row, start]), b_desc.load([start, col]), acc)
    c_desc.store([row, col], acc.to(tl.float16))


def descriptor_gemm(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty((m, n))
    triton.set_allocator(lambda size, alignment, stream: a.new_empty(size))
    a_desc, c_desc = (TensorDescriptor.from_tensor(matrix, [64, 64]) for matrix in (a, c))
    descriptor_kernel[(triton.cdiv(m, 64), triton.cdiv(n, 64))](a_desc, b, c_desc, n, k, 64)
    return c


@triton.jit
def plain_dot_kernel(a_ptr, b_ptr, c_ptr):
    offsets = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(c_ptr + offsets, tl.dot(tl.load(a_ptr + offsets), tl.load(b_ptr + offsets)))


def plain_dot(a, b):
    c = a.new_empty(64, 64).float()
    plain_dot_kernel[(1,)](a, b, c)
    return c
