"""Kernels that cast floats down: before a product, or to integers."""

import torch
import triton
import triton.language as tl

SIDE = tl.constexpr(32)


@triton.jit
def _tile():
    return tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]


@triton.jit
def _product(a_ptr, b_ptr, c_ptr, turns, HOW: tl.constexpr, TO: tl.constexpr):
    a, b = tl.load(a_ptr + _tile()), tl.load(b_ptr + _tile())
    if HOW == "cast":
        c = tl.dot(a.to(TO), b.to(TO))  # the product
    elif HOW == "carried":
        c, b = tl.zeros((SIDE, SIDE), tl.float32), b.to(tl.float32)
        for _ in range(turns):
            c += tl.dot(a, b)
            a = tl.load(a_ptr + _tile()).to(TO).to(tl.float32)
    elif HOW == "attention":
        p = tl.exp(tl.dot(a, b) - tl.max(tl.dot(a, b), 1)[:, None])
        c = tl.dot(p.to(TO), b.to(TO))
    else:
        a_high, b_high = a.to(TO), b.to(TO)
        c = tl.dot(a_high, b_high) + tl.dot((a - a_high.to(tl.float32)).to(TO), b_high)
        if HOW == "split":
            c += tl.dot(a_high, (b - b_high.to(tl.float32)).to(TO))
    tl.store(c_ptr + _tile(), c)


def product(a, b, how="cast", to=tl.float32):
    c = torch.empty(a.shape, device=a.device)
    _product[(1,)](a, b, c, 3, how, to)
    return c


@triton.jit
def _copy(x_ptr, y_ptr):
    tl.store(y_ptr + _tile(), tl.load(x_ptr + _tile()))


def cast_by_a_store(a, b):
    halves = [torch.empty_like(a, dtype=torch.float16) for _ in range(2)]
    for wide, half in zip((a, b), halves, strict=True):
        _copy[(1,)](wide, half)
    return product(*halves, to=tl.float16)


def cast_on_the_host(a, b):
    return product(a.half().t().contiguous(), b.half(), to=tl.float16)


@triton.jit
def _integers(x_ptr, y_ptr, scale, HOW: tl.constexpr):
    x = tl.load(x_ptr + _tile())
    if HOW == "floor":
        y = tl.minimum(tl.floor(x / scale + 0.5), 127.0)
    elif HOW == "store":
        y = x * scale
    elif HOW == "argmax":
        y = tl.argmax(x * scale, 1)[:, None]
    elif HOW == "count":
        y = tl.sum(tl.where(x * scale > 1, 1.0, 0.0), 1)[:, None]
    tl.store(y_ptr + _tile(), y)


def integers(x, how):
    y = torch.empty(x.shape, dtype=torch.int32, device=x.device)
    _integers[(1,)](x, y, 0.1, how)
    return y
