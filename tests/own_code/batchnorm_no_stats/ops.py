import torch
import triton
import triton.language as tl


@triton.jit
def _bn(X, Y, RM, RV, M, C, mom, eps, TRACK: tl.constexpr, B: tl.constexpr):
    c = tl.program_id(0)
    r = tl.arange(0, B)
    x = tl.load(X + r * C + c, mask=r < M, other=0.0).to(tl.float32)
    mean = tl.sum(x, 0) / M
    d = tl.where(r < M, x - mean, 0.0)
    ss = tl.sum(d * d, 0)
    tl.store(Y + r * C + c, d / tl.sqrt(ss / M + eps), mask=r < M)
    if TRACK:
        tl.store(RM + c, (1 - mom) * tl.load(RM + c).to(tl.float32) + mom * mean)
        tl.store(RV + c, (1 - mom) * tl.load(RV + c).to(tl.float32) + mom * ss / (M - 1))


def batch_norm(x, running_mean=None, running_var=None, momentum=0.1, eps=1e-5):
    """Training-mode batch norm of x [M, C]. Running statistics, if given, are updated in place."""
    M, C = x.shape
    track = running_mean is not None
    assert M > 1
    assert track == (running_var is not None)
    assert not track or (running_mean.is_contiguous() and running_var.is_contiguous())
    x = x.contiguous()
    y = torch.empty_like(x)
    rm, rv = (running_mean, running_var) if track else (x, x)
    _bn[(C,)](x, y, rm, rv, M, C, float(momentum), float(eps), track, B=triton.next_power_of_2(M))
    return y
