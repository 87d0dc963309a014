"""Times the contenders in turns, on the same changing inputs."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

from flopsmith.protocol.errors import Disturbed
from flopsmith.protocol.failures import Note, Refused
from flopsmith.protocol.measurements import (
    BEST,
    CANDIDATE,
    EAGER,
    START,
    Trace,
)
from flopsmith.protocol.objective import (
    Goal,
    Interval,
    Objective,
    device_times,
    overall_speedup,
    overall_wall,
    speedup,
    wall_speedup,
)
from flopsmith.worker.referee.contenders import Contender, KernelContender, RivalFailed
from flopsmith.worker.referee.host_time import time_hosts
from flopsmith.worker.referee.inputs import stress_data
from flopsmith.worker.referee.lease import GpuLease
from flopsmith.worker.referee.oracle import OriginalFailed
from flopsmith.worker.referee.runners import Kernel
from flopsmith.worker.referee.timed_shape import Draw, Timed, TimedShape, measurement_of
from flopsmith.worker.timed_calls import RESULT_BYTES_A_TURN

_WARM_UP_CALLS = 3
_MOST_CALLS_A_TURN = 4
_TURNS_A_BATCH = 6
"""The fewest that give a 95% interval."""
_USUAL_TURNS = 12
_MOST_TURNS = 36
_MANY_SHAPES = 4
"""With so many, one batch has more samples than a single shape's usual turns."""
_DEVICE_BUDGET_US = 2e6
_STRESS_CALLS = 5
_LEAST_SECONDS_A_TURN = 5.0
_PATIENCE_SECONDS = (0.0, 0.2, 1.0)
"""For a trace's last records, in each try."""
_OBJECTIVE = Objective("measured")
_random = secrets.SystemRandom()


class _Turn(NamedTuple):
    """The calls that every contender makes in a row, at one shape."""

    shape: TimedShape
    draws: list[Draw]
    layout: int
    checked: bool


