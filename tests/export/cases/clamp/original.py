"""Changes no value that the task draws."""

import triton
import triton.language as tl


@triton.jit
def _clamp(limit_ptr, x_ptr):
    x_ptr += tl.program_id(0)
    if tl.load(x_ptr) > tl.load(limit_ptr):
        tl.store(x_ptr, tl.load(limit_ptr))


def clamp_(limit, x):
    _clamp[(len(x),)](limit, x)
    return x
