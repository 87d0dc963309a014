import json
import shutil
from contextlib import closing

import pytest

from flopsmith.export.bundle import Judged
from flopsmith.graph import exporting
from flopsmith.graph.exporting import export_run
from flopsmith.graph.judges import Judges
from tests.export.finished_runs import CASES, H100, HOSTILE, finished_run, library_winner, task_in
from tests.support.machine import flopsmith, sandbox_kind


@pytest.fixture(scope="session")
def judges():
    with closing(Judges()) as judges:
        yield judges


@pytest.fixture(scope="session")
def exported(judges, tmp_path_factory):
    """Exports a run of `task` that `winner` won, in the real sandbox.

    The judge is taken to say `judged`, so that the export's own checks meet wrong winners too.
    """

    def exported(task, winner, judged=None, **settings):
        run = finished_run(tmp_path_factory.mktemp("export") / "run", task, winner)
        with pytest.MonkeyPatch.context() as changes:
            changes.setattr(exporting, "judge_again", lambda *_: judged or Judged())
            return export_run(run, None, {"sandbox": sandbox_kind(), **settings}, print, judges)

    return exported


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
def library(tmp_path_factory, judges):
    """A module in a package: an autograd function, a function without a backward, and a layer."""
    top, task = tmp_path_factory.mktemp("library"), task_in(CASES / "library")
    run = finished_run(top / "run", task, library_winner(task.start))
    return export_run(run, top / "out", {}, print, judges).model_dump(mode="json")


@pytest.fixture(scope="session")
def modes(exported):
    """A function with an integer flag, and a random one that reads its seed with `.item()`."""
    task = task_in(CASES / "modes")
    return exported(task, task.start).model_dump(mode="json")
