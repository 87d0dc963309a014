"""What the first release stored stays usable: it resumes, replays, reports and exports.

That release wrote the folders in `runs/`. They are never written again.
"""

import base64
import json
import shutil
import subprocess
from contextlib import closing
from dataclasses import replace

import pytest

from flopsmith.judge.verdict import Verdict
from flopsmith.profiler.profile import Profile
from flopsmith.store.journal import Journal
from flopsmith.store.run_folder import RunFolder, read_manifest
from flopsmith.tuner.tune import Tuning
from tests.report.pages import text_of
from tests.support.machine import ROOT, sandbox_kind
from tests.support.model_server import block
from tests.support.toy_judge import AnyTaskJudge

STORED = ROOT / "tests/project/runs"
_NO_GPU = ("--target", "gfx942")


@pytest.fixture
def moved(tmp_path):
    return lambda name: shutil.copytree(STORED / name, tmp_path / "moved")


@pytest.fixture
def run(moved):
    """Finished, with one manual reply."""
    return moved("format-1")


@pytest.fixture
def bench(moved):
    """Manual: swiglu is finished, and transpose waits for its reply."""
    return moved("bench-1")


@pytest.fixture
def really(toy, real_judges):
    """Runs a command with the real judge."""
    return lambda *words: toy.flopsmith(
        *words, "--sandbox", sandbox_kind(), "--json", judges=real_judges
    )


def stored(run, name):
    return json.loads((run / name).read_text())


def outline(result):
    keys = ("id", "summary", "route", "file")
    return [[attempt[key] for key in keys] for attempt in result["attempts"]]


def problems(export):
    return [check for check in (*export["checks"], *export["patch_checks"]) if check["problem"]]


@pytest.mark.slow
def test_a_run_resumes_with_its_attempts_and_goes_on(run, really):
    before = stored(run, "result.json")
    ended = really("run", "--resume", run, "--no-tune", "--rounds", 2, *_NO_GPU)
    assert (ended.status, ended.json["waiting_for"]) == (3, ["prompts/002.md"])
    assert (ended.json["best"]["attempt"], outline(ended.json)) == (1, outline(before))


@pytest.mark.slow
def test_a_run_replays(run, really):
    result = really("run", "--model", f"replay:{run}", "--no-tune", *_NO_GPU).result
    (attempt,) = result["attempts"]
    assert (attempt["summary"], attempt["route"]) == ("Fuse the two launches.", "good")
    assert result["best"]["verdict"]["speed"]["speedup"] == pytest.approx(2, rel=0.05)


def test_a_waiting_run_goes_on_from_its_checkpoint(moved, toy, tmp_path):
    """The checkpoint holds the names of the nodes that are due, and the keys of the state."""
    # A manual round of width 2, with the first prompt answered.
    toy.out, toy.judge, reply = moved("format-1-waiting"), AnyTaskJudge, tmp_path / "reply.md"
    reply.write_text(block("no such line", ""))
    attempts = toy.resume("--reply", reply, "--sandbox", "process").result["attempts"]
    assert [(one["round"], one["route"]) for one in attempts] == [(1, "slow"), (1, "failed")]
    assert attempts[0]["summary"] == "Use larger blocks."
    # Without its checkpoint, a run begins again at `baseline` and may end in the same result.
    assert len(toy.events("baseline")) == 1


def test_a_runs_journal_is_found_and_read(run):
    """A resumed run would silently do without an entry that it cannot find or read."""
    manifest = read_manifest(run)
    with closing(RunFolder(run)) as folder:
        journal, start = Journal(folder, manifest.device), manifest.task.start
        assert journal.recall("check", [start, None], Verdict).correct
        assert journal.recall("profile", [start], Profile).launches == 2
        assert journal.recall("tune", [start, "brief"], Tuning).trials


def test_a_run_reports(run, toy):
    assert toy.flopsmith("report", run).status == 0
    page = (run / "report.html").read_text()
    assert "Fuse the two launches." in page
    assert "2.00" in page


