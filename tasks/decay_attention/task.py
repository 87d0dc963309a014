"""Causal linear attention with a learned decay for each token and head, in chunks of 64.

out[i] is the sum over j <= i of (q[i] . k[j]) * v[j] * exp(log_decay[j + 1] + ... + log_decay[i]),
over the square root of `dim`. The length is a multiple of 64.
"""

import torch

TIMED_MODE = "training"
LIBRARY_CALLS = True
DOMAIN = {"log_decay": (None, 0)}
BENCH = [{"batch": 4, "heads": 16, "length": 4096, "dim": 128}]
CHECK = [
    {"batch": 1, "heads": 1, "length": 64, "dim": 16},
    {"batch": 2, "heads": 1, "length": 192, "dim": 32},
    {"batch": 1, "heads": 3, "length": 128, "dim": 128},
]


def reference(q, k, v, log_decay):
    shape, dtype = q.shape, q.dtype
    q, k, v, log_decay = (t.unflatten(2, (-1, 64)) for t in (q, k, v, log_decay))
    so_far = log_decay.cumsum(-1)
    whole = so_far[..., -1]
    ends = whole.cumsum(-1)
    within = (q @ k.mT * decays(so_far, so_far, 0).to(dtype)) @ v
    states = (k * (whole[..., None] - so_far).exp().to(dtype)[..., None]).mT @ v
    carried = decays(ends - whole, ends, -1).to(dtype) @ states.flatten(-2)
    across = (q * so_far.exp().to(dtype)[..., None]) @ carried.view_as(states)
    return ((within + across) * shape[-1] ** -0.5).view(shape)


def decays(later, earlier, diagonal):
    """exp(later[i] - earlier[j]) where j <= i + diagonal, and else 0."""
    gaps = later[..., :, None] - earlier[..., None, :]
    is_past = torch.ones(gaps.shape[-2:], dtype=torch.bool, device=gaps.device).tril(diagonal)
    return gaps.masked_fill(~is_past, -torch.inf).exp()


def make_inputs(batch, heads, length, dim):
    q, k, v = torch.randn(3, batch, heads, length, dim, dtype=torch.bfloat16)
    return q, k, v, torch.nn.functional.logsigmoid(torch.randn(batch, heads, length) + 4)
