"""One BENCH shape in a benchmark: the calls that were timed at it, and the checks on them."""

import secrets
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from flopsmith.protocol.failures import Note, Refused
from flopsmith.protocol.measurements import (
    CANDIDATE,
    EAGER,
    START,
    Benchmark,
    Measurement,
    TimedCall,
    Trace,
    TracedKernel,
)
from flopsmith.protocol.runner import CallReport, Transform
from flopsmith.worker.referee.checked_call import CheckedCall
from flopsmith.worker.referee.contenders import KernelContender, Samples
from flopsmith.worker.referee.inputs import shuffle
from flopsmith.worker.referee.rules import require_own_kernels, unexplained_work
from flopsmith.worker.runtime.compare import near
from flopsmith.worker.runtime.expected import Expected, pooled
from flopsmith.worker.timed_calls import SAMPLED_ELEMENTS

_SAMPLE_SLACK = 3.0
"""A call's sample is held to a bound that was worked out on another call's inputs."""
_JUDGED_ALONE = 3
_random = secrets.SystemRandom()


class Timed(NamedTuple):
    trace: Trace
    call: TimedCall


@dataclass
class Draw:
    """The inputs of one timed call, and what each contender made of them."""

    transform: Transform
    seed: int = field(default_factory=lambda: secrets.randbits(62))
    samples: dict[str, Samples] = field(default_factory=dict)


class TimedShape:
    def __init__(self, call: CheckedCall, report: CallReport) -> None:
        """`report` is of the candidate's watched call at this shape."""
        self.call, self._report = call, report
        self.turns: dict[str, list[list[Timed]]] = defaultdict(list)
        self.stress: dict[str, dict[str, Measurement]] = {}
        self.host_turns_us: dict[str, list[list[float]]] = defaultdict(list)
        self._draws: list[Draw] = []
        self._kept: Draw | None = None
        """The one whose whole results the runners have kept."""

    def draw(self, count: int) -> list[Draw]:
        return [Draw(shuffle(self.call.task, self.call.arguments)) for _ in range(count)]

    def choose_to_keep(self, draws: list[Draw]) -> int | None:
        """Notes a turn's draws. Of all that are noted, each is equally likely to be kept last."""
        keep = None
        for position, draw in enumerate(draws):
            self._draws.append(draw)
            if _random.randrange(len(self._draws)) == 0:
                self._kept, keep = draw, position
        return keep

    def measurements(self) -> dict[str, Measurement]:
        return {
            name: replace(measurement_of(turns), host_turns_us=self.host_turns_us[name])
            for name, turns in self.turns.items()
        }

    def result(self) -> Benchmark:
        found = {
            name: _with_kernels(m, self.turns[name]) for name, m in self.measurements().items()
        }
        return Benchmark(found, self.stress)

    def check_trace(self, starts_from_original: bool) -> Note | None:
        """Refuses device work that the candidate's watched call does not explain."""
        mine, starts = (list(chain(*self.turns[name])) for name in (CANDIDATE, START))
        if mine[0].trace.source == "events":
            return Note("no_trace", "Work on other streams: PyTorch gave no GPU trace.")
        library_calls, start_report = self.call.task.library_calls, self.call.case.report
        # The user's code may do work that no watch sees, as when it prints a tensor.
        excused = Counter[str]()
        if start_report and starts_from_original:
            for timed in starts:
                excused |= unexplained_work(*timed, start_report, library_calls)
        for timed in mine:
            require_own_kernels(*timed, self._report, library_calls, excused)
        return None

    def check_values(self, candidate: KernelContender, start: KernelContender) -> Note | None:
        """Judges the kept call whole, and the samples of all the others."""
        assert self._kept
        call, expected = self.call, _expected(self.call, self._kept)
        counts = _counts(expected.large_only(), candidate.kept(call), lambda: start.kept(call))
        if counts and expected.settle:  # No two kernels need agree, so each call is judged alone.
            for draw in _random.sample(self._draws, min(len(self._draws), _JUDGED_ALONE)):
                due = _expected(call, draw).sampled(draw.seed, SAMPLED_ELEMENTS).large_only()
                mine, starts = (
                    [t.to(call.device) for t in draw.samples[n]] for n in (CANDIDATE, START)
                )
                counts &= _counts(due, mine, starts.copy)
        elif counts and expected.has_small:
            counts = _check_together(call, self._draws)
        elif counts:
            gaps = [_SAMPLE_SLACK * standard.largest_gap() for standard in expected.standards]
            for number, samples in enumerate((draw.samples for draw in self._draws), 1):
                want = samples.get(EAGER, samples[START])
                if not near(samples[CANDIDATE], want, gaps) and near(samples[START], want, gaps):
                    raise Refused("wrong_when_timed", f"timed call {number} returned wrong values")
        text = (
            f"The timed calls at {call.case}: the starting kernel too is wrong on shuffled "
            'inputs. Mark inputs that have structure as "fixed" in DOMAIN.'
        )
        return None if counts else Note("timed_values", text)


def measurement_of(turns: list[list[Timed]]) -> Measurement:
    return Measurement([[timed.call.sample for timed in turn] for turn in turns])


def _with_kernels(measurement: Measurement, turns: list[list[Timed]]) -> Measurement:
    """Adds the usual sequence of kernels in a call, each with its median time."""
    calls = [timed for turn in turns for timed in turn]
    sequences = [tuple(trace.names_in(call)) for trace, call in calls]
    names, own = statistics.mode(sequences), {name for trace, _ in calls for name in trace.own}
    usual = [
        one.call.kernels for one, found in zip(calls, sequences, strict=True) if found == names
    ]
    kernels = [
        TracedKernel(name, statistics.median(call[position][1] for call in usual))
        for position, name in enumerate(names)
    ]
    library_us = sum(kernel.time_us for kernel in kernels if kernel.name not in own)
    return replace(measurement, kernels=kernels, library_us=library_us)


def _expected(call: CheckedCall, draw: Draw) -> Expected:
    return replace(call, transform=draw.transform).expected


def _check_together(call: CheckedCall, draws: list[Draw]) -> bool:
    """Judges small outputs on the samples of all calls, as if they were one output."""
    expected = pooled([_expected(call, d).sampled(d.seed, SAMPLED_ELEMENTS) for d in draws])

    def stacked(name: str) -> list[Tensor]:
        by_output = zip(*(draw.samples[name] for draw in draws), strict=True)
        try:
            return [torch.stack(outputs).to(call.device) for outputs in by_output]
        except (RuntimeError, ValueError):
            raise Refused("wrong_when_timed", "its timed calls returned differing shapes") from None

    return _counts(expected, stacked(CANDIDATE), lambda: stacked(START))


def _counts(expected: Expected, results: list[Tensor], starts: Callable[[], list[Tensor]]) -> bool:
    """Raises `Refused` for wrong results, or returns False if the start's are wrong too."""
    try:
        expected.judge(results)
    except Refused as refusal:
        try:
            expected.judge(starts())
        except Refused:
            return False
        raise Refused("wrong_when_timed", refusal.message) from None
    return True
