"""Flags are made from `Settings`, and each command hands on those that it offers."""

import json

import pytest

from flopsmith.protocol.failures import Note
from tests.support.toy_judge import ToyJudge


def test_help_gives_the_defaults_of_the_settings(toy, monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 200)
    ended = toy.flopsmith("run", "--help")
    rows = {line.split()[1]: line for line in ended.stdout.splitlines() if line.startswith("│ --")}
    defaults = {"--rounds": "8", "--max-tokens": "1,000,000", "--timeout": "120", "--tune": "yes"}
    defaults |= {"--sandbox": "auto", "--translate": "no", "--max-minutes": "60"}
    assert [flag for flag, text in defaults.items() if f"Default: {text}." not in rows[flag]] == []


def test_a_flag_that_is_left_out_leaves_the_stored_setting(toy):
    toy.start("--max-dollars", 0.25, "--effort", "quick", "--patience", 2)
    toy.resume("--patience", 3)
    stored = json.loads(toy.read("run.json"))["settings"]
    expected = {"max_dollars": 0.25, "effort": "quick", "patience": 3, "tune": False, "rounds": 8}
    assert stored.items() >= expected.items()


@pytest.mark.parametrize("shape", ["rows", "rows=-1", "rows=[1]", "a b=1"])
def test_a_bad_shape_is_refused(toy, shape):
    ended = toy.flopsmith("check", "--task", toy.task, "--shape", shape, "--json")
    assert (ended.status, "--shape" in ended.json["error"]) == (2, True)


def test_init_gives_its_notes_as_text_and_overwrites_nothing(toy, tmp_path):
    class Importing(ToyJudge):
        def __init__(self, task, settings):
            news = {"notes": [Note("example", "One call is left out.")], "pending": None}
            super().__init__(task.model_copy(update=news), settings)

    toy.judge, words = Importing, ("init", "mine", "--shape", "rows=8", "--json")
    assert toy.flopsmith(*words).result["notes"] == ["One call is left out."]
    (tmp_path / "mine/kernel.py").write_text("mine")
    assert toy.flopsmith(*words).status == 2
    assert ((tmp_path / "mine/kernel.py").read_text(), len(toy.judges)) == ("mine", 1)
