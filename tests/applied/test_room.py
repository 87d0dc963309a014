"""A verdict on a step, on a GPU with little free memory."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from flopsmith.judge.step import StepVerdict
from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.protocol.failures import Refused
from flopsmith.protocol.model import Setting
from flopsmith.protocol.step import StepEvaluation
from flopsmith.worker.model.comparison import Comparison

GB = 10**9
TIMED = StepEvaluation(True, unchecked=["timed"])


class WithoutProcesses(Comparison):
    def _side(self, *_, **__):
        return SimpleNamespace(stop=lambda: None)

    _peer = _begin_references = _finish_references = _watched_steps = lambda *_: ()

    def _checked(self, _):
        return StepEvaluation(True)

    def _timed(self, *_):
        return TIMED


@pytest.fixture
def card(monkeypatch):
    card = SimpleNamespace(free=80)
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda: (card.free * GB, 80 * GB))
    return card


def comparison(peak_gb):
    setup = SimpleNamespace(on_gpu=True, app=SimpleNamespace(entry="app.py"))
    host = SimpleNamespace(setup=setup, lease=SimpleNamespace(held=lambda _: nullcontext()))
    request = SimpleNamespace(setting=Setting(), seconds=1, timed=True, peak_bytes=peak_gb * GB)
    return WithoutProcesses(host, request)


def test_other_jobs_are_a_fault_of_the_environment_until_they_end(card):
    card.free = 30
    judge = comparison(peak_gb=20)
    with pytest.raises(EnvironmentFault, match="needs about 52 GB"):
        judge.judge("module", None)
    card.free = 78
    assert judge.judge("module", None) is TIMED


def test_a_model_that_no_free_card_holds_twice_says_so(card):
    found = comparison(peak_gb=40).judge("module", None)
    verdict = StepVerdict(correct=None, unchecked=found.unchecked)
    assert "does not hold the model twice" in verdict.objection("Block")


def test_a_winner_is_blamed_for_running_out_only_on_a_free_card(card, monkeypatch):
    def run_out(*_):
        raise Refused("runtime", "OutOfMemoryError: CUDA out of memory")

    monkeypatch.setattr(WithoutProcesses, "_timed", run_out)
    assert comparison(peak_gb=18).judge("module", None).correct is False
    judge, card.free = comparison(peak_gb=18), 50
    with pytest.raises(EnvironmentFault, match="other jobs"):
        judge.judge("module", None)
