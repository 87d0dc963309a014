"""An output of a few elements is judged over several draws. A large one beside it is not."""

from dataclasses import replace

import pytest
import torch

from flopsmith.protocol.failures import Refused
from flopsmith.worker.referee.checked_call import CheckedCall
from flopsmith.worker.referee.inputs import Case
from flopsmith.worker.task_folder import read_folder
from tests.support.machine import CASES

SIZE = 1024


def reference(x):
    return x.relu(), x.sum()


def judge(monkeypatch, kernel, calls):
    """The first draw sums to zero, and the later ones are random."""

    def call(trial, *_):
        calls.append(trial)
        return list(kernel(*trial.arguments)), {}

    monkeypatch.setattr(CheckedCall, "_call", call)
    monkeypatch.setattr(
        "flopsmith.worker.referee.checked_call.fresh_inputs", lambda *_: (torch.randn(SIZE),)
    )
    task = replace(read_folder(CASES / "relu"), reference=reference)
    cancelling = torch.tensor([1.0, -1.0]).repeat(SIZE // 2)
    CheckedCall(task, "cpu", Case({}, "CHECK"), (cancelling,)).make(None, None)


def test_a_rounding_error_in_a_sum_that_cancels_is_forgiven(monkeypatch):
    calls = []
    judge(monkeypatch, lambda x: (x.relu(), x.sum() + 1e-7), calls)
    assert len(calls) == 8


def test_a_sum_that_is_wrong_in_every_draw_is_refused(monkeypatch):
    with pytest.raises(Refused, match="output 1 differs"):
        judge(monkeypatch, lambda x: (x.relu(), x.sum() + 0.1), [])


def test_a_large_output_gets_no_further_draws(monkeypatch):
    calls = []

    def off_at_first(x):
        return x.relu() * (1 + 1e-6 * (len(calls) == 1)), x.sum()

    with pytest.raises(Refused, match="output 0 differs"):
        judge(monkeypatch, off_at_first, calls)
    assert len(calls) == 1
