import torch


def run(x, residual, weight):
    h = x + residual
    wide = h.float()
    normalised = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    return (normalised * weight.float()).to(x.dtype), h
