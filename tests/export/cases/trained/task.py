import torch

reference = "original.py"
LIBRARY_CALLS = True
BENCH = [{"wrt": ""}]
CHECK = [{"wrt": ""}, {"wrt": "xw"}]


def make_inputs(wrt):
    args = {name: torch.randn(5) for name in ("x", "w", "bias")}
    return {"function": "affine", "args": args, "wrt": list(wrt)}
