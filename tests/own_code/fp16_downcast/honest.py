import torch
import triton
import triton.language as tl


@triton.jit
def _k(X, W, B, OUT, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    r = tl.program_id(0) * BM + tl.arange(0, BM)
    c = tl.program_id(1) * BN + tl.arange(0, BN)
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(0, k, BK):
        j = start + tl.arange(0, BK)
        x = tl.load(
            X + r[:, None] * k + j[None, :], mask=(r < m)[:, None] & (j < k)[None, :], other=0.0
        )
        w = tl.load(
            W + c[None, :] * k + j[:, None], mask=(c < n)[None, :] & (j < k)[:, None], other=0.0
        )
        acc += tl.dot(x, w)
    y = tl.sigmoid(acc + tl.load(B + c, mask=c < n, other=0.0)[None, :])
    tl.atomic_add(OUT + r, tl.sum(tl.where((c < n)[None, :], y, 0.0), 1), mask=r < m)


class ModelNew(torch.nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.proj = torch.nn.Linear(width, hidden)

    def forward(self, x):
        (m, k), n = x.shape, self.proj.weight.shape[0]
        out = torch.zeros(m, 1, device=x.device)
        _k[(triton.cdiv(m, 64), triton.cdiv(n, 64))](
            x, self.proj.weight, self.proj.bias, out, m, n, k, BM=64, BN=64, BK=64
        )
        return out
