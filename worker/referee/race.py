"""Times kernels and PyTorch in turn, on the same changing inputs, and checks what they return."""

import secrets
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from flopsmith.worker.recipe import derive
from flopsmith.worker.referee.entrant import Entrant
from flopsmith.worker.referee.foreign_work import require_no_foreign_work, unexplained_work
from flopsmith.worker.referee.lanes import KernelLane, Lane, Round, TorchLane
from flopsmith.worker.referee.oracle import expect
from flopsmith.worker.referee.remote import well_formed
from flopsmith.worker.referee.trial import Trial
from flopsmith.worker.referee.variants import shuffle
from flopsmith.worker.refusal import Refused
from flopsmith.worker.runtime.compare import near
from flopsmith.worker.runtime.expected import Expected, pooled
from flopsmith.worker.stopwatch import Stopwatch
from flopsmith.worker.timed_calls import SAMPLES_A_LAP
from flopsmith.worker.wire import Message

_WARM_UP_ROUNDS = 3
_MOST_ROUNDS = 48
_FEWEST_ROUNDS = 12
_TURNS = 8
"""Each begins by taking memory from the driver, which is too slow to do for every lap."""
_DEVICE_BUDGET_US = 2e6
_SAMPLE_SLACK = 3.0
"""A lap's sample is held to a bound that was worked out on another lap's inputs."""
_random = secrets.SystemRandom()


@dataclass
class Race:
    """At one BENCH shape. `rivals` holds `start` and perhaps `best`."""

    trial: Trial
    candidate: Entrant
    rivals: dict[str, Entrant]
    stopwatch: Stopwatch
    seen: Message
    """In the candidate's watched call at this shape."""

    def run(self) -> Message:
        candidate = KernelLane(self.trial, self.candidate, is_rival=False)
        rivals = {name: KernelLane(self.trial, each, True) for name, each in self.rivals.items()}
        lanes: dict[str, Lane] = {"candidate": candidate, **rivals}
        if reference := self.trial.task.reference:
            lanes["torch"] = TorchLane(reference, self.trial, self.stopwatch)
        warm_up, _ = self._rounds(lanes, _WARM_UP_ROUNDS, traced=False)
        round_us = sum(laps[-1]["us"] for laps in warm_up.values())
        count = max(_FEWEST_ROUNDS, min(_MOST_ROUNDS, int(_DEVICE_BUDGET_US / max(round_us, 1))))
        laps, rounds = self._rounds(lanes, count, traced=True)
        if len(laps["candidate"]) != count:
            raise Refused("rule", "its process reported another number of calls than were made")
        with well_formed():
            excused = self._unexplained_in_the_original(laps["start"])
            for lap in laps["candidate"]:
                require_no_foreign_work(lap, self.seen, self.trial.task.library_calls, excused)
        checked = self._check(candidate, rivals["start"], rounds)
        return {"laps": laps, "host_us": candidate.host_us(count), "checked": checked}

    def _unexplained_in_the_original(self, laps: list[Message]) -> Counter[str]:
        """The user's code may do work that no watch sees, as when it prints a tensor."""
        task, seen = self.trial.task, self.trial.case.seen
        if not (seen and task.is_original(self.rivals["start"].source)):
            return Counter()
        return unexplained_work(laps, seen, task.library_calls)

    def _rounds(
        self, lanes: dict[str, Lane], count: int, traced: bool
    ) -> tuple[dict[str, list[Message]], list[Round]]:
        rounds: list[Round] = []
        order, laps_a_turn = list(lanes), max(count // _TURNS, _WARM_UP_ROUNDS)
        for lane in lanes.values():
            lane.start(traced)
        try:
            for first in range(0, count, laps_a_turn):
                drawn = [self._draw(number) for number in range(count)[first : first + laps_a_turn]]
                _random.shuffle(order)
                for name in order:
                    taken = lanes[name].take_turn(drawn, layout=first)
                    for round_, samples in zip(drawn, taken, strict=True):
                        round_.samples[name] = samples
                rounds += drawn
        finally:
            laps = {name: lane.stop() for name, lane in lanes.items() if name != "candidate"}
        return {**laps, "candidate": lanes["candidate"].stop()}, rounds

    def _draw(self, number: int) -> Round:
        # Every round is equally likely to be the last one kept.
        keep = _random.randrange(number + 1) == 0
        return Round(shuffle(self.trial.task, self.trial.arguments), secrets.randbits(62), keep, {})

    def _check(self, candidate: KernelLane, start: KernelLane, rounds: list[Round]) -> bool:
        """False if the shuffled inputs are outside the task's domain, and so prove nothing."""
        expected = self._expected([each for each in rounds if each.kept][-1])
        if not _counts(expected.large_only(), candidate.kept(), start.kept):
            return False
        if expected.has_small:
            return self._check_together(rounds)
        gaps = [_SAMPLE_SLACK * each.largest_gap() for each in expected.standards]
        for number, lap in enumerate((each.samples for each in rounds), 1):
            want = lap.get("torch", lap["start"])
            if not near(lap["candidate"], want, gaps) and near(lap["start"], want, gaps):
                raise Refused("mismatch", f"timed call {number} returned wrong values")
        return True

    def _check_together(self, rounds: list[Round]) -> bool:
        """For small outputs: the samples of all rounds, as if they were one output."""
        expected = pooled([self._expected(e).sampled(e.seed, SAMPLES_A_LAP) for e in rounds])

        def stacked(lane: str) -> list[Tensor]:
            by_output = zip(*(each.samples[lane] for each in rounds), strict=True)
            try:
                return [torch.stack(each).to(self.trial.device) for each in by_output]
            except (RuntimeError, ValueError):
                raise Refused("mismatch", "its timed calls returned differing shapes") from None

        return _counts(expected, stacked("candidate"), lambda: stacked("start"))

    def _expected(self, round_: Round) -> Expected:
        return expect(self.trial.task, derive(self.trial.arguments, round_.recipe))


def _counts(expected: Expected, results: list[Tensor], starts: Callable[[], list[Tensor]]) -> bool:
    """Raises `Refused` for wrong results, unless the starting kernel's are wrong too."""
    try:
        expected.judge(results)
    except Refused as refusal:
        try:
            expected.judge(starts())
        except Refused:
            return False
        raise refusal from None
    return True
