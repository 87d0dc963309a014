"""In the referee: tries PyTorch's settings for a step on the GPU, and finds the fastest."""

import math
import os
import time
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import pairwise

import torch

from flopsmith.protocol.errors import is_out_of_memory
from flopsmith.protocol.failures import Refused
from flopsmith.protocol.model import (
    BUILD_SECONDS,
    KernelTime,
    ScanApp,
    Setting,
    SettingTime,
    StartApp,
    Started,
    TimeSteps,
    TraceSteps,
    Trials,
)
from flopsmith.worker.isolation.limits import GB, machine_memory
from flopsmith.worker.model.host import AppHost
from flopsmith.worker.model.settings import STEPS_BEFORE_CAPTURE, WARM_STEPS
from flopsmith.worker.referee.lease import CHECK_IN_SECONDS
from flopsmith.worker.referee.runners import Runner, RunnerBug

_COMPARED_STEPS = WARM_STEPS + 3
_CORES_A_TRIAL = 4
_GROWTH = 1.5
"""An estimate: a compiled or captured step's memory over the eager one's."""
_CONTEXT_BYTES, _COMPILER_BYTES = 2 * GB, 6 * GB
_ROUNDING = 0.02
"""A relative error. A library may choose other kernels while a graph is captured."""
_FULLY_BUSY, _TRACE_NOISE = 0.99, 1.03


@dataclass(eq=False)
class _Trial:
    setting: Setting
    job: StartApp
    runner: Runner
    ending: ExitStack
    began: float
    limit: float
    had_company: bool = False


@dataclass(frozen=True)
class _Result:
    time: SettingTime
    started: Started | None = None
    kernels: tuple[KernelTime, ...] = ()

    @property
    def busy_us(self) -> float:
        return sum(kernel.time_us for kernel in self.kernels)


