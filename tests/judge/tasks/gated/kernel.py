import torch.nn.functional as F


def run(x, gate, up):
    return F.relu(F.linear(x, gate)) * F.linear(x, up)
