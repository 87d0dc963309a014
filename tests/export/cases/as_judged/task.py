import torch

reference = "original.py"
LIBRARY_CALLS = True
BENCH = CHECK = [{}]


def make_inputs():
    return {
        "function": "Scores",
        "init": {"args": [], "kwargs": {}},
        "args": {"x": torch.randn(16, 16)},
        "weights": {"gain": torch.randn(16), "seen": torch.randn(16)},
        "training": True,
    }
