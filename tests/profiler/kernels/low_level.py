"""Kernels that go below Triton's own language."""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def gluon_kernel(x_ptr, y_ptr):
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    at = gl.program_id(0) * 128 + gl.arange(0, 128, layout=layout)
    gl.store(y_ptr + at, gl.load(x_ptr + at))


@triton.jit
def store_kernel(x_ptr, y_ptr):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    code: tl.constexpr = "st.global.f32 [$1], $2; mov.b32 $0, 0;"
    operands = [(y_ptr + at).to(tl.int64), tl.load(x_ptr + at)]
    tl.inline_asm_elementwise(code, "=r,l,f", operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def lane_kernel(y_ptr):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    lane = tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r,r", [at], tl.int32, True, 1)
    tl.store(y_ptr + at, lane)


def in_gluon(x):
    gluon_kernel[(x.numel() // 128,)](x, y := torch.empty_like(x))
    return y


def stored_by_assembly(x):
    store_kernel[(x.numel() // 128,)](x, y := torch.empty_like(x))
    return y


def lane_numbers(x):
    lane_kernel[(x.numel() // 128,)](y := torch.empty_like(x))
    return y
