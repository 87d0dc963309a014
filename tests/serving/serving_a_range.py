"""Calls two modules that were exported for a range, as a server would, without flopsmith.

Run as `python serving_a_range.py AXPY_MODULE LIBRARY_MODULE DEVICE`. A failed assertion ends it.
"""

import importlib
import sys
from pathlib import Path

import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

sys.modules["flopsmith"] = None
paths, device = [Path(path) for path in sys.argv[1:3]], sys.argv[3]
sys.path += [str(path.parent) for path in paths] + [str(paths[1].parent / "library_task/project")]
axpy, library = (importlib.import_module(path.stem) for path in paths)
torch.set_default_device(device)


def counted(module, function, calls, reference):
    module.call_counts(reset=True)
    for arguments in calls:
        wanted = reference(*(value.clone() for value in arguments))
        assert_close(function(*arguments), wanted)
    return module.call_counts()


def of_axpy(function, sizes):
    calls = [[torch.randn(n), torch.randn(n)] for n in sizes]
    return counted(axpy, function, calls, lambda y, x: (y + 3 * x, x / 2))


assert of_axpy(axpy.run, [2, 3, 3, 256, 999, 1000]) == {"winner": 6, "original": 0}
assert of_axpy(axpy.run, [1, 1001, 1001]) == {"winner": 0, "original": 3}

backend = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
compiled = torch.compile(axpy.run, backend=backend, dynamic=True, fullgraph=True)
sizes = [17, 2, 5, 64, 256, 300, 333, 512, 640, 777, 999, 1000]
assert of_axpy(compiled, sizes) == {"winner": len(sizes), "original": 0}
assert backend.frame_count == 1
assert of_axpy(compiled, [1001, 2000]) == {"winner": 0, "original": 2}

y = torch.randn(40)
version, _ = y._version, axpy.run(y, torch.randn(40))
assert y._version > version
axpy.call_counts(reset=True)
axpy.run(y, y)
assert axpy.call_counts() == {"winner": 0, "original": 1}

layer, original = library.Layer(20, gain=3.0).eval(), library.ORIGINALS["Layer"](20, gain=3.0)
original.load_state_dict(layer.state_dict())
with torch.no_grad():
    calls = [[torch.randn(rows, 20)] for rows in (1, 2, 7, 12, 13)]
    assert counted(library, layer, calls, original) == {"winner": 4, "original": 1}
    compiled = torch.compile(layer, backend="aot_eager", dynamic=True, fullgraph=True)
    assert counted(library, compiled, calls, original) == {"winner": 4, "original": 1}
    transposed = [[torch.randn(20, 7).t()]]
    assert counted(library, layer, transposed, original) == {"winner": 0, "original": 1}

seen, versions = set(), library.FUNCTIONS["Layer"]
winner = versions.winner
versions.winner = lambda **given: (seen.add(len(given["x"])), winner(**given))[1]
library.compile_ahead(device)
if device == "cpu":
    assert not seen
    for op in versions.ops:
        op.compile_ahead(torch.device(device))
assert seen == set(range(1, 13))
print("all as expected")
