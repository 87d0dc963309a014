"""Bad input, and folders that hold the user's files."""

import json

import pytest

from flopsmith.export.outcome import Export, gradient_cautions, write_export
from flopsmith.graph import exporting
from flopsmith.protocol.errors import UsageError
from flopsmith.report.result import Result
from tests.export.finished_runs import CASES, finished_run, task_in
from tests.support.machine import flopsmith

EXPORT = Export(task="t", improved=True, speed=None, patched_file="kernel.py")
TASK = task_in(CASES / "axpy")


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


@pytest.mark.slow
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


def test_a_run_says_that_its_winner_is_no_copy_to_train_with(tmp_path):
    task = task_in(CASES / "unjudged_backward")
    run = finished_run(tmp_path / "run", task, task.start)
    result = Result.model_validate_json((run / "result.json").read_text())
    assert "`flopsmith export`" in gradient_cautions(task, result)[0]
    assert gradient_cautions(task_in(CASES / "clamp"), result) == []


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


def test_nothing_is_written_through_a_link(tmp_path):
    write_export(tmp_path, EXPORT, {"a.py": b"1"})
    (tmp_path / "a.py").rename(tmp_path / "mine.py")
    (tmp_path / "a.py").symlink_to("mine.py")
    with pytest.raises(UsageError, match="is yours"):
        write_export(tmp_path, EXPORT, {"a.py": b"2"})
    assert (tmp_path / "mine.py").read_bytes() == b"1"
