import triton
import triton.language as tl


@triton.jit
def axpy(y_ptr, x_ptr, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, y = tl.load(x_ptr + offs, mask=offs < n), tl.load(y_ptr + offs, mask=offs < n)
    tl.store(y_ptr + offs, y + 3 * x, mask=offs < n)


def run(y, x):
    axpy[lambda meta: (triton.cdiv(y.numel(), meta["BLOCK"]),)](y, x, y.numel(), BLOCK=1024)
