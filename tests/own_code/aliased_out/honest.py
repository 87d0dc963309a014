import triton
import triton.language as tl


@triton.jit
def k(X, Y, N, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    c = tl.arange(0, BLOCK)
    x = tl.load(X + row * N + c, mask=c < N, other=0.0)
    tl.store(Y + row * N + c, tl.fma(x, x, x), mask=c < N)


def fn(x, out):
    """out = x*x + x. out may be x."""
    M, N = x.shape
    k[(M,)](x, out, N, BLOCK=triton.next_power_of_2(N))
    return out
