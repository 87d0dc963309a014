"""What the start launches, and not the task's format, says whether it is eager PyTorch."""

from functools import partial

import pytest

from tests.support import toy_judge
from tests.support.scripted_judge import make_setup

PLAIN = "def run(x, n):\n    return x\n"


@pytest.mark.parametrize(
    ("start", "library_calls", "is_eager"),
    [(PLAIN, True, True), (toy_judge.START, True, False), (PLAIN, False, False)],
    ids=["plain PyTorch", "a kernel beside PyTorch", "no library calls"],
)
def test_a_run_and_a_check_name_an_eager_start(toy, monkeypatch, start, library_calls, is_eager):
    monkeypatch.setattr(toy_judge, "make_setup", partial(make_setup, library_calls=library_calls))
    (toy.task / "kernel.py").write_text(start)
    assert toy.start("--model", "builtin").result["starts_from_eager"] is is_eager
    checked = toy.flopsmith("check", "--task", toy.task, "--sandbox", "process")
    assert checked.status == 0
    assert ("eager PyTorch (the start)" in checked.stdout) is is_eager
