"""In the referee: tries PyTorch's settings for a step on the GPU, and finds the fastest."""

import math
import os
import time
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import pairwise

import torch

from flopsmith.protocol.failures import Refused
from flopsmith.protocol.model import (
    BUILD_SECONDS,
    KernelTime,
    Setting,
    SettingTime,
    StartApp,
    Started,
    TimeSteps,
    TraceSteps,
    Trials,
    TrySettings,
)
from flopsmith.worker.isolation.limits import GB, machine_memory
from flopsmith.worker.model.host import AppHost
from flopsmith.worker.model.settings import STEPS_BEFORE_CAPTURE, WARM_STEPS
from flopsmith.worker.referee.lease import CHECK_IN_SECONDS
from flopsmith.worker.referee.runners import Runner

_COMPARED_STEPS = WARM_STEPS + 3
_CORES_A_TRIAL = 4
_GROWTH = 1.5
"""An estimate: a compiled or captured step's memory over the eager one's."""
_CONTEXT_BYTES, _COMPILER_BYTES = 2 * GB, 6 * GB
_ROUNDING = 0.02
"""A relative error. A library may choose other kernels while a graph is captured."""
_PROFILER_SLOWDOWN = 1.2
"""The most by which kernels are taken to be slower one by one, and traced, than in a graph."""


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


class Search:
    """Each setting has a process of its own. They compile side by side, and are timed alone."""

    def __init__(self, request: TrySettings, host: AppHost) -> None:
        self._request, self._host, self._lease = request, host, host.lease
        self._results: dict[Setting, _Result] = {}
        self._waiting: deque[Setting] = deque()
        self._running: list[_Trial] = []
        self._room = 1
        self._timing_seconds = 0.0

    def run(self) -> Trials:
        """Raises `Refused` if the first setting fails: the app as it is, or the only one."""
        only = self._request.only
        self._waiting.append(replace(only, graphs="none") if only else Setting())
        try:
            with self._lease.held("shared"):
                while self._waiting or self._running:
                    self._advance()
        finally:
            for trial in self._running:
                trial.ending.close()
        times = [result.time for result in self._results.values()]
        best = min(times, key=lambda time: time.time_us or math.inf)
        kernels = self._results[replace(best.setting, graphs="none")].kernels
        assert best.time_us
        return Trials(times, best.setting, best.time_us, list(kernels))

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
            trial.had_company |= len(self._running) > 1
        runner.send(job)

    def _hopeless(self, setting: Setting) -> str | None:
        """A graph saves the time between kernels, and no more."""
        if not setting.uses_graphs or self._request.only:
            return None
        kernels = self._results[replace(setting, graphs="none")].kernels
        busy_us = sum(kernel.time_us for kernel in kernels)
        best_us = min(result.time.time_us or math.inf for result in self._results.values())
        if busy_us > _PROFILER_SLOWDOWN * best_us:
            return f"not tried, as its kernels alone take {busy_us:,.0f} µs"
        return None

    def _end(self, trial: _Trial) -> None:
        setting, seconds = trial.setting, self._clock() - trial.began
        try:
            result = self._measure(trial, seconds)
        except Refused as refusal:
            if not self._results:
                raise
            if trial.had_company and "out of memory" in refusal.message:
                self._room = 1
                self._waiting.appendleft(setting)
                return
            problem = refusal.message.partition("\n")[0][:300]
            result = _Result(SettingTime(setting, problem=problem, seconds=seconds))
        finally:
            self._running.remove(trial)
            trial.ending.close()
        self._results[setting] = result
        self._waiting += self._next_after(result)

    def _measure(self, trial: _Trial, seconds: float) -> _Result:
        runner, setting = trial.runner, trial.setting
        if not runner.has_reply():
            raise Refused("timeout", f"it did not finish within {trial.limit:.0f} s")
        started = runner.reply_to(trial.job)
        if setting.graphs == "captured":
            plain = self._results[replace(setting, graphs="none")].started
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
            return [only] if only not in self._results else []
        if started is None:
            has_fallback = setting.graphs == "captured" and setting.compiler != "eager"
            return [replace(setting, graphs="reduce-overhead")] * has_fallback
        following = []
        if setting == Setting():
            self._room = trials_that_fit(started, torch.cuda.mem_get_info()[0])
            compilers = (name for name in self._request.compilers if name != "eager")
            is_a_loop = started.model_calls > 1
            following += [
                Setting(name, scope="model" if is_a_loop else "step") for name in compilers
            ]
        return following + [replace(setting, graphs="captured")] * (not setting.uses_graphs)


def trials_that_fit(eager: Started, free_bytes: int) -> int:
    """Each has a whole model, on the GPU and perhaps for a while on the host."""
    by_gpu = free_bytes / (_GROWTH * eager.reserved_bytes + _CONTEXT_BYTES)
    by_host = machine_memory() / 2 / (eager.host_bytes + _COMPILER_BYTES)
    return max(int(min(by_gpu, by_host, len(os.sched_getaffinity(0)) / _CORES_A_TRIAL)), 1)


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
