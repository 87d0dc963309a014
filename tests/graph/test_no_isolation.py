"""A machine that can isolate nothing runs no code that a model wrote."""

import pytest

from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.sandbox import Isolation
from tests.graph.foreign import as_another_user
from tests.support.toy_judge import ToyJudges, rewrite


@pytest.fixture
def lose_isolation(monkeypatch):
    nothing = Isolation("local", "none", admits_model_code=False)

    def examiner(*_):
        raise UsageError("The export was let through.")

    def lose():
        monkeypatch.setattr(ToyJudges, "isolation", lambda *_: nothing)
        monkeypatch.setattr("flopsmith.judge.pool.Pool.take", examiner)

    return lose


def test_resuming_as_builtin_does_not_run_a_models_attempts(toy, lose_isolation):
    assert toy.run([rewrite(2)]).status == 0
    toy.work.clear()
    lose_isolation()
    ended = toy.resume("--model", "builtin", "--target", "gfx950")
    assert (ended.status, toy.work) == (4, [])
    assert "--sandbox docker" in ended.json["error"]


def test_a_models_winner_is_not_exported_from_a_run_that_ended_as_builtin(toy, lose_isolation):
    assert toy.run([rewrite(2)]).status == 0
    assert toy.resume("--model", "builtin").result["model"] == "builtin"
    lose_isolation()
    assert "--sandbox docker" in toy.flopsmith("export", toy.out, "--json").json["error"]


def test_a_run_that_no_model_has_answered_goes_on_as_builtin(toy, lose_isolation):
    assert toy.start("--model", "manual").status == 3
    lose_isolation()
    assert toy.resume().status == 4
    assert toy.resume("--model", "builtin").result["status"] == "done"
    assert "let through" in toy.flopsmith("export", toy.out, "--json").json["error"]


def test_someone_elses_task_is_neither_resumed_nor_exported(toy, lose_isolation, tmp_path):
    with as_another_user(tmp_path):
        assert toy.start("--model", "builtin").status == 0
    toy.work.clear()
    lose_isolation()
    ended = toy.resume("--sandbox", "auto", "--target", "gfx950")
    assert (ended.status, toy.work, "someone else's" in ended.json["error"]) == (4, [], True)
    assert "--sandbox docker" in toy.flopsmith("export", toy.out, "--json").json["error"]


def test_a_replay_does_not_import_its_task_at_new_shapes(toy, lose_isolation):
    assert toy.run([rewrite(2)]).status == 0
    toy.judges.clear()
    lose_isolation()
    ended = toy.flopsmith("run", "--model", f"replay:{toy.out}", "--shape", "n=8", "--json")
    assert (ended.status, toy.judges) == (4, [])
