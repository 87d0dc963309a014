"""Bad input, and folders that hold the user's files."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from rich.console import Console

from flopsmith.export.destination import write_export
from flopsmith.export.facts import Call, Finding, NoModule
from flopsmith.export.outcome import Export, show_export
from flopsmith.export.retest import samples_of
from flopsmith.graph import exporting
from flopsmith.protocol.errors import UsageError
from tests.export.finished_runs import CASES, finished_run, task_in
from tests.support.machine import flopsmith

EXPORT = Export(task="t", improved=True, speed=None, patched_file="kernel.py")
TASK = task_in(CASES / "axpy")


def contents(folder):
    return {str(e.relative_to(folder)): e.read_bytes() for e in folder.rglob("*") if e.is_file()}


def test_a_folder_that_is_no_run(tmp_path):
    done = flopsmith("export", tmp_path / "nowhere", "--json")
    assert done.returncode == json.loads(done.stdout)["exit_code"] == 2
    assert "is not a run folder" in done.stderr
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda run: (run / "result.json").unlink(), "is not finished"),
        (lambda run: (run / "result.json").write_text("{"), "result.json is damaged.*--resume"),
        (lambda run: (run / "best.py").unlink(), "best.py is damaged"),
        (lambda run: (run / "best.py").write_text("def ("), "best.py is damaged"),
        (lambda run: (run / "best.py").write_text(""), "defines nothing"),
        (lambda run: (run / "export").write_text("mine"), "a file is in the way"),
    ],
)
def test_a_spoilt_run(tmp_path, spoil, message):
    run = finished_run(tmp_path / "run", TASK, TASK.start)
    spoil(run)
    before = contents(run)
    with pytest.raises(UsageError, match=message):
        exporting.export_run(run, None, {}, print)
    assert contents(run) == before


@pytest.mark.parametrize("status", ["running", "waiting"])
def test_an_unfinished_run(tmp_path, status):
    with pytest.raises(UsageError, match="--resume"):
        exporting.export_run(
            finished_run(tmp_path / "r", TASK, TASK.start, status=status), None, {}, print
        )


class _CannotRun(exporting.Examiner):
    def __init__(self, *_):
        self._worker = self

    def stop(self):
        """There is no worker."""

    def probe(self, start, winner):
        raise NoModule("its calls fail here")

    autograd = probe


@pytest.mark.parametrize("is_faster", [False, True])
def test_there_is_a_patch_only_if_something_was_faster(tmp_path, monkeypatch, is_faster):
    monkeypatch.setattr(exporting, "Examiner", _CannotRun)
    run = finished_run(tmp_path / "run", TASK, TASK.start.replace("x / 2", "x * 0.5"))
    result = (run / "result.json").read_text()
    (run / "result.json").write_text(result if is_faster else result.replace(":1.5,", ":1.0,"))
    console = Console(record=True)
    show_export(exporting.export_run(run, None, {"sandbox": "process"}, print), console)
    assert (run / "export" / "axpy.patch").exists() == is_faster
    assert ("Nothing beat the start" in console.export_text()) != is_faster


def examiner(on_gpu):
    found = _CannotRun()
    found.on_gpu, found._was_miscompiled = on_gpu, False
    return found


@pytest.mark.parametrize("check", ["compiles", "fallback", "cuda_graph"])
def test_any_wrong_number_withholds_the_module(check):
    examiner(False)._refuse_wrong_numbers([Finding(check=check, problem="it raised")], True)
    wrong = Finding(check=check, problem="off by one", is_wrong=True)
    with pytest.raises(NoModule, match="off by one"):
        examiner(False)._refuse_wrong_numbers([wrong], True)


def test_a_triton_op_that_compiles_wrongly_must_pass_as_a_custom_op():
    on_a_card = examiner(True)
    on_a_card._refuse_wrong_numbers([Finding(check="compiles", problem="off", is_wrong=True)], True)
    on_a_card._refuse_wrong_numbers([Finding(check="compiles", problem=None)], False)
    with pytest.raises(NoModule, match="it raised"):
        on_a_card._refuse_wrong_numbers([Finding(check="opcheck", problem="it raised")], False)


def test_a_custom_op_that_compiles_wrongly_gets_no_further_round():
    on_a_card = examiner(True)
    on_a_card._refuse_wrong_numbers(
        [Finding(check="compiles", problem="it cannot be traced")], True
    )
    wrong = Finding(check="compiles", problem="off", is_wrong=True)
    with pytest.raises(NoModule, match="off"):
        on_a_card._refuse_wrong_numbers([wrong], False)


def test_an_op_is_not_sampled_on_rare_values():
    """`opcheck` takes a NaN for an error, and a mask value would widen the tolerance."""
    calls = [
        Call(shapes="CHECK", index=at, arguments={"kind": "dict"}, is_rare=at == 1)
        for at in range(3)
    ]
    operators = [SimpleNamespace(calls=calls), SimpleNamespace(calls=calls[:2])]
    assert samples_of(SimpleNamespace(operators=operators)) == [("CHECK", 2), ("CHECK", 0)]


@pytest.mark.parametrize("name", ["b.py", "export.json", "sub"])
def test_a_file_of_the_users_stops_all_writing(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UsageError, match=name):
        write_export(tmp_path, EXPORT, {"a.py": b"a", "b.py": b"b", "sub/c.py": b"c"})
    assert contents(tmp_path) == {name: b"mine"}


def test_a_second_export_replaces_only_what_the_first_wrote_and_nobody_edited(tmp_path):
    write_export(tmp_path, EXPORT, {"a.py": b"1", "stale.patch": b"1", "edited.py": b"1"})
    (tmp_path / "edited.py").write_text("mine")
    with pytest.raises(UsageError, match="has been edited"):
        write_export(tmp_path, EXPORT, {"a.py": b"2", "edited.py": b"2"})
    write_export(tmp_path, EXPORT, {"a.py": b"2"})
    (tmp_path / "export.json").unlink()
    assert contents(tmp_path) == {"a.py": b"2", "edited.py": b"mine"}


def test_nothing_is_written_outside_the_folder(tmp_path):
    with pytest.raises(UsageError, match="outside"):
        write_export(tmp_path / "out", EXPORT, {"task/../../escaped.py": b""})
    assert contents(tmp_path) == {}


def test_with_a_gpu_build_inductor_is_imported_only_after_the_fork():
    """Its import asks for the GPU in torch 2.11, and then no runner could use one."""
    script = (
        "import sys, torch; torch.backends.cuda.is_built = lambda: True\n"
        "from flopsmith.worker.export import jobs; jobs.load_before_forking()\n"
        "sys.exit('torch._inductor.runtime.benchmarking' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
