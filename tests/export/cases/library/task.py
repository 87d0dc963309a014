import torch

reference = "original.py"
MODULE = "shop.ops"
BENCH = [{"kind": "apply", "rows": 4096}]
CHECK = [{"kind": kind, "rows": 3} for kind in ("apply", "both", "layer")]


def make_inputs(kind, rows):
    x, w = torch.randn(rows, 20), torch.randn(20)
    if kind == "apply":
        wrt = {"wrt": ["x", "w"]} if rows == 3 else {}
        return {"function": "Scale.apply", "args": {"x": x, "w": w, "gain": 0.5}, **wrt}
    if kind == "both":
        return {"function": "dispatch", "args": {"x": x, "w": w}, "kwargs": {"both": True}}
    init = {"args": [20], "kwargs": {"gain": 3.0}}
    return {"function": "Layer", "args": {"x": x}, "init": init, "weights": {"weight": w}}
