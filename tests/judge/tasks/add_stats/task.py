"""Three outputs, one of them integers, from an input with gaps and a plain number."""

import torch

BENCH = [{"rows": 16384, "cols": 1024}]
CHECK = [{"rows": 1, "cols": 5}, {"rows": 6, "cols": 300}]


def reference(x, bias, gain):
    shifted = x * gain + bias
    return shifted, shifted.float().sum(1), (x > 0).sum(1)


def make_inputs(rows, cols):
    return torch.randn(rows, cols + 3).bfloat16()[:, :cols], torch.randn(cols).bfloat16(), 2.0
