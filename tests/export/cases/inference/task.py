import torch

reference = "original.py"
LIBRARY_CALLS = True
WEIGHTS = {
    "RMSNorm": {"weight": (8,)},
    "Block": {"proj.weight": (8, 8), "proj.bias": (8,), "scale.gain": (8,)},
    "Head": {"inner.weight": (1, 8), "norm.weight": (8,)},
    "Inherits": {"weight": (8,)},
}
BENCH = CHECK = [{"name": name} for name in (*WEIGHTS, "parts", "by_global", "scale_", "closure")]


def make_inputs(name):
    call = {"function": name, "args": {"x": torch.randn(3, 8)}}
    if name in WEIGHTS:
        call["init"] = {"args": [8], "kwargs": {}}
        call["weights"] = {key: torch.randn(shape) for key, shape in WEIGHTS[name].items()}
    elif name == "parts":
        call["kwargs"] = {"gain": torch.randn(8)}
    elif name == "scale_":
        call["args"]["w"] = torch.randn(8)
    return call
