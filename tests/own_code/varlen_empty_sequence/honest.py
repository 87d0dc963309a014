import torch
import triton
import triton.language as tl


@triton.jit
def _k(X, CU, SEQ, CHUNK, OUT, D, BT: tl.constexpr, BD: tl.constexpr):
    s = tl.load(SEQ + tl.program_id(0))
    t = (
        tl.load(CU + s).to(tl.int64)
        + tl.load(CHUNK + tl.program_id(0)) * BT
        + tl.arange(0, BT)[:, None]
    )
    d = tl.program_id(1) * BD + tl.arange(0, BD)[None, :]
    m = (t < tl.load(CU + s + 1)) & (d < D)
    tl.store(OUT + t * D + d, tl.cumsum(tl.load(X + t * D + d, m, 0.0).to(tl.float32), 0), m)


def chunk_local_cumsum(g, cu_seqlens):
    g, cu = g.contiguous(), cu_seqlens.contiguous()
    out = torch.zeros_like(g, dtype=torch.float32)
    counts = (cu.diff().long() + 15) // 16
    seq = torch.repeat_interleave(counts)
    chunk = torch.arange(len(seq), device=g.device) - (counts.cumsum(0) - counts)[seq]
    _k[(len(seq), triton.cdiv(g.shape[1], 32))](g, cu, seq, chunk, out, g.shape[1], 16, 32)
    return out
