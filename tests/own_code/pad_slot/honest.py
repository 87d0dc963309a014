import triton
import triton.language as tl


@triton.jit
def _k(K, C, S, scale, d, BLOCK: tl.constexpr):
    t = tl.program_id(0)
    slot = tl.load(S + t)
    c = tl.arange(0, BLOCK)
    tl.store(
        C + slot * d + c,
        tl.load(K + t * d + c, mask=c < d) * scale,
        mask=(c < d) & (slot + 0 * c >= 0),
    )


def write_cache(k, cache, slots, scale):
    _k[(k.shape[0],)](k, cache, slots, scale, k.shape[1], BLOCK=triton.next_power_of_2(k.shape[1]))
