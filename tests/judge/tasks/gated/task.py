import torch
import torch.nn.functional as F

BENCH = [{"rows": 64, "width": 32}]
CHECK = [{"rows": 1, "width": 32}, {"rows": 5, "width": 32}]
WEIGHTS = ["gate", "up"]
LIBRARY_CALLS = True


def reference(x, gate, up):
    return F.relu(F.linear(x, gate)) * F.linear(x, up)


def make_inputs(rows, width):
    return torch.randn(rows, width), torch.randn(48, width) / 6, torch.randn(48, width) / 6
