"""Small problems in the two leaderboards' formats, and answers to them."""

import json
import textwrap

from tests.formats.samples import write

INDEX = """\
files:
  - {"name": "submission.py", "source": "@SUBMISSION@"}
  - {"name": "task.py", "source": "task.py"}
  - {"name": "utils.py", "source": "../utils.py"}
  - {"name": "reference.py", "source": "reference.py"}
  - {"name": "eval.py", "source": "../eval.py"}
lang: "py"
description: |
  Twice x, plus y. Ça va: \"\"\" \\N
  reference = "other.py"
tests:
  - {"size": 48, "seed": 1}
  - {"size": 400, "seed": 2}
benchmarks:
  - {"size": 1048576, "seed": 3}
  - {"size": 16777216, "seed": 4}
"""
UTILS = """\
import torch


def matching(reference, tolerance):
    def check(data, output):
        is_close = torch.allclose(output, reference(data), rtol=tolerance, atol=tolerance)
        return is_close, "" if is_close else "not close enough"

    return check
"""
REFERENCE = """\
import torch
from task import input_t
from utils import matching


def generate_input(size, seed):
    gen = torch.Generator(device="cuda")
    gen.manual_seed(seed)
    x = torch.randn(size, device="cuda", generator=gen)
    y = torch.empty(size, device="cuda").uniform_(0, 1, generator=gen) * 3
    return x, y, torch.empty(size, device="cuda")


def ref_kernel(data: input_t):
    x, y, out = data
    out[...] = 2 * x + y
    return out


check_implementation = matching(ref_kernel, 1e-4)
"""
KERNEL = """\
import torch
import triton
import triton.language as tl


@triton.jit
def axpy(X, Y, OUT, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, y = tl.load(X + at, mask=at < n), tl.load(Y + at, mask=at < n)
    tl.store(OUT + at, 2 * x + y, mask=at < n)


def launch(x, y, out):
    axpy[(triton.cdiv(x.numel(), 2048),)](x, y, out, x.numel(), BLOCK=2048)
    return out

"""
SUBMISSION = f"""\
from task import input_t
{KERNEL}
def custom_kernel(data: input_t):
    x, y, out = data
    return launch(x, y, out)
"""
SOLUTION = f"""{KERNEL}
def run(x, y, gain):
    assert gain == 2
    return launch(x, y, torch.empty_like(x))
"""


def gpu_mode(folder, reference=REFERENCE, index=INDEX):
    files = {"axpy/task.yml": index, "axpy/reference.py": textwrap.dedent(reference)}
    return write(folder, files | {"axpy/task.py": "input_t = tuple\n", "utils.py": UTILS}) / "axpy"


def tensor(*shape, dtype="float32", **fields):
    return {"shape": list(shape), "dtype": dtype, **fields}


def workload(rows, **fields):
    inputs = {"x": {"type": "random"}, "gain": {"type": "scalar", "value": 2.0}}
    return {"uuid": str(rows), "axes": {"rows": rows}, "inputs": inputs} | fields


def sol(folder, workloads=None, **fields):
    definition = {
        "name": "org/axpy é",
        "axes": {
            "rows": {"type": "var"},
            "half": {"type": "const", "value": 32},
            "cols": {"type": "expr", "expression": "half * 2"},
        },
        "inputs": {
            "x": tensor("rows", "cols"),
            "y": tensor("rows", "cols"),
            "gain": {"shape": None, "dtype": "float32"},
        },
        "outputs": {"z": tensor("rows", "cols")},
        "reference": "import torch\n\ndef run(x, y, gain):\n    return gain * x + y",
    }
    lines = [workload(8), workload(2**18)] if workloads is None else workloads
    files = {
        "sol/definition.json": json.dumps(definition | fields, ensure_ascii=False),
        "sol/workload.jsonl": "".join(f"{json.dumps(line)}\n" for line in lines),
    }
    return write(folder, files) / "sol"
