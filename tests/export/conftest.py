import json
import shutil

import pytest

from flopsmith.graph.exporting import export_run
from flopsmith.report.result import RunDevice
from tests.export.finished_runs import CASES, HOSTILE, finished_run, library_winner, task_in
from tests.support.machine import flopsmith, sandbox_kind

H100 = RunDevice(
    name="NVIDIA H100", target="sm_90", present=True, torch="2.11.0+cu130", triton="3.6.0"
)


@pytest.fixture(scope="session")
def axpy(tmp_path_factory):
    """In place, with two outputs and an autotuner. It was judged elsewhere, and has been moved."""
    top, task = tmp_path_factory.mktemp("axpy"), task_in(CASES / "axpy", HOSTILE)
    run = finished_run(top / "first", task, task.start.replace("x / 2", "x * 0.5"), H100)
    moved = shutil.move(run, top / "déjà moved")
    done = flopsmith("export", moved, "--json", "--sandbox", sandbox_kind())
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    """A module in a package: an autograd function, a function without a backward, and a layer."""
    top, task = tmp_path_factory.mktemp("library"), task_in(CASES / "library")
    run = finished_run(top / "run", task, library_winner(task.start))
    return export_run(run, top / "out", {"sandbox": sandbox_kind()}, print).model_dump(mode="json")


@pytest.fixture(scope="session")
def modes(tmp_path_factory):
    """A function with an integer flag, and a random one that reads its seed with `.item()`."""
    top, task = tmp_path_factory.mktemp("modes"), task_in(CASES / "modes")
    run = finished_run(top / "run", task, task.start)
    return export_run(run, top / "out", {"sandbox": sandbox_kind()}, print).model_dump(mode="json")
