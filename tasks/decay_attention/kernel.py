import torch


def run(q, k, v, log_decay):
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
