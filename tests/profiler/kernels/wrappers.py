"""Model-written host code that is awkward to follow."""

import contextlib

import torch
import triton
import triton.language as tl


@triton.jit
def copy_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    if tl.program_id(0) * BLOCK >= n:
        return
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + offs, tl.load(x_ptr + offs, mask=offs < n), mask=offs < n)


def _copy(kernel, x, n, spare=1, **constants):
    out = torch.empty_like(x)
    kernel[lambda meta: (spare * triton.cdiv(n, meta["BLOCK"]),)](x, out, n, **constants)
    return out


def autotuned(x):
    configs = [triton.Config({"BLOCK": 512}, num_warps=64), triton.Config({"BLOCK": 1024})]
    return _copy(triton.autotune(configs, key=["n"])(copy_kernel), x, x.numel())


def by_heuristics(x):
    kernel = triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["n"])})
    return _copy(kernel(copy_kernel), x, x.numel())


def oversized_grid(x):
    return _copy(copy_kernel, x, x.numel(), spare=2, BLOCK=1024)


def empty_grid(x):
    return _copy(copy_kernel, x, 0, BLOCK=1024)


def data_dependent(x):
    return _copy(copy_kernel, x, int(x[0, 0].item()), BLOCK=1024)


def swallows_compile_error(x):
    with contextlib.suppress(Exception):
        return _copy(copy_kernel, x, x.numel(), BLOCK=1000)


def raises(x):
    raise RuntimeError("the wrapper's own error")


def endless(x):
    while True:
        _copy(copy_kernel, x, x.numel(), BLOCK=1024)