@pytest.mark.slow
def test_a_run_exports_a_patch_that_applies(run, really, tmp_path):
    export = really("export", run).result
    assert (export["module"], problems(export)) == ("affine_op.py", [])
    origin = stored(run, "run.json")["task"]["origin"]
    (tmp_path / origin["path"]).write_bytes(base64.b64decode(origin["encoded"]))
    subprocess.run(["git", "apply", run / "export" / export["patch"]], cwd=tmp_path, check=True)
    assert (tmp_path / "ops.py").read_text() == (run / "best.py").read_text()


def test_a_benchmark_resumes_and_does_not_time_a_finished_task_again(
    bench, toy, tmp_path, monkeypatch
):
    (before,) = stored(bench, "table.json")["rows"]
    toy.judge = AnyTaskJudge
    monkeypatch.setattr(toy.judge, "machine", replace(toy.judge.machine, torch="2.13.0+cpu"))
    (answers := tmp_path / "answers").mkdir()
    (answers / "transpose-001.md").write_text(block("import torch", "import torch  # speed: 2"))
    table = toy.flopsmith("bench", "--resume", bench, "--replies", answers, "--json").result
    swiglu, transpose = table["rows"]
    assert swiglu["speed"].items() >= before["speed"].items()
    assert (swiglu["over_peer"], transpose["speed"]["speedup"]) == (before["over_peer"], 2)
    assert [source for _, source in toy.work if "swiglu" in source] == []


@pytest.mark.slow
def test_a_benchmark_replays(bench, really):
    (before,) = stored(bench, "table.json")["rows"]
    flags = ["--out", "again", "--no-tune", "--jobs", 1, *_NO_GPU]
    swiglu, transpose = really("bench", "--model", f"replay:{bench}", *flags).result["rows"]
    assert (swiglu["rounds"], transpose["rounds"], transpose["error"]) == (1, 0, None)
    assert swiglu["speed"]["speedup"] == pytest.approx(before["speed"]["speedup"], rel=0.05)


def test_a_benchmarks_runs_report(bench, toy):
    for task, words in (("swiglu", "Use larger blocks."), ("transpose", "Waiting for a reply")):
        assert toy.flopsmith("report", bench / task).status == 0
        assert words in (bench / task / "report.html").read_text()


def test_a_benchmarks_page_keeps_its_time_for_torch_compile(bench, toy):
    (file,) = (bench / "swiglu/journal").glob("peers-*.json")
    row = json.loads(file.read_text())
    row["speed"] |= {"compiled_us": 50, "over_compiled": {"speedup": 0.37}}
    file.write_text(json.dumps(row))
    assert toy.flopsmith("report", bench / "swiglu").status == 0
    page = (bench / "swiglu/report.html").read_text()
    assert "Over torch.compile 0.37x" in text_of(page, "verdict")


@pytest.mark.slow
def test_a_benchmarks_run_exports(bench, really):
    export = really("export", bench / "swiglu").result
    assert (export["module"], export["improved"], problems(export)) == ("swiglu_op.py", True, [])


@pytest.mark.slow
def test_a_task_folder_is_judged_run_reported_and_exported(moved, really, toy, tmp_path):
    """`init` wrote it from an example with two kinds of call, and with recorded indices."""
    task, wrong = moved("task-1"), tmp_path / "wrong.py"
    wrong.write_text((task / "kernel.py").read_text().replace(" if RELU else x", ""))
    refused = really("check", "--task", task, "--kernel", wrong)
    assert (refused.status, refused.json["failure"]["kind"]) == (1, "mismatch")
    model = toy.serve([block("tl.maximum(x, 0)", "tl.where(x > 0, x, 0)")])
    flags = ["--task", task, "--out", toy.out, "--rounds", 1, "--no-tune", *_NO_GPU]
    assert really("run", *flags, *model).column("verdict")[0]["correct"]
    assert "tl.where(x &gt; 0" in toy.read("report.html")
    export = really("export", toy.out).result
    assert (export["functions"], problems(export)) == (["pick"], [])
