import torch

LIBRARY_CALLS = True
BENCH = [{"rows": 8192, "cols": 2048}]
CHECK = [{"rows": 5, "cols": 33}, {"rows": 40, "cols": 130}]


def reference(x, skip, gain):
    h = x + skip
    return h * h * gain, h


def make_inputs(rows, cols):
    return torch.randn(rows, cols), torch.randn(rows, cols), torch.randn(cols)
