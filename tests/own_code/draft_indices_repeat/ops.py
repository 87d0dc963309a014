import triton
import triton.language as tl


@triton.jit
def _fill(SRC, CU, OUT):
    req = tl.program_id(0)
    lo, hi = tl.load(CU + req), tl.load(CU + req + 1)
    first = tl.load(SRC + req)
    for t in range(lo, hi):
        tl.store(OUT + t, first + (t - lo))


def kept_token_indices(query_start, cu_kept):
    """The packed indices of cu_kept[r+1] - cu_kept[r] tokens, from each query_start[r] on."""
    out = query_start.new_empty(int(cu_kept[-1]))
    _fill[(cu_kept.numel() - 1,)](query_start.contiguous(), cu_kept.contiguous(), out)
    return out
