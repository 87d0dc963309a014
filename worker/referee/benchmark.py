"""Times the contenders in turns, on the same changing inputs, and checks what they return."""

import secrets
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from flopsmith.protocol.errors import Disturbed
from flopsmith.protocol.failures import Note, Refused
from flopsmith.protocol.measurements import (
    BEST,
    CANDIDATE,
    EAGER,
    START,
    Benchmark,
    Measurement,
    TimedCall,
    Trace,
    TracedKernel,
)
from flopsmith.protocol.objective import Interval, Objective, speedup, total_times
from flopsmith.protocol.runner import CallReport, Transform
from flopsmith.worker.referee.checked_call import CheckedCall
from flopsmith.worker.referee.contenders import Contender, KernelContender, RivalFailed, Samples
from flopsmith.worker.referee.inputs import shuffle, stress_data
from flopsmith.worker.referee.lease import GpuLease
from flopsmith.worker.referee.rules import require_own_kernels, unexplained_work
from flopsmith.worker.referee.runners import Kernel
from flopsmith.worker.runtime.compare import near
from flopsmith.worker.runtime.expected import Expected, pooled
from flopsmith.worker.timed_calls import SAMPLED_ELEMENTS

_WARM_UP_CALLS = 3
_MOST_CALLS_A_TURN = 4
_TURNS_A_BATCH = 6
"""The fewest that give a 95% interval."""
_USUAL_TURNS = 12
_MOST_TURNS = 36
_DEVICE_BUDGET_US = 2e6
_RESULT_BYTES_A_TURN = 2**30
_STRESS_CALLS = 5
_LEAST_SECONDS_A_TURN = 5.0
_PATIENCE_SECONDS = (0.0, 0.2, 1.0)
"""For a trace's last records, in each try."""
_SAMPLE_SLACK = 3.0
"""A call's sample is held to a bound that was worked out on another call's inputs."""
_OBJECTIVE = Objective("measured")
_random = secrets.SystemRandom()


class _Timed(NamedTuple):
    trace: Trace
    call: TimedCall


@dataclass
class _Draw:
    """The inputs of one timed call, and what each contender made of them."""

    transform: Transform
    seed: int = field(default_factory=lambda: secrets.randbits(62))
    samples: dict[str, Samples] = field(default_factory=dict)


@dataclass(eq=False)
class Workload:
    """One BENCH shape in a benchmark."""

    call: CheckedCall
    report: CallReport
    """Of the candidate's watched call at this shape."""
    calls_a_turn: int = _WARM_UP_CALLS
    draws: list[_Draw] = field(default_factory=list)
    kept: _Draw | None = None
    """The one whose whole results the runners have kept."""
    turns: dict[str, list[list[_Timed]]] = field(default_factory=lambda: defaultdict(list))
    stress: dict[str, dict[str, Measurement]] = field(default_factory=dict)
    host_us: float | None = None


class _Turn(NamedTuple):
    workload: Workload
    draws: list[_Draw]
    layout: int
    checked: bool


