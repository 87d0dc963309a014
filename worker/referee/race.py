"""Times kernels and PyTorch in turn, on the same changing inputs, and checks what they return."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from flopsmith.worker.recipe import Recipe, derive
from flopsmith.worker.referee.entrant import Entrant
from flopsmith.worker.referee.foreign_work import require_no_foreign_work
from flopsmith.worker.referee.oracle import Expected, expect, pooled
from flopsmith.worker.referee.remote import well_formed
from flopsmith.worker.referee.trial import FEW_ELEMENTS, Trial
from flopsmith.worker.referee.variants import shuffle
from flopsmith.worker.refusal import Refused
from flopsmith.worker.stopwatch import Stopwatch
from flopsmith.worker.timed_calls import SAMPLES_A_LAP, TimedCalls
from flopsmith.worker.wire import Message

_WARM_UP_ROUNDS = 3
_MOST_ROUNDS = 48
_FEWEST_ROUNDS = 12
_DEVICE_BUDGET_US = 2e6
_SAMPLE_SLACK = 3.0
"""A lap's sample is held to a bound that was worked out on another lap's inputs."""
_random = secrets.SystemRandom()


class RivalFailed(Exception):
    """A kernel that has already passed stopped working, which is no fault of the candidate."""


class _Round(NamedTuple):
    recipe: Recipe
    seed: int
    kept: bool
    samples: dict[str, list[Tensor]]


class _Lane(Protocol):
    def start(self, traced: bool) -> None: ...
    def lap(self, recipe: Recipe, seed: int, keep: bool) -> list[Tensor]: ...
    def stop(self) -> list[Message]: ...


class _TorchLane:
    def __init__(self, reference: Callable[..., Any], trial: Trial, stopwatch: Stopwatch) -> None:
        self._reference, self._stopwatch = reference, stopwatch
        self._calls = TimedCalls(stopwatch, trial.arguments, trial.expected.mutated)

    def start(self, traced: bool) -> None:
        self._stopwatch.start(traced)

    def stop(self) -> list[Message]:
        return self._stopwatch.stop()

    def lap(self, recipe: Recipe, seed: int, keep: bool) -> list[Tensor]:
        self._calls.lap(self._reference, recipe)
        samples = self._calls.inspect(seed, keep=False)
        torch.cuda.synchronize()
        return samples


class _KernelLane:
    def __init__(self, trial: Trial, entrant: Entrant, is_rival: bool) -> None:
        self._is_rival = is_rival
        with self._blame():
            self._remote = entrant.remote
            self._remote.stage(trial.case.key, trial.arguments)
        self._ask("take_inputs", key=trial.case.key, mutated=trial.expected.mutated)

    def start(self, traced: bool) -> None:
        self._ask("start_laps", traced=traced)

    def lap(self, recipe: Recipe, seed: int, keep: bool) -> list[Tensor]:
        self._ask("lap", recipe=recipe)
        # Read on the CPU, so that the referee leaves the GPU to the next lane.
        return self._remote.read(self._ask("inspect", seed=seed, keep=keep), "cpu")

    def stop(self) -> list[Message]:
        with well_formed():
            return [_lap_of(each) for each in list(self._ask("stop_laps"))]

    def host_us(self, calls: int) -> float:
        with well_formed():
            return float(self._ask("host_us", calls=calls))

    def kept(self) -> list[Tensor]:
        return self._remote.read(self._ask("kept"))

    def _ask(self, do: str, **arguments: object) -> Any:
        with self._blame():
            return self._remote.ask(do, **arguments)

    @contextmanager
    def _blame(self) -> Iterator[None]:
        try:
            yield
        except Refused as refusal:
            if self._is_rival:
                raise RivalFailed(refusal.message) from refusal
            raise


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
        candidate = _KernelLane(self.trial, self.candidate, is_rival=False)
        rivals = {name: _KernelLane(self.trial, each, True) for name, each in self.rivals.items()}
        lanes: dict[str, _Lane] = {"candidate": candidate, **rivals}
        if reference := self.trial.task.reference:
            lanes["torch"] = _TorchLane(reference, self.trial, self.stopwatch)
        warm_up, _ = self._rounds(lanes, _WARM_UP_ROUNDS, traced=False)
        round_us = sum(laps[-1]["us"] for laps in warm_up.values())
        count = max(_FEWEST_ROUNDS, min(_MOST_ROUNDS, int(_DEVICE_BUDGET_US / max(round_us, 1))))
        laps, rounds = self._rounds(lanes, count, traced=True)
        if len(laps["candidate"]) != count:
            raise Refused("rule", "its process reported another number of calls than were made")
        with well_formed():
            for lap in laps["candidate"]:
                require_no_foreign_work(lap, self.seen, self.trial.task.library_calls)
        checked = self._check(candidate, rivals["start"], rounds)
        return {"laps": laps, "host_us": candidate.host_us(count), "checked": checked}

    def _rounds(
        self, lanes: dict[str, _Lane], count: int, traced: bool
    ) -> tuple[dict[str, list[Message]], list[_Round]]:
        rounds = []
        order = list(lanes)
        for lane in lanes.values():
            lane.start(traced)
        try:
            for number in range(1, count + 1):
                recipe, seed = shuffle(self.trial.task, self.trial.arguments), secrets.randbits(62)
                # Every round is equally likely to be the last one kept.
                keep = _random.randrange(number) == 0
                _random.shuffle(order)
                samples = {name: lanes[name].lap(recipe, seed, keep) for name in order}
                rounds.append(_Round(recipe, seed, keep, samples))
        finally:
            laps = {name: lane.stop() for name, lane in lanes.items() if name != "candidate"}
        return {**laps, "candidate": lanes["candidate"].stop()}, rounds

    def _check(self, candidate: _KernelLane, start: _KernelLane, rounds: list[_Round]) -> bool:
        """False if the shuffled inputs are outside the task's domain, and so prove nothing."""
        expected = self._expected([each for each in rounds if each.kept][-1])
        if min(each.reference.numel() for each in expected.standards) <= FEW_ELEMENTS:
            return self._check_together(rounds)
        if not _counts(expected, candidate.kept(), start.kept):
            return False
        gaps = [_SAMPLE_SLACK * each.largest_gap() for each in expected.standards]
        for number, lap in enumerate((each.samples for each in rounds), 1):
            want = [each.cpu() for each in lap.get("torch", lap["start"])]
            if not _near(lap["candidate"], want, gaps) and _near(lap["start"], want, gaps):
                raise Refused("mismatch", f"timed call {number} returned wrong values")
        return True

    def _check_together(self, rounds: list[_Round]) -> bool:
        """One round's few elements can be near zero by chance, and their norm is then no scale."""
        expected = pooled([self._expected(e).sampled(e.seed, SAMPLES_A_LAP) for e in rounds])

        def stacked(lane: str) -> list[Tensor]:
            by_output = zip(*(each.samples[lane] for each in rounds), strict=True)
            try:
                return [torch.stack(each).cuda() for each in by_output]
            except (RuntimeError, ValueError):
                raise Refused("mismatch", "its timed calls returned differing shapes") from None

        return _counts(expected, stacked("candidate"), lambda: stacked("start"))

    def _expected(self, round_: _Round) -> Expected:
        return expect(self.trial.task, derive(self.trial.arguments, round_.recipe))


def _lap_of(reported: Message) -> Message:
    kernels = reported["kernels"]
    lap = {
        "us": float(reported["us"]),
        "kernels": kernels and [(str(name), float(us)) for name, us in kernels],
        "foreign": [str(name) for name in reported["foreign"]],
    }
    if not 0 <= float(reported["us"]) < float("inf"):
        raise ValueError("no such time")
    return lap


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


def _near(got: list[Tensor], want: list[Tensor], gaps: list[float]) -> bool:
    if [(each.shape, each.dtype) for each in got] != [(each.shape, each.dtype) for each in want]:
        return False
    triples = zip(got, want, gaps, strict=True)
    return all(torch.allclose(a.double(), b.double(), 0, gap, True) for a, b, gap in triples)