class Search:
    """Each setting has a process of its own. They compile side by side, and are timed alone."""

    def __init__(self, request: ScanApp, host: AppHost) -> None:
        self._request, self._host, self._lease = request, host, host.lease
        self._results: dict[Setting, _Result] = {}
        self._waiting: deque[Setting] = deque()
        self._running: list[_Trial] = []
        self._room = 1
        self._timing_seconds = 0.0
        self._kept: _Trial | None = None

    @property
    def first_runner(self) -> Runner | None:
        """It is kept until `close` if there is room, which spares the scan a build."""
        return self._kept.runner if self._kept else None

    def run(self) -> Trials:
        """Raises `Refused` if the first setting fails: the app as it is, or the only one."""
        only = self._request.only
        self._waiting.append(replace(only, graphs="none") if only else Setting())
        while self._waiting or self._running:
            self._advance()
        times = [result.time for result in self._results.values()]
        best = min(times, key=lambda time: time.time_us or math.inf)
        if only and self._request.time_us:
            best = SettingTime(only, self._request.time_us)
            times = [best]
        assert best.time_us
        return Trials(times, best.setting, best.time_us, list(self._plain(best.setting).kernels))

    def close(self) -> None:
        for trial in self._running:
            trial.ending.close()
        self._let_the_first_go()

    def _let_the_first_go(self) -> None:
        kept, self._kept = self._kept, None
        if kept:
            kept.ending.close()

    def _plain(self, setting: Setting) -> _Result:
        return self._results[replace(setting, graphs="none")]

    def _advance(self) -> None:
        if self._waiting and len(self._running) < self._room:
            self._begin(self._waiting.popleft())
        for trial in list(self._running):
            if trial.runner.has_reply() or self._clock() > trial.began + trial.limit:
                self._end(trial)
        self._lease.check_in()
        time.sleep(CHECK_IN_SECONDS)

    def _clock(self) -> float:
        """It stands still while trials are frozen."""
        return time.monotonic() - self._lease.paused_seconds - self._timing_seconds

    def _begin(self, setting: Setting) -> None:
        if reason := self._hopeless(setting):
            self._results[setting] = _Result(SettingTime(setting, problem=reason))
            return
        first = next(iter(self._results.values()), None)
        limit = self._request.seconds + (first.time.seconds if first else BUILD_SECONDS)
        job = StartApp(self._host.setup.app.entry, setting, _COMPARED_STEPS, self._request.module)
        ending, trusted = ExitStack(), self._request.module is None
        runner = ending.enter_context(self._host.runner(setting, limit, trusted))
        self._running.append(_Trial(setting, job, runner, ending, self._clock(), limit))
        for trial in self._running:
            trial.had_company |= len(self._running) > 1 or self._kept is not None
        runner.send(job)

    def _hopeless(self, setting: Setting) -> str | None:
        """Why it cannot win. Tuning only adds to a compile, and a graph only closes gaps."""
        if self._request.only:
            return None
        if not setting.uses_graphs:
            compiled = self._results.get(replace(setting, compiler="compiled"))
            return (
                "not tried, as compiled has no time" if compiled and not compiled.started else None
            )
        plain = self._plain(setting)
        if plain.busy_us > _FULLY_BUSY * (plain.time.time_us or 0):
            return "not tried, as the GPU never waits without it"
        timed = (result.time for result in self._results.values() if result.time.time_us)
        best = min(timed, key=lambda time: time.time_us or 0)
        # Kernels are slower one by one, and traced, than in a graph. So like is held to like.
        to_beat_us = max(best.time_us or 0, self._plain(best.setting).busy_us)
        if plain.busy_us > _TRACE_NOISE * to_beat_us:
            return f"not tried, as its kernels alone take {plain.busy_us:,.0f} µs"
        return None

    def _end(self, trial: _Trial) -> None:
        setting, seconds = trial.setting, self._clock() - trial.began
        try:
            result = self._measure(trial, seconds)
        except (Refused, RunnerBug) as error:
            if not self._results:
                raise
            result = _Result(
                SettingTime(setting, None, str(error).partition("\n")[0][:300], seconds)
            )
        self._running.remove(trial)
        if self._results:
            trial.ending.close()
        else:
            self._kept = trial
        if trial.had_company and is_out_of_memory(result.time.problem):
            self._room = 1
            self._let_the_first_go()
            self._waiting.appendleft(setting)
            return
        self._results[setting] = result
        self._waiting += self._next_after(result)
        if self._kept is trial and self._waiting and result.started:
            self._make_room(result.started)

    def _make_room(self, first: Started) -> None:
        by_cores = max(len(os.sched_getaffinity(0)) // _CORES_A_TRIAL, 1)
        if _trials_that_fit(first) < min(by_cores, len(self._waiting)):
            self._let_the_first_go()
        self._room = max(min(_trials_that_fit(first), by_cores), 1)

    def _measure(self, trial: _Trial, seconds: float) -> _Result:
        runner, setting = trial.runner, trial.setting
        if not runner.has_reply():
            raise Refused("timeout", f"it did not finish within {trial.limit:.0f} s")
        started = runner.reply_to(trial.job)
        if setting.graphs == "captured":
            plain = self._plain(setting).started
            if not (plain and same_results(plain.samples, started.samples)):
                raise Refused("mismatch", "its replays give other results than the step itself")
        runner.allow(trial.limit)
        began = self._clock()
        try:
            with self._lease.held("alone"):
                time_us = runner.ask(TimeSteps())
                kernels = () if setting.uses_graphs else tuple(runner.ask(TraceSteps()))
        finally:
            self._timing_seconds += self._clock() - began
        time = SettingTime(setting, time_us, None, seconds, started.peak_bytes)
        return _Result(time, started, kernels)

    def _next_after(self, result: _Result) -> list[Setting]:
        setting, started, only = result.time.setting, result.started, self._request.only
        if only:
            return [] if only in self._results or self._request.time_us else [only]
        if started is None:
            has_fallback = setting.graphs == "captured" and setting.compiler != "eager"
            return [replace(setting, graphs="reduce-overhead")] * has_fallback
        following = []
        if setting == Setting():
            compilers = (name for name in self._request.compilers if name != "eager")
            is_a_loop = started.model_calls > 1
            following += [
                Setting(name, scope="model" if is_a_loop else "step") for name in compilers
            ]
        return following + [replace(setting, graphs="captured")] * (not setting.uses_graphs)


def _trials_that_fit(first: Started) -> int:
    """Each has a whole model, on the GPU and perhaps for a while on the host."""
    by_gpu = torch.cuda.mem_get_info()[0] / (_GROWTH * first.reserved_bytes + _CONTEXT_BYTES)
    return int(min(by_gpu, machine_memory() / 2 / (first.host_bytes + _COMPILER_BYTES)))


def same_results(plain: list[list[list[float]]], captured: list[list[list[float]]]) -> bool:
    """Whether a graph's replays follow the step, which they do not if Python keeps its state.

    The steps before the capture show how far two processes differ anyway.
    """
    errors = [_distance(*pair) for pair in zip(plain, captured, strict=True)]
    allowed = max(4 * max(errors[:STEPS_BEFORE_CAPTURE]), _ROUNDING)
    if not math.isfinite(max(errors)) or max(errors) > allowed:
        return False
    # A result that is stuck may be off by very little in these few steps.
    by_tensor = (zip(*steps[STEPS_BEFORE_CAPTURE:], strict=False) for steps in (plain, captured))
    return not any(
        all(a != b for a, b in pairwise(moving)) and all(a == b for a, b in pairwise(replayed))
        for moving, replayed in zip(*by_tensor, strict=True)
    )


def _distance(expected: list[list[float]], found: list[list[float]]) -> float:
    if [*map(len, expected)] != [*map(len, found)]:
        return math.inf
    pairs = zip(expected, found, strict=True)
    return max((math.dist(a, b) / (math.hypot(*a) or 1) for a, b in pairs), default=0)
