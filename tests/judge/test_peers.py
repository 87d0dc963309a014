"""`torch.compile` as a rival."""

from types import SimpleNamespace

import pytest

from flopsmith.worker.referee import peers
from flopsmith.worker.referee.remote import Stage
from flopsmith.worker.referee.shapes import Case
from flopsmith.worker.refusal import Refused

CASE = Case({"n": 1}, "BENCH")
BASELINE = SimpleNamespace(
    start=None,
    benches=[CASE],
    bench_inputs={CASE: ()},
    trial=lambda case: SimpleNamespace(expected=SimpleNamespace(mutated=[])),
)


def compiled_with(monkeypatch, faults):
    """Returns each peer's compiles. Those with the card alone meet `faults`, one after another."""
    turn = SimpleNamespace(mode="shared")
    turn.take = lambda mode: setattr(turn, "mode", mode)

    class Peer:
        def __init__(self, stage, source, seconds, seed):
            self.source, self.seconds, self.remote = source, seconds, self
            self.staged, self.compiles = False, []

        def prepare(self):
            return self

        def stage(self, key, arguments):
            self.staged = True

        def allow(self, seconds):
            self.seconds = seconds

        def discard(self):
            self.staged = False

        def ask(self, do, **arguments):
            if do == "lap":
                assert self.staged
                self.compiles.append((turn.mode, self.seconds))
                if turn.mode == "alone" and faults:
                    self.discard()
                    raise Refused(faults.pop(0), "it went wrong")

    monkeypatch.setattr(peers, "Entrant", Peer)
    stage = Stage(spawner=None, device="cuda", card={}, tf32=False)
    return [each.compiles for each in peers.compile_peers(stage, BASELINE, {}, turn).values()]


def test_a_compile_that_hangs_is_cut_short_and_made_again(monkeypatch):
    assert compiled_with(monkeypatch, ["timeout"]) == [
        [("shared", 300), ("alone", 45), ("alone", 300)],
        [("shared", 300), ("alone", 45)],
    ]


@pytest.mark.parametrize("faults", [["timeout", "timeout"], ["runtime"]])
def test_a_second_hang_or_any_other_fault_is_final(monkeypatch, faults):
    with pytest.raises(Refused, match="it went wrong"):
        compiled_with(monkeypatch, faults)


@pytest.mark.gpu
def test_it_is_timed_in_the_same_race(judge_of):
    judge = judge_of("softmax")
    speed = judge.check_against_peers(judge.task.start).speed
    assert speed.over_compiled.speedup == pytest.approx(speed.compiled_us / speed.time_us, rel=0.1)
