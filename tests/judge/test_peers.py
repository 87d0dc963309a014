"""`torch.compile` as a rival."""

from types import SimpleNamespace

import pytest

from flopsmith.protocol.failures import Refused
from flopsmith.worker.referee import peers
from flopsmith.worker.referee.runners import RunnerSetup


def compiled_with(monkeypatch, faults):
    """Each try meets the next of `faults`. Returns the peers, and those that were discarded."""
    discarded = []

    def call_once(runners, calls):
        if faults:
            raise Refused(faults.pop(0), "it went wrong")

    def peer(*_):
        return SimpleNamespace(runner=None, discard=lambda: discarded.append(1))

    monkeypatch.setattr(peers, "Kernel", peer)
    monkeypatch.setattr(peers, "_call_once", call_once)
    return peers.compile_peers(
        RunnerSetup(None, None, "cuda", None, False), {}, [], None
    ), discarded


def test_a_compile_that_hangs_is_made_again(monkeypatch):
    found, discarded = compiled_with(monkeypatch, ["timeout"])
    assert (list(found), len(discarded)) == (["compiled 0", "compiled 1"], 2)


@pytest.mark.parametrize("faults", [["timeout", "timeout"], ["runtime"]])
def test_a_second_hang_or_any_other_fault_is_final(monkeypatch, faults):
    with pytest.raises(Refused, match="it went wrong"):
        compiled_with(monkeypatch, faults)


@pytest.mark.gpu
def test_it_is_timed_in_the_same_benchmark(judge_of):
    judge = judge_of("softmax")
    speed = judge.check_against_peers(judge.task.start).speed
    assert speed.over_compiled.speedup == pytest.approx(speed.compiled_us / speed.time_us, rel=0.1)
