import torch


def run(x, weight, bias):
    (_, length, channels), width = x.shape, weight.shape[1]
    padded = torch.nn.functional.conv1d(
        x.transpose(1, 2), weight[:, None], bias, padding=width - 1, groups=channels
    )
    return torch.nn.functional.silu(padded[..., :length]).transpose(1, 2).contiguous()
