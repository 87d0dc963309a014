import torch
import triton
import triton.language as tl


@triton.jit
def _k(OUT, R, K, V, G, Y, T, D, start, BT: tl.constexpr, BD: tl.constexpr):
    t = start + tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)
    d = tl.arange(0, BD)
    p = t[:, None] * D + d[None, :]
    m = (t[:, None] < T) & (d[None, :] < D)
    s = tl.sum(tl.load(R + p, m, 0.0).to(tl.float32) * tl.load(K + p, m, 0.0).to(tl.float32), 1)
    y = tl.load(OUT + p, m, 0.0).to(tl.float32) + s[:, None] * tl.load(V + p, m, 0.0).to(tl.float32)
    tl.store(Y + p, y * tl.load(G + p, m, 0.0).to(tl.float32), m)


def gate_correction(o, r, k, v, g):
    o, r, k, v, g = (t.contiguous() for t in (o, r, k, v, g))
    T, D = o.shape
    y = torch.empty_like(o)
    BD = triton.next_power_of_2(max(D, 1))
    BT = max(1, 4096 // BD)
    for start in range(0, T, 65536):  # keep the grid small
        n = min(65536, T - start)
        _k[(triton.cdiv(n, BT),)](o, r, k, v, g, y, n, D, start, BT, BD)
    return y
