"""The runners in a race, and PyTorch, behind one interface."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from flopsmith.worker.recipe import Recipe
from flopsmith.worker.referee.entrant import Entrant
from flopsmith.worker.referee.remote import well_formed
from flopsmith.worker.referee.trial import Trial
from flopsmith.worker.refusal import Refused
from flopsmith.worker.stopwatch import Stopwatch
from flopsmith.worker.timed_calls import TimedCalls
from flopsmith.worker.wire import Message


class RivalFailed(Exception):
    """A kernel that has already passed stopped working, which is no fault of the candidate."""


class Round(NamedTuple):
    recipe: Recipe
    seed: int
    kept: bool
    samples: dict[str, list[Tensor]]


class Lane(Protocol):
    def start(self, traced: bool) -> None: ...
    def take_turn(self, rounds: list[Round], layout: int) -> list[list[Tensor]]: ...
    def stop(self) -> list[Message]: ...


class TorchLane:
    def __init__(self, reference: Callable[..., Any], trial: Trial, stopwatch: Stopwatch) -> None:
        self._reference, self._stopwatch = reference, stopwatch
        self._calls = TimedCalls(stopwatch, trial.arguments, trial.expected.mutated)

    def start(self, traced: bool) -> None:
        self._stopwatch.start(traced)

    def stop(self) -> list[Message]:
        return self._stopwatch.stop()

    def take_turn(self, rounds: list[Round], layout: int) -> list[list[Tensor]]:
        samples = []
        for each in rounds:
            self._calls.lap(self._reference, each.recipe, layout)
            samples.append(self._calls.inspect(each.seed, keep=False))
        self._calls.give_back()
        return samples


class KernelLane:
    def __init__(self, trial: Trial, entrant: Entrant, is_rival: bool) -> None:
        self._is_rival = is_rival
        with self._blame():
            self._remote = entrant.remote
            self._remote.stage(trial.case.key, trial.arguments)
        self._ask("take_inputs", key=trial.case.key, mutated=trial.expected.mutated)

    def start(self, traced: bool) -> None:
        self._ask("start_laps", traced=traced)

    def take_turn(self, rounds: list[Round], layout: int) -> list[list[Tensor]]:
        samples = []
        with self._remote.awake():
            for each in rounds:
                self._ask("lap", recipe=each.recipe, layout=layout)
                described = self._ask("inspect", seed=each.seed, keep=each.kept)
                samples.append(self._remote.read(described, "cpu"))
            self._ask("give_back")
        return samples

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


def _lap_of(reported: Message) -> Message:
    kernels = reported["kernels"]
    us, gaps = float(reported["us"]), [float(gap) for gap in reported["gaps"]]
    lap = {
        "us": us,
        "gaps": gaps,
        "kernels": kernels and [(str(name), float(us)) for name, us in kernels],
        "foreign": [str(name) for name in reported["foreign"]],
    }
    if not (all(gap >= 0 for gap in gaps) and sum(gaps) <= us < float("inf")):
        raise ValueError("no such time")
    return lap
