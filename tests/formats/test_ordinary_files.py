"""Files with the habits of people who have a GPU load, with one and without."""

import pytest
import torch

from flopsmith.protocol.errors import UsageError
from flopsmith.worker.runtime.expected import expected_of_pytorch
from tests.formats.judges import judge_of, own_verdict
from tests.formats.samples import write

HABITS = """\
import torch
from kernel import SHIFT
from original import OFFSET
from task import FACTOR

UNITS = torch.cuda.get_device_properties(0).multi_processor_count


def scaled(x, w):
    assert x.is_cuda and x.device.type == "cuda" and x.get_device() == 0
    assert x.dtype == torch.float16 and w.dtype == torch.float32
    began = torch.cuda.Event(enable_timing=True)
    with torch.cuda.device(x.device), torch.cuda.stream(torch.cuda.current_stream()):
        began.record()
        ramp = torch.arange(x.shape[1]) / UNITS
        with torch.autocast("cuda", dtype=torch.bfloat16):
            ramp = ramp + 1
        y = (torch.tanh(x) * w.cuda() * FACTOR + ramp + SHIFT + OFFSET).to(x.dtype)
    torch.cuda.synchronize()
    return y
"""
EXAMPLE = """\
import torch
from torch import Generator
from triton.testing import do_bench
import ops

torch.set_default_device("cuda")
torch.cuda.manual_seed_all(0)
made = [Generator("cuda:0"), torch.Generator(device=torch.device("cuda"))]
made += [torch.cuda.default_generators[0]]
assert all(isinstance(one, torch.Generator) for one in made)
x = sum(torch.randn(6, 40, generator=one.manual_seed(1)) for one in made)
w = torch.randn(40, device="cpu", pin_memory=True).pin_memory().to(0, non_blocking=True)
w += torch.zeros(40, device=torch.cuda.current_device()) + torch.cuda.FloatTensor([1.0])
w.record_stream(torch.cuda.Stream())
with torch.random.fork_rng(), torch.autocast("cuda"):
    assert (x @ x.T).dtype == torch.float16
torch.save(w, "w.pt")
torch.nn.Linear(1, 1).to(0)
w = torch.load("w.pt", map_location="cuda")
do_bench(lambda: ops.scaled(x.type("torch.cuda.HalfTensor"), w), quantiles=[0.5, 0.9])[1]
torch.cuda.max_memory_allocated()
"""
NEIGHBOURS = {"task.py": "FACTOR = 2\n", "kernel.py": "SHIFT = 1\n", "original.py": "OFFSET = 3\n"}
PROBLEM = """\
import torch
from original import OFFSET
from task import FACTOR

torch.set_default_device("cuda")
rows = 64


class Model(torch.nn.Module):
    def forward(self, x):
        assert x.is_cuda
        return torch.tanh(x) * FACTOR + torch.ones(x.shape) * OFFSET


def get_inputs():
    return [torch.randn(rows, 40, generator=torch.Generator("cuda").manual_seed(0))]


def get_init_inputs():
    return []
"""


@pytest.mark.slow
def test_a_pytorch_function_with_gpu_habits_and_our_file_names_is_judged_in_float64(tmp_path):
    write(tmp_path, {"ops.py": HABITS, "try_it.py": EXAMPLE, **NEIGHBOURS})
    with judge_of(f"{tmp_path}/ops.py:scaled", tmp_path / "try_it.py") as judge:
        verdict = own_verdict(judge)
    assert verdict.correct
    assert not {"no_float64", "example_failed"} & set(verdict.codes)


@pytest.mark.slow
def test_a_kernelbench_file_may_import_its_neighbours_and_seed_a_generator(tmp_path):
    write(tmp_path, {"problem.py": PROBLEM, **NEIGHBOURS})
    with judge_of(tmp_path / "problem.py") as judge:
        verdict = own_verdict(judge)
    assert verdict.correct
    assert "constant_result" not in verdict.codes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "changed", "place"),
    [
        ("ops.py:scaled", {"task.py": "\nFACTOR = 1 / 0\n"}, r"ops.py, line 4.*task.py, line 2"),
        ("problem.py", {"task.py": "\nFACTOR = (\n"}, r"problem.py, line 3.*task.py, line 2"),
        ("problem.py", {"task.py": "FACTOR = None\n"}, r"problem.py.*line 12"),
    ],
)
def test_an_error_names_the_users_file_and_line(tmp_path, task, changed, place):
    files = {"ops.py": HABITS, "try_it.py": EXAMPLE, "problem.py": PROBLEM}
    write(tmp_path, files | NEIGHBOURS | changed)
    example = tmp_path / "try_it.py" if ":" in task else None
    with pytest.raises(UsageError, match=place), judge_of(f"{tmp_path}/{task}", example) as judge:
        own_verdict(judge)


def test_a_reference_that_insists_on_its_dtypes_still_runs_in_float64():
    def reference(x, w):
        if x.dtype != torch.bfloat16 or w.dtype != torch.float32:
            raise TypeError
        return (x.float().exp() * w).to(x.dtype)

    x, w = torch.linspace(-1, 1, 99).bfloat16(), torch.linspace(1, 2, 99)
    (standard,) = expected_of_pytorch(reference, (x, w), None, tf32=False).standards
    assert torch.equal(standard.exact, x.double().exp() * w.double())
