"""An export's jobs in the real worker: its limits, its faults, and the example's own calls."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from flopsmith.profiler.cards import card_for_target
from flopsmith.protocol import export as jobs
from flopsmith.protocol.errors import InternalError
from flopsmith.protocol.failures import Refused
from flopsmith.protocol.recording import DATA_FILE
from flopsmith.sandbox.interface import Place
from flopsmith.store.settings import Settings
from flopsmith.worker.capture.example_data import data_as_text, pack
from tests.support.machine import has_gpu, sandbox_kind

pytestmark = pytest.mark.slow

TASK = """\
import torch

reference = "original.py"
LIBRARY_CALLS = True
BENCH = CHECK = [{}]
EXAMPLE_CALLS = [{"example_call": "1", "gradients": True}]


def make_inputs(gradients=False):
    return {"function": "f", "args": {"x": torch.rand(100) + 1}, "wrt": ["x"] * gradients}
"""
ORIGINAL = "def f(x):\n    return x.abs()\n"
FILES = {
    "task.py": TASK,
    "original.py": ORIGINAL,
    DATA_FILE: data_as_text({"1": [pack(torch.linspace(-2, -1, 100), [], True)]}),
}
SETUP = jobs.ExportSetup(FILES, card_for_target("sm_90"), has_gpu(), seconds=120)


@pytest.fixture
def worker(judges):
    pool = judges.pool(Settings(sandbox=sandbox_kind()))
    connection = pool.take(Place())
    yield connection
    pool.put_back(connection)


@pytest.mark.parametrize(
    ("code", "seconds", "failure"),
    [
        ("while True: pass", 1, "timeout"),
        ("import os; os.abort()", 120, "crashed"),
        ("raise SystemExit", 120, "runtime"),
        ("{}['key']", 120, "runtime"),
    ],
)
def test_a_job_that_fails_is_refused_and_the_next_one_runs(worker, code, seconds, failure):
    with pytest.raises(Refused) as refusal:
        worker.ask(jobs.DescribeGradients(replace(SETUP, seconds=seconds), ORIGINAL, code))
    assert refusal.value.code == failure
    report = worker.ask(jobs.DescribeGradients(SETUP, ORIGINAL, ORIGINAL))
    assert report.functions["f"].is_differentiable


def test_a_slip_of_ours_is_not_blamed_on_the_winner(worker):
    source = "FUNCTIONS, differentiate, run_backward = {}, None, None"
    with pytest.raises(InternalError, match="IndexError"):
        worker.ask(jobs.CheckModule(SETUP, source, [("CHECK", 99)], []))


@pytest.mark.parametrize(
    ("result", "faults"),
    [
        ("x.abs() * 1", []),
        ("x * 1", ["values"]),
        ("x.abs().detach() + (x - x.detach())", ["gradients"]),
    ],
)
def test_a_patched_file_is_checked_on_the_examples_own_data(worker, result, faults):
    patched = ORIGINAL.replace("x.abs()", result)
    job = jobs.CheckPatch(SETUP, ORIGINAL, patched, patched, {"f": "winner"}, True, True)
    assert [found.check for found in worker.ask(job) if found.is_fault] == faults
    assert not any(found.problem for found in worker.ask(replace(job, with_example_calls=False)))


def test_with_a_gpu_build_inductor_is_imported_only_after_the_fork():
    """Its import asks for the GPU in torch 2.11, and then no runner could use one."""
    script = (
        "import json, sys, torch; torch.backends.cuda.is_built = lambda: True\n"
        "from flopsmith.worker import serve; serve._import_everything()\n"
        "print(json.dumps(list(sys.modules)))"
    )
    imported = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert "flopsmith.worker.runner.main" in imported
    assert "torch._inductor.runtime.benchmarking" not in imported
