import torch


def run(x, weight, bias):
    normalised = torch.nn.functional.group_norm(x, 32, weight, bias, eps=1e-5)
    return torch.nn.functional.silu(normalised).contiguous(memory_format=torch.channels_last)
