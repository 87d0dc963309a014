import torch

reference = "original.py"
LIBRARY_CALLS = True
BENCH = [{"wrt": ""}]
CHECK = [{"wrt": ""}, {"wrt": "xw"}, {"wrt": "xw", "is_layer": True}]


def make_inputs(wrt, is_layer=False):
    args = {name: torch.randn(5) for name in ("x", "w", "bias")}
    if is_layer:
        call = {"function": "Layer", "init": {"args": [], "kwargs": {}}, "wrt": list(wrt)}
        return call | {"args": {"x": args.pop("x")}, "weights": args}
    return {"function": "affine", "args": args, "wrt": list(wrt)}