class Timing:
    """One candidate against its rivals. The caller shares the GPU, and timings take it alone."""

    def __init__(
        self,
        workloads: list[Workload],
        candidate: Kernel,
        rivals: dict[str, Kernel],
        eager: Contender | None,
        lease: GpuLease,
    ) -> None:
        """`rivals` has the start, and perhaps the best and `torch.compile`."""
        self._workloads, self._lease = workloads, lease
        self._starts_from_original = workloads[0].call.task.is_original(rivals[START].source)
        self._kernels = {CANDIDATE: KernelContender(candidate, is_rival=False)}
        self._kernels |= {name: KernelContender(rival, True) for name, rival in rivals.items()}
        self._all: dict[str, Contender] = {**self._kernels, **({EAGER: eager} if eager else {})}
        self._turn_count = 0
        self.notes: list[Note] = []

    def measure(self, thorough: bool) -> None:
        """Takes turns until it is clear whether the candidate wins. Raises `Refused`."""
        us_a_turn = self._warm_up()
        with self._lease.held("alone"):
            while not self._is_clear(thorough, us_a_turn):
                layouts = range(self._turn_count, self._turn_count + _TURNS_A_BATCH)
                turns = [self._turn(one, layout) for layout in layouts for one in self._workloads]
                for turn, timed in zip(turns, self._take(self._all, turns), strict=True):
                    for name, calls in timed.items():
                        turn.workload.turns[name].append(calls)
                self._turn_count += _TURNS_A_BATCH
        for workload in self._workloads:
            with _at(workload):
                self._check_trace(workload)
                self._check_values(workload)
                count = workload.calls_a_turn * _USUAL_TURNS
                workload.host_us = self._kernels[CANDIDATE].host_us(workload.call, count)

    def speedup_over(self, rival: str) -> Interval:
        """Over the start, if that rival takes no part."""
        times = total_times([_measurements(workload.turns) for workload in self._workloads])
        return speedup(times[CANDIDATE], over=times.get(rival, times[START]))

    def stress(self) -> None:
        """Times the candidate and the start on larger and more peaked data."""
        pair: dict[str, Contender] = {name: self._kernels[name] for name in (CANDIDATE, START)}
        turns = [
            (data, _Turn(workload, [_Draw(transform)] * _STRESS_CALLS, 0, checked=False))
            for workload in self._workloads
            for data, transform in stress_data(workload.call.task, workload.call.arguments).items()
        ]
        try:
            with self._lease.held("alone"):
                timed = self._take(pair, [turn for _, turn in turns]) if turns else []
        except RivalFailed:
            text = "Speed on larger data: the starting kernel fails there."
            self.notes.append(Note("no_stress_data", text))
            return
        for (data, turn), by_name in zip(turns, timed, strict=True):
            turn.workload.stress[data] = {
                name: Measurement([[timed.call.sample for timed in calls]])
                for name, calls in by_name.items()
            }

    def results(self) -> list[Benchmark]:
        found = []
        for workload in self._workloads:
            contenders = _measurements(workload.turns)
            for name, turns in workload.turns.items():
                contenders[name] = _with_kernels(contenders[name], turns)
            contenders[CANDIDATE] = replace(contenders[CANDIDATE], host_us=workload.host_us)
            found.append(Benchmark(contenders, workload.stress))
        return found

    def _warm_up(self) -> float:
        """Sets how many calls a turn has and how long it may take. Returns its device time."""
        began = time.monotonic() - self._lease.paused_seconds
        turns = [self._turn(workload, layout=0) for workload in self._workloads]
        timed = self._take(self._all, turns, traced=False)
        seconds = time.monotonic() - self._lease.paused_seconds - began
        for kernel in self._kernels.values():
            kernel.seconds_a_turn = max(_LEAST_SECONDS_A_TURN, 4 * seconds)
        us_a_turn = 0.0
        for workload, by_name in zip(self._workloads, timed, strict=True):
            us = sum(min(one.call.sample.span_us for one in calls) for calls in by_name.values())
            size = sum(one.reference.nbytes for one in workload.call.expected.standards)
            affordable = min(
                _DEVICE_BUDGET_US / _USUAL_TURNS / max(us, 1), _RESULT_BYTES_A_TURN / max(size, 1)
            )
            workload.calls_a_turn = max(1, min(_MOST_CALLS_A_TURN, int(affordable)))
            workload.draws, workload.kept = [], None
            us_a_turn += us * workload.calls_a_turn
        return us_a_turn

    def _is_clear(self, thorough: bool, us_a_turn: float) -> bool:
        if self._turn_count < (_USUAL_TURNS if thorough else _TURNS_A_BATCH):
            return False
        gain, margin = self.speedup_over(BEST), _OBJECTIVE.margin
        if self._turn_count < _USUAL_TURNS:
            return not gain.low <= margin <= gain.high
        is_spent = self._turn_count * us_a_turn > 2 * _DEVICE_BUDGET_US
        return not gain.low <= margin < gain.median or self._turn_count >= _MOST_TURNS or is_spent

    def _turn(self, workload: Workload, layout: int) -> _Turn:
        task, arguments = workload.call.task, workload.call.arguments
        draws = [_Draw(shuffle(task, arguments)) for _ in range(workload.calls_a_turn)]
        return _Turn(workload, draws, layout, checked=True)

    def _take(
        self, contenders: dict[str, Contender], turns: list[_Turn], traced: bool = True
    ) -> list[dict[str, list[_Timed]]]:
        """Each turn's calls by contender. A trace that lacks records is taken again."""
        for patience_seconds in _PATIENCE_SECONDS:
            traces = self._trace(contenders, turns, traced, patience_seconds)
            sources = {trace.source for trace in traces.values()}
            if sources in ({"trace"}, {"events"}):
                break
        else:
            rivals = {trace.source for name, trace in traces.items() if name != CANDIDATE}
            if rivals != {"trace"}:
                raise Disturbed("the GPU's trace lost records in three tries")
            raise Refused("broken_trace", "its timed calls alone left no whole GPU trace")
        if len(traces[CANDIDATE].calls) != sum(len(turn.draws) for turn in turns):
            raise Refused("forged_reply", "its process reported another number of calls")
        calls = {
            name: iter([_Timed(trace, call) for call in trace.calls])
            for name, trace in traces.items()
        }
        return [
            {name: list(islice(own, len(turn.draws))) for name, own in calls.items()}
            for turn in turns
        ]

    def _trace(
        self, contenders: dict[str, Contender], turns: list[_Turn], traced: bool, patience: float
    ) -> dict[str, Trace]:
        running: dict[str, Contender] = {}
        try:
            for name, contender in contenders.items():
                contender.start(traced, patience)
                running[name] = contender
            for turn in turns:
                with _at(turn.workload):
                    self._take_turn(contenders, turn)
            with _at(self._workloads[0] if len(self._workloads) == 1 else None):
                return {name: running.pop(name).stop() for name in contenders}
        finally:
            # After a failure the rivals go on to the next candidate, and need their timers.
            for name in running.keys() - {CANDIDATE}:
                with suppress(RivalFailed):
                    running[name].stop()

    def _take_turn(self, contenders: dict[str, Contender], turn: _Turn) -> None:
        workload, keep = turn.workload, None
        for position, draw in enumerate(turn.draws if turn.checked else []):
            workload.draws.append(draw)
            # Every call is equally likely to be the last one kept.
            if _random.randrange(len(workload.draws)) == 0:
                workload.kept, keep = draw, position
        transforms, seeds = [d.transform for d in turn.draws], [d.seed for d in turn.draws]
        self._lease.between_turns()
        for name in _random.sample(list(contenders), len(contenders)):
            contenders[name].time(workload.call, transforms, turn.layout, turn.checked)
            if turn.checked:
                kept = keep if name in (CANDIDATE, START) else None
                samples = contenders[name].inspect(workload.call, seeds, kept)
                for draw, sampled in zip(turn.draws, samples, strict=True):
                    draw.samples[name] = sampled

    def _check_trace(self, workload: Workload) -> None:
        """Refuses device work that the candidate's watched call does not explain."""
        mine, starts = ([c for turn in workload.turns[n] for c in turn] for n in (CANDIDATE, START))
        if mine[0].trace.source == "events":
            self.notes.append(Note("no_trace", "Work on other streams: PyTorch gave no GPU trace."))
            return
        task, start_report = workload.call.task, workload.call.case.report
        # The user's code may do work that no watch sees, as when it prints a tensor.
        excused = Counter[str]()
        if start_report and self._starts_from_original:
            for timed in starts:
                excused |= unexplained_work(*timed, start_report, task.library_calls)
        for timed in mine:
            require_own_kernels(*timed, workload.report, task.library_calls, excused)

    def _check_values(self, workload: Workload) -> None:
        call, draws = workload.call, workload.draws
        assert workload.kept
        expected = _expected(call, workload.kept)
        mine, start = self._kernels[CANDIDATE], self._kernels[START]
        counts = _counts(expected.large_only(), mine.kept(call), lambda: start.kept(call))
        if counts and expected.has_small:
            counts = _check_together(call, draws)
        elif counts:
            gaps = [_SAMPLE_SLACK * standard.largest_gap() for standard in expected.standards]
            for number, samples in enumerate((draw.samples for draw in draws), 1):
                want = samples.get(EAGER, samples[START])
                if not near(samples[CANDIDATE], want, gaps) and near(samples[START], want, gaps):
                    raise Refused("wrong_when_timed", f"timed call {number} returned wrong values")
        if not counts:
            text = (
                f"The timed calls at {call.case}: the starting kernel too is wrong on shuffled "
                'inputs. Mark inputs that have structure as "fixed" in DOMAIN.'
            )
            self.notes.append(Note("timed_values", text))


@contextmanager
def _at(workload: Workload | None) -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        where = f"At {workload.call.case}, while" if workload else "While"
        raise refusal.during(f"{where} it was timed") from None


def _measurements(turns: dict[str, list[list[_Timed]]]) -> dict[str, Measurement]:
    return {
        name: Measurement([[timed.call.sample for timed in turn] for turn in own])
        for name, own in turns.items()
    }


def _with_kernels(measurement: Measurement, turns: list[list[_Timed]]) -> Measurement:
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


def _expected(call: CheckedCall, draw: _Draw) -> Expected:
    return replace(call, transform=draw.transform).expected


def _check_together(call: CheckedCall, draws: list[_Draw]) -> bool:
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