class Timing:
    """One candidate against its rivals. The caller shares the GPU, and timings take it alone."""

    def __init__(
        self,
        shapes: list[TimedShape],
        candidate: Kernel,
        rivals: dict[str, Kernel],
        eager: Contender | None,
        lease: GpuLease,
        goal: Goal,
    ) -> None:
        """`rivals` has the start, and perhaps the best and `torch.compile`."""
        self._shapes, self._lease = shapes, lease
        self._starts_from_original = shapes[0].call.task.is_original(rivals[START].source)
        self._is_the_start = candidate.source == rivals[START].source and BEST not in rivals
        self._is_the_original = shapes[0].call.task.is_original(candidate.source)
        self._kernels = {CANDIDATE: KernelContender(candidate, is_rival=False)}
        self._kernels |= {name: KernelContender(rival, True) for name, rival in rivals.items()}
        self._all: dict[str, Contender] = {**self._kernels, **({EAGER: eager} if eager else {})}
        self._calls_a_turn: dict[TimedShape, int] = {}
        self._turn_count = 0
        self._objective = Objective("measured", goal)
        self.notes: list[Note] = []

    def measure(self, thorough: bool) -> None:
        """Takes turns until it is clear whether the candidate wins. Raises `Refused`."""
        us_a_turn = self._warm_up()
        with self._lease.held("alone"):
            while shapes := self._shapes_in_doubt(thorough, us_a_turn):
                self._take_batch(shapes)
            if wins_on_device := self._wins(thorough):
                self._stress()
        for shape in self._shapes:
            with _at(shape):
                of_trace = shape.check_trace(self._starts_from_original)
                self.notes += filter(None, [of_trace, self._check_values(shape)])
        self._time_hosts()
        if not wins_on_device and self._wins(thorough):
            with self._lease.held("alone"):
                self._stress()
        if (wins_on_device or self._wins(thorough)) and self._host_time_decides():
            self._exchange_processes()
            self._time_hosts()

    def beats(self, rival: str) -> bool:
        """The start stands in for a rival that takes no part."""
        wall = overall_wall([wall for _, wall in self._by_shape(rival)], self._weights)
        has_hosts = self._shapes[0].host_turns_us[CANDIDATE]
        standing = self._objective.standing(self._speedup_over(rival), wall if has_hosts else None)
        return standing == "faster"

    @property
    def _weights(self) -> list[float]:
        return self._shapes[0].call.task.bench_weights

    @property
    def _host_timed(self) -> dict[str, KernelContender]:
        is_compared = self._objective.goal != "device" and not self._is_the_start
        names = [CANDIDATE, START, BEST] if is_compared else [CANDIDATE]
        return {name: self._kernels[name] for name in names if name in self._kernels}

    def _wins(self, thorough: bool) -> bool:
        return self.beats(BEST) or (thorough and self.beats(START))

    def _by_shape(self, rival: str) -> Iterator[tuple[Interval, Interval]]:
        """The speedup in device time and in wall time."""
        rival = rival if rival in self._kernels else START
        for found in (shape.measurements() for shape in self._shapes):
            times = device_times(found)
            device, own_us = speedup(times[CANDIDATE], times[rival]), times[CANDIDATE].median_us
            yield device, wall_speedup(found[CANDIDATE], found[rival], own_us, device)

    def _time_hosts(self) -> None:
        for shape, calls in self._calls_a_turn.items():
            device_us = {
                n: time.median_us for n, time in device_times(shape.measurements()).items()
            }
            with _at(shape):
                found = time_hosts(shape.call, self._host_timed, device_us, calls * _USUAL_TURNS)
            if self._is_the_start:
                found[START] = found[CANDIDATE]
            for name, turns in found.items():
                shape.host_turns_us[name].append(turns)

    def _host_time_decides(self) -> bool:
        """Whether it shows a gain or a loss that device time does not, at any shape."""
        return any(
            self._objective.standing(device, wall) not in ("level", _OBJECTIVE.standing(device))
            for rival in (BEST, START)
            for device, wall in self._by_shape(rival)
        )

    def _exchange_processes(self) -> None:
        """Host time is partly a process's own, so what it decides must hold in new ones too."""
        for kernel in self._host_timed.values():
            kernel.restart()
            kernel.start(traced=False, patience_seconds=0)
            for shape in self._shapes:
                with _at(shape):
                    kernel.time(shape.call, [[] for _ in range(_WARM_UP_CALLS)], 0, checked=False)
            kernel.stop()

    def _check_values(self, shape: TimedShape) -> Note | None:
        try:
            return shape.check_values(self._kernels[CANDIDATE], self._kernels[START])
        except (OriginalFailed, Refused) as failure:
            is_unsteady = self._is_the_original and getattr(failure, "kind", "") == "mismatch"
            if isinstance(failure, Refused) and not is_unsteady:
                raise
            text = f"The timed calls at {shape.call.case}: the original fails one: {failure}"
            return Note("timed_values", text)

    def _speedup_over(self, rival: str) -> Interval:
        by_shape = (device_times(shape.measurements()) for shape in self._shapes)
        pairs = [(times[CANDIDATE], times.get(rival, times[START])) for times in by_shape]
        return overall_speedup(pairs, self._weights)

    def _warm_up(self) -> float:
        """Sets how many calls a turn has and how long it may take. Returns its device time."""
        began = time.monotonic() - self._lease.paused_seconds
        turns = [_Turn(one, one.draw(_WARM_UP_CALLS), 0, checked=True) for one in self._shapes]
        timed = self._take(self._all, turns, traced=False)
        seconds = time.monotonic() - self._lease.paused_seconds - began
        for kernel in self._kernels.values():
            kernel.seconds_a_turn = max(_LEAST_SECONDS_A_TURN, 4 * seconds)
        us_a_turn = 0.0
        for shape, by_name in zip(self._shapes, timed, strict=True):
            us = sum(min(one.call.sample.span_us for one in calls) for calls in by_name.values())
            size = shape.call.expected.nbytes
            affordable = min(
                _DEVICE_BUDGET_US / _USUAL_TURNS / max(us, 1), RESULT_BYTES_A_TURN / max(size, 1)
            )
            self._calls_a_turn[shape] = max(1, min(_MOST_CALLS_A_TURN, int(affordable)))
            us_a_turn += us * self._calls_a_turn[shape]
        return us_a_turn

    def _shapes_in_doubt(self, thorough: bool, us_a_turn: float) -> list[TimedShape]:
        """Those that need another batch. Of many, some may need the usual turns and others not."""
        is_many = len(self._shapes) >= _MANY_SHAPES
        if self._turn_count < (_USUAL_TURNS if thorough and not is_many else _TURNS_A_BATCH):
            return self._shapes
        if self._is_the_start:
            return []
        if not self._is_clear(us_a_turn):
            return self._shapes
        is_early = is_many and self._turn_count < _USUAL_TURNS
        return list(filter(_may_hide_a_loss, self._shapes)) if is_early else []

    def _is_clear(self, us_a_turn: float) -> bool:
        gain, margin = self._speedup_over(BEST), _OBJECTIVE.margin
        if self._turn_count < _USUAL_TURNS:
            return not gain.low <= margin <= gain.high
        is_spent = self._turn_count * us_a_turn > 2 * _DEVICE_BUDGET_US
        return not gain.low <= margin < gain.median or self._turn_count >= _MOST_TURNS or is_spent

    def _take_batch(self, shapes: list[TimedShape]) -> None:
        turns = [
            _Turn(shape, shape.draw(self._calls_a_turn[shape]), layout, checked=True)
            for layout in range(self._turn_count, self._turn_count + _TURNS_A_BATCH)
            for shape in shapes
        ]
        for turn, timed in zip(turns, self._take(self._all, turns), strict=True):
            for name, calls in timed.items():
                turn.shape.turns[name].append(calls)
        self._turn_count += _TURNS_A_BATCH

    def _stress(self) -> None:
        """Times the candidate and the start on larger and more peaked data."""
        pair: dict[str, Contender] = {name: self._kernels[name] for name in (CANDIDATE, START)}
        turns = [
            (data, _Turn(shape, [Draw(transform)] * _STRESS_CALLS, 0, checked=False))
            for shape in self._shapes
            for data, transform in stress_data(shape.call.task, shape.call.arguments).items()
        ]
        try:
            timed = self._take(pair, [turn for _, turn in turns]) if turns else []
        except RivalFailed:
            text = "Speed on larger data: the starting kernel fails there."
            self.notes.append(Note("no_stress_data", text))
            return
        for (data, turn), by_name in zip(turns, timed, strict=True):
            turn.shape.stress[data] = {n: measurement_of([calls]) for n, calls in by_name.items()}

    def _take(
        self, contenders: dict[str, Contender], turns: list[_Turn], traced: bool = True
    ) -> list[dict[str, list[Timed]]]:
        """Each turn's calls by contender. A trace that lacks records is taken again."""
        for patience_seconds in _PATIENCE_SECONDS:
            traces = self._trace(contenders, turns, traced, patience_seconds)
            if {trace.source for trace in traces.values()} in ({"trace"}, {"events"}):
                break
        else:
            if {trace.source for name, trace in traces.items() if name != CANDIDATE} != {"trace"}:
                raise Disturbed("the GPU's trace lost records in three tries")
            raise Refused("broken_trace", "its timed calls alone left no whole GPU trace")
        if len(traces[CANDIDATE].calls) != sum(len(turn.draws) for turn in turns):
            raise Refused("forged_reply", "its process reported another number of calls")
        calls = {name: map(partial(Timed, trace), trace.calls) for name, trace in traces.items()}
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
                with _at(turn.shape):
                    self._take_turn(contenders, turn, keeps=traced and turn.checked)
            with _at(self._shapes[0] if len(self._shapes) == 1 else None):
                return {name: running.pop(name).stop() for name in contenders}
        except Exception as failure:
            # Whoever is not at fault goes on, and needs its timer again.
            for name in running.keys() - (
                set() if isinstance(failure, RivalFailed) else {CANDIDATE}
            ):
                with suppress(RivalFailed):
                    running[name].stop()
            raise

    def _take_turn(self, contenders: dict[str, Contender], turn: _Turn, keeps: bool) -> None:
        keep = turn.shape.choose_to_keep(turn.draws) if keeps else None
        transforms, seeds = [d.transform for d in turn.draws], [d.seed for d in turn.draws]
        self._lease.between_turns()
        # On stress data the start goes first: if it fails there, no candidate is to blame.
        shuffled = _random.sample(list(contenders), len(contenders))
        for name in shuffled if turn.checked else [START, CANDIDATE]:
            contenders[name].time(turn.shape.call, transforms, turn.layout, turn.checked)
            if turn.checked:
                kept = keep if name in (CANDIDATE, START) else None
                samples = contenders[name].inspect(turn.shape.call, seeds, kept)
                for draw, sampled in zip(turn.draws, samples, strict=True):
                    draw.samples[name] = sampled


def _may_hide_a_loss(shape: TimedShape) -> bool:
    times = device_times(shape.measurements())
    gains = (speedup(times[CANDIDATE], times[name]) for name in (START, BEST) if name in times)
    return any(gain.low * _OBJECTIVE.margin < 1 <= gain.high * _OBJECTIVE.margin for gain in gains)


@contextmanager
def _at(shape: TimedShape | None) -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        where = f"At {shape.call.case}, while" if shape else "While"
        raise refusal.during(f"{where} it was timed") from None
