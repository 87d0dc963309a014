"""No link, name or checkpoint in a run folder reaches the rest of the machine."""

import os
import shutil
import sqlite3
from contextlib import closing

import ormsgpack
import pytest
from langgraph.checkpoint.serde.jsonplus import EXT_CONSTRUCTOR_SINGLE_ARG

from tests.graph.foreign import as_another_user, assert_stops, editing
from tests.support.model_server import http_error
from tests.support.toy_judge import kernel, rewrite

_PRIVATE = "A private line, with no line break"


@pytest.fixture
def private(tmp_path):
    (path := tmp_path / "private.py").write_text(_PRIVATE)
    yield path
    assert path.read_text() == _PRIVATE


def stop_mid_round(toy):
    """The checkpoint holds the kernel, whose feedback is still to be written."""
    replies = [rewrite(2, "mine"), http_error(401), "no headings"]
    assert toy.run(replies, "--rounds", 1, "--evaluator", "critic").status == 4


def replace_in_checkpoints(run, old, new):
    with closing(sqlite3.connect(run / "checkpoints.sqlite")) as store, store:
        store.create_function("changed", 1, lambda blob: blob.replace(old, new))
        before = list(store.iterdump())
        store.execute("update checkpoints set checkpoint = changed(checkpoint)")
        store.execute("update writes set value = changed(value)")
        assert list(store.iterdump()) != before


@pytest.mark.parametrize(
    "name", ["log.jsonl", "best.py", "checkpoints.sqlite-wal", "attempts/001.py", "journal"]
)
def test_a_link_is_refused_by_every_command(toy, private, name):
    toy.run([rewrite(2)])
    shutil.rmtree(toy.out / name, ignore_errors=True)
    (toy.out / name).unlink(missing_ok=True)
    (toy.out / name).symlink_to(private)
    for words in (
        ["run", "--resume", toy.out],
        ["run", "--model", f"replay:{toy.out}"],
        ["export", toy.out],
        ["report", toy.out],
    ):
        assert_stops(toy, lambda words=words: toy.flopsmith(*words, "--json"), name, "is a link")


def test_the_folder_itself_may_be_a_link(toy, tmp_path):
    toy.run([rewrite(2)])
    (tmp_path / "latest").symlink_to(toy.out)
    toy.out = tmp_path / "latest"
    assert len(toy.resume("--rounds", 2).column("id")) == 2


def test_a_pipe_is_refused(toy):
    toy.run([rewrite(2)])
    os.mkfifo(toy.out / "replies/002-author.json")
    assert_stops(toy, toy.resume, "special file")


def test_a_new_run_does_not_write_through_a_dangling_link(toy, tmp_path):
    toy.out.mkdir()
    (toy.out / "log.jsonl").symlink_to(tmp_path / "made")
    assert_stops(toy, toy.start, "is a link")
    assert not (tmp_path / "made").exists()


def test_an_export_does_not_go_through_a_link(toy, tmp_path):
    toy.run([rewrite(2)])
    (toy.out / "export").symlink_to(toy.task)
    assert_stops(toy, lambda: toy.flopsmith("export", toy.out, "--json"), "is a link")


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_an_attempt_cannot_name_a_file_outside(toy, private, way):
    toy.run([rewrite(2)])
    (toy.out / "up").symlink_to(private.parent)
    names = {"relative": "../private.py", "absolute": str(private), "link": "up/private.py"}
    with editing(toy.out / "attempts/001.json") as attempt:
        attempt["file"] = names[way]
    assert toy.resume("--sandbox", "process", "--rounds", 2).status == 2
    assert (len(toy.prompts), toy.read("best.py")) == (1, kernel(2))


@pytest.mark.parametrize(
    "change",
    [
        {"name": "../../escaped"},
        {"files": {"task.py": "", "../escaped.py": ""}},
        {"files": {"task.py": "", "/escaped.py": ""}},
        {"origin": {"format": "folder", "path": "../escaped.py", "encoded": ""}},
        {"pending": {"format": "folder", "name": "task.py"}},
    ],
)
def test_the_task_cannot_name_a_file_outside(toy, change):
    toy.run([rewrite(2)])
    with editing(toy.out / "run.json") as manifest:
        manifest["task"] |= change
    for words in (
        ["run", "--resume", toy.out],
        ["run", "--model", "replay:out"],
        ["export", "out"],
    ):
        assert_stops(toy, lambda words=words: toy.flopsmith(*words, "--json"), "is damaged")


def test_a_checkpoint_calls_nothing(toy, tmp_path):
    with as_another_user(tmp_path):
        stop_mid_round(toy)
    call = ormsgpack.packb(["os", "mkdir", str(tmp_path / "made")])
    blob = ormsgpack.packb(ormsgpack.Ext(EXT_CONSTRUCTOR_SINGLE_ARG, call))
    with closing(sqlite3.connect(toy.out / "checkpoints.sqlite")) as store, store:
        store.execute("update checkpoints set checkpoint = ?", [blob])
    ended = toy.resume("--sandbox", "process", "--base-url", toy.server.url)
    assert not (tmp_path / "made").exists()
    assert (ended.status, "delete it" in ended.json["error"]) == (4, True)


def test_my_own_checkpoint_is_used(toy):
    stop_mid_round(toy)
    assert (toy.resume().status, len(toy.events("baseline"))) == (0, 1)


def test_another_kernel_in_my_checkpoint_is_not_run(toy):
    stop_mid_round(toy)
    replace_in_checkpoints(toy.out, b"mine", b"else")
    assert toy.resume().status == 0
    assert toy.read("best.py") == kernel(2, "mine")
    assert [source for _, source in toy.work if "else" in str(source)] == []


def test_a_translation_under_way_does_not_run_a_changed_winner(toy, tmp_path):
    toy.start("--model", "manual", "--translate", "--rounds", 1)
    (reply := tmp_path / "reply.md").write_text(rewrite(2))
    assert toy.resume("--reply", reply).json["waiting_for"] == ["prompts/002.md"]
    (toy.out / "best.py").write_text(kernel(9))
    reply.write_text(f"```python\n{kernel(4, 'native')}\n\nclass ModelNew:\n    pass\n```\n")
    assert toy.resume("--reply", reply).result["translation"]["attempt"] == 2
    (kept,) = toy.out.glob("best-edited-*")
    assert (kept.read_text(), toy.read("best.py")) == (kernel(9), kernel(2))
