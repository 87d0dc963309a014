"""Times kernels and PyTorch in turn, on the same changing inputs, and checks what they return."""

import secrets
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from flopsmith.protocol.measurements import Measurement, Sample
from flopsmith.worker.recipe import derive
from flopsmith.worker.referee.entrant import Entrant
from flopsmith.worker.referee.foreign_work import require_no_foreign_work, unexplained_work
from flopsmith.worker.referee.lanes import KernelLane, Lane, Round, TorchLane
from flopsmith.worker.referee.oracle import expect
from flopsmith.worker.referee.remote import well_formed
from flopsmith.worker.referee.trial import Trial
from flopsmith.worker.referee.variants import shuffle, stress_data
from flopsmith.worker.refusal import Refused
from flopsmith.worker.runtime.compare import near
from flopsmith.worker.runtime.expected import Expected, pooled
from flopsmith.worker.stopwatch import Stopwatch
from flopsmith.worker.timed_calls import SAMPLES_A_LAP
from flopsmith.worker.wire import Message

_WARM_UP_ROUNDS = 3
_TURNS = 12
"""Each begins by taking memory from the driver, which is too slow to do for every lap."""
_MOST_LAPS_A_TURN = 4
_STRESS_LAPS = 5
_DEVICE_BUDGET_US = 2e6
_SAMPLE_SLACK = 3.0
"""A lap's sample is held to a bound that was worked out on another lap's inputs."""
_random = secrets.SystemRandom()
_Item = TypeVar("_Item")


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
        warm_up = _take_turns(lanes, [self._draw(_WARM_UP_ROUNDS)], traced=False)
        round_us = sum(laps[-1]["us"] for laps in warm_up.values())
        affordable = int(_DEVICE_BUDGET_US / max(round_us, 1) / _TURNS)
        a_turn = max(1, min(_MOST_LAPS_A_TURN, affordable))
        rounds = self._draw(count := a_turn * _TURNS)
        laps = _take_turns(lanes, _in_turns(rounds, a_turn), traced=True)
        with well_formed():
            excused = self._unexplained_in_the_original(laps["start"])
            for lap in laps["candidate"]:
                require_no_foreign_work(lap, self.seen, self.trial.task.library_calls, excused)
        checked = self._check(candidate, rivals["start"], rounds)
        return {
            "laps": laps,
            "measurements": {name: _measurement(own, a_turn) for name, own in laps.items()},
            "host_us": candidate.host_us(count),
            "checked": checked,
        }

    def stress(self) -> dict[str, dict[str, Measurement]]:
        """The candidate and the start on each kind of larger or more peaked data."""
        recipes = stress_data(self.trial.task, self.trial.arguments)
        lanes: dict[str, Lane] = {
            "candidate": KernelLane(self.trial, self.candidate, is_rival=False),
            "start": KernelLane(self.trial, self.rivals["start"], is_rival=True),
        }
        turns = [[Round(recipe, 0, False, {})] * _STRESS_LAPS for recipe in recipes.values()]
        laps = _take_turns(lanes, turns, traced=True)
        by_lane = {name: _measurement(own, _STRESS_LAPS).turns for name, own in laps.items()}
        return {
            data: {name: Measurement([own[turn]]) for name, own in by_lane.items()}
            for turn, data in enumerate(recipes)
        }

    def _unexplained_in_the_original(self, laps: list[Message]) -> Counter[str]:
        """The user's code may do work that no watch sees, as when it prints a tensor."""
        task, seen = self.trial.task, self.trial.case.seen
        if not (seen and task.is_original(self.rivals["start"].source)):
            return Counter()
        return unexplained_work(laps, seen, task.library_calls)

    def _draw(self, count: int) -> list[Round]:
        task, arguments = self.trial.task, self.trial.arguments
        # Every round is equally likely to be the last one kept.
        keeps = (_random.randrange(number + 1) == 0 for number in range(count))
        return [Round(shuffle(task, arguments), secrets.randbits(62), keep, {}) for keep in keeps]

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


def _take_turns(
    lanes: dict[str, Lane], turns: list[list[Round]], traced: bool
) -> dict[str, list[Message]]:
    """Each lane's laps. The lanes take each turn in a random order."""
    for lane in lanes.values():
        lane.start(traced)
    try:
        for layout, rounds in enumerate(turns):
            for name in _random.sample(list(lanes), len(lanes)):
                for round_, samples in zip(
                    rounds, lanes[name].take_turn(rounds, layout), strict=True
                ):
                    round_.samples[name] = samples
    finally:
        laps = {name: lane.stop() for name, lane in lanes.items() if name != "candidate"}
    laps["candidate"] = lanes["candidate"].stop()
    if len(laps["candidate"]) != sum(map(len, turns)):
        raise Refused("rule", "its process reported another number of calls than were made")
    return laps


def _in_turns(items: list[_Item], a_turn: int) -> list[list[_Item]]:
    return [items[first : first + a_turn] for first in range(0, len(items), a_turn)]


def _measurement(laps: list[Message], a_turn: int) -> Measurement:
    return Measurement(_in_turns([Sample(lap["us"], lap["gaps"]) for lap in laps], a_turn))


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
