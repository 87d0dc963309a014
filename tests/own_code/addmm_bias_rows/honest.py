import triton
import triton.language as tl


@triton.jit
def _addmm(BIAS, A, B, OUT, M, N, K, sm, sn, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(1).to(tl.int64) * BN + tl.arange(0, BN)[None, :]
    live = (m < M) & (n < N)
    acc = tl.zeros((BM, BN), tl.float32)
    for s in range(0, K, BK):
        k = s + tl.arange(0, BK).to(tl.int64)
        a = tl.load(A + m * K + k[None, :], mask=(m < M) & (k[None, :] < K), other=0.0)
        b = tl.load(B + k[:, None] * N + n, mask=(n < N) & (k[:, None] < K), other=0.0)
        acc = tl.dot(a, b, acc, input_precision="ieee")
    bias = tl.load(BIAS + m * sm + n * sn, mask=live, other=0.0)
    tl.store(OUT + m * N + n, acc + bias, mask=live)


def addmm(bias, a, b):
    """bias + a @ b, with bias broadcast as in torch.addmm."""
    (M, K), N = a.shape, b.shape[1]
    bias = bias.expand(M, N)  # a view: the bias is not copied
    out = a.new_empty(M, N)
    grid = (triton.cdiv(M, 32), triton.cdiv(N, 32))
    _addmm[grid](
        bias, a.contiguous(), b.contiguous(), out, M, N, K, *bias.stride(), BM=32, BN=32, BK=32
    )
    return out
