"""A run folder of each format stays usable. These folders are never written again."""

import base64
import json
import shutil
import subprocess
from contextlib import closing
from types import SimpleNamespace

import pytest

from flopsmith.judge.verdict import Verdict
from flopsmith.profiler.profile import Profile
from flopsmith.store.folder import RunFolder, read_manifest
from flopsmith.store.journal import JournalledJudge
from flopsmith.tuner.tune import Tuning
from tests.support.machine import ROOT, flopsmith, sandbox_kind
from tests.support.surface_judge import SurfaceJudge

RUNS = ROOT / "tests/project/runs"
WAITING = sorted(RUNS.glob("*-waiting"))
FINISHED = sorted(set(RUNS.iterdir()) - set(WAITING))


@pytest.fixture(params=FINISHED, ids=lambda path: path.name)
def run(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "moved")


@pytest.fixture(params=WAITING, ids=lambda path: path.name)
def waiting_run(request, tmp_path):
    """A manual round of width 2, with the first prompt answered."""
    return shutil.copytree(request.param, tmp_path / "moved")


def stored(run, name):
    return json.loads((run / name).read_text())


def test_it_resumes_with_its_attempts_and_goes_on(run):
    before = stored(run, "result.json")
    flags = [
        "--no-tune",
        "--rounds",
        2,
        "--target",
        "gfx942",
        "--sandbox",
        sandbox_kind(),
        "--json",
    ]
    done = flopsmith("run", "--resume", run, *flags)
    result = json.loads(done.stdout)
    assert (done.returncode, result["waiting_for"]) == (3, ["prompts/002.md"])
    assert result["best"]["attempt"] == 1
    for old, new in zip(before["attempts"], result["attempts"], strict=True):
        assert [old[key] == new[key] for key in ("id", "summary", "route", "file")] == [True] * 4


def test_a_waiting_run_goes_on_from_its_checkpoint(waiting_run, toy, tmp_path, monkeypatch):
    """The checkpoint holds the names of the nodes that are due, and the keys of the state."""
    # The toy judge is quick, but cannot run this task's kernel.
    monkeypatch.setattr(SurfaceJudge, "launches", lambda *_: [])
    toy.out, reply = waiting_run, tmp_path / "reply.md"
    reply.write_text("<<<<<<< SEARCH\nno such line\n=======\n>>>>>>> REPLACE\n")
    attempts = toy.resume("--reply", reply, "--sandbox", "process").result["attempts"]
    assert [(each["round"], each["route"]) for each in attempts] == [(1, "slow"), (1, "failed")]
    assert attempts[0]["summary"] == "Use larger blocks."
    # Without its checkpoint, a run begins again at `baseline` and may end in the same result.
    assert len(toy.events("baseline")) == 1


def test_its_journal_is_found_and_read(run):
    """A resumed run would silently do without an entry that it cannot find or read."""
    manifest = read_manifest(run)
    device, start = manifest.device, manifest.task.start
    machine = SimpleNamespace(card=device, has_gpu=device.present, machine=device)
    with closing(RunFolder(run)) as folder:
        journal = JournalledJudge(folder, machine, reads_counters=False)
        assert journal.recall("check", [start, None], Verdict).correct
        assert journal.recall("profile", [start], Profile).launches == 2
        assert journal.recall("tune", [start, "brief"], Tuning).trials


def test_it_reports(run):
    assert flopsmith("report", run).returncode == 0
    page = (run / "report.html").read_text()
    assert "Fuse the two launches." in page
    assert "2.00" in page


def test_it_exports_a_patch_that_applies(run, tmp_path):
    done = flopsmith("export", run, "--sandbox", sandbox_kind(), "--json")
    export = json.loads(done.stdout)
    assert export["module"] == "affine_op.py"
    assert [each for each in export["checks"] if each["problem"]] == []
    origin = stored(run, "run.json")["task"]["origin"]
    (tmp_path / origin["path"]).write_bytes(base64.b64decode(origin["encoded"]))
    subprocess.run(["git", "apply", run / "export" / export["patch"]], cwd=tmp_path, check=True)
    assert (tmp_path / "ops.py").read_text() == (run / "best.py").read_text()
