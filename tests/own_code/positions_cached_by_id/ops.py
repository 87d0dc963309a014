import torch


@torch.no_grad()
def add_positions(x, table, cu_seqlens):
    """x: [T, C], packed sequences. Adds table[p] to the token at position p of its sequence."""
    T, C = x.shape
    assert x.dtype == table.dtype == torch.float32
    assert table.shape[1:] == (C,)
    assert 0 < C <= 8192
    cu = cu_seqlens.long()
    assert cu[0] == 0
    assert cu[-1] == T
    assert (cu.diff() >= 0).all()
    pos = torch.arange(T, device=x.device) - cu[:-1].repeat_interleave(cu.diff())
    return (x + table[pos]).contiguous()
