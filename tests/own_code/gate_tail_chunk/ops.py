import torch


def gate_correction(o, r, k, v, g):
    """RWKV-7 output gate, (o + <r, k> v) * g. All are [tokens, head_dim], head_dim <= 256."""
    assert o.dim() == 2
    assert o.shape[1] <= 256
    assert o.dtype in (torch.float32, torch.float16, torch.bfloat16)
    assert all(t.shape == o.shape and t.dtype == o.dtype for t in (r, k, v, g))
    s = (r.detach().float() * k.detach().float()).sum(-1, keepdim=True)
    return (
        ((o.detach().float() + s * v.detach().float()) * g.detach().float())
        .to(o.dtype)
        .contiguous()
    )
