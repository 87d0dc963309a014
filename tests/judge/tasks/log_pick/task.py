"""Has indices, a domain, and a reference that does not run in float64."""

import torch

BENCH = [{"rows": 65536, "cols": 512}]
CHECK = [{"rows": 2, "cols": 3}, {"rows": 90, "cols": 17}]
DOMAIN = {"chances": (0, 1)}
TOLERANCE = {"atol": 1e-5, "rtol": 1e-4}


def reference(chances, labels):
    assert chances.dtype == torch.float32
    return -chances.gather(1, labels[:, None])[:, 0].log()


def make_inputs(rows, cols):
    return torch.rand(rows, cols) * 0.9 + 0.05, torch.randint(cols, (rows,))
