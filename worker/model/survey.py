"""In a runner: finds an app's regions, ranks them, and has their tasks written."""

import sys
from collections import Counter, defaultdict
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any, Literal

from flopsmith.protocol.failures import Refused
from flopsmith.protocol.model import FindRegions, Scan, Setting, SettingTime, WriteTask, WrittenTask
from flopsmith.worker.model import attribution, markers, region_task
from flopsmith.worker.model.app import App, blamed
from flopsmith.worker.model.attribution import Spending
from flopsmith.worker.model.calls import Call, CallTracer, called_in, is_pytorchs
from flopsmith.worker.model.census import Census, take_census
from flopsmith.worker.model.hollow import STEP_BUDGET, Hollow
from flopsmith.worker.model.region_call import RegionCall, Unfit, as_under, record
from flopsmith.worker.model.regions import Regions

_MOST_RECORDED_CALLS = 128
_LAUNCHES_A_GRAPH = 10
"""With fewer between two waits for the GPU, graphs are taken to gain nothing."""
_SECOND_STEP = "a later call of step()"


class Survey:
    def __init__(self, app: App, hollow: Hollow) -> None:
        """Make it right after the app is built."""
        self._app, self._hollow = app, hollow
        self._step_seconds = 0 if hollow.has_skipped else STEP_BUDGET
        self._recorded: dict[str, list[tuple[str, RegionCall]]] = defaultdict(list)
        self._unfit: dict[str, str] = {}

    def step(self) -> Any:
        with self._hollow.within(self._step_seconds):
            return self._app.step()

    def scan(self, job: FindRegions) -> Scan:
        with self._hollow.within(self._step_seconds), blamed(_SECOND_STEP):
            take = partial(take_census, self._app)
            census, launches = markers.traced(take) if job.trials else (take(), [])
        if not any(operator.launches for operator in census.operators):
            raise Refused(
                "runtime",
                "its step() runs no PyTorch operator on the GPU. It has to call the model, and "
                'build() has to move the model and its inputs with .to("cuda").',
            )
        if trials := job.trials:
            best, times, spending = (
                trials.best,
                trials.settings,
                attribution.measured_eager(census, launches),
            )
            if any(kernel.origins for kernel in trials.kernels) or not any(spending.time_us):
                spending = attribution.measured_compiled(
                    census, trials.kernels, spending, job.rates
                )
            time_us = trials.time_us
        else:
            estimates = _estimates(census, job)
            times = [time for time, _ in estimates]
            fastest, spending = min(reversed(estimates), key=lambda pair: pair[0].time_us or 0)
            best, time_us = fastest.setting, fastest.time_us or 0
        spending.fit(time_us)
        self._best = best
        self._regions, self._is_too_large = Regions(census), self._hollow.has_skipped
        regions, covered_us, headroom_us = self._regions.ranked(spending, job.rates, bool(trials))
        basis: Literal["measured", "estimated"] = "measured" if trials else "estimated"
        outside_us = max(time_us - covered_us, 0)
        notes = self._notes(census)
        return Scan(basis, best, time_us, time_us - headroom_us, outside_us, times, regions, notes)

    def record(self, ids: list[str]) -> None:
        known = {(call.kind, call.shape): id for id in ids for call in self._regions.calls[id]}
        # A sequence that grows from step to step has shapes now that the census did not see.
        by_kind = {kind: id for (kind, _), id in known.items()}
        seen = {(c.kind, c.shape) for calls in self._regions.calls.values() for c in calls}

        def listen(call: Call, frame: FrameType) -> None:
            key = call.kind, call.shape
            id = known.get(key) if key in seen else by_kind.get(call.kind)
            if id and id not in self._unfit and len(self._recorded[id]) < _MOST_RECORDED_CALLS:
                try:
                    self._record(id, call, frame)
                except Unfit as unfit:
                    self._unfit[id] = str(unfit)

        tracing = CallTracer(self._app.model, listen).tracing(self._app.function)
        with (
            self._hollow.within(self._step_seconds),
            blamed(_SECOND_STEP),
            as_under(self._best),
            tracing,
        ):
            self._app.step()

    def task(self, job: WriteTask) -> WrittenTask:
        if not (recorded := self._recorded.pop(job.id, [])):
            return WrittenTask(
                problem=self._unfit.get(job.id, "it was not called in the next step")
            )
        # The first call decides what the task is for, and a first layer is often the odd one.
        kinds = Counter((signature, call.need_gradients) for signature, call in recorded)
        recorded.sort(key=lambda pair: -kinds[pair[0], pair[1].need_gradients])
        calls, module = [call for _, call in recorded], sys.modules[self._app.module]
        try:
            with self._hollow.within(0) if self._is_too_large else nullcontext():
                task = region_task.write(calls, module, job.project, job.cuda_graphs)
        except Unfit as unfit:
            return WrittenTask(problem=str(unfit))
        return WrittenTask(task.files, len(task.served) / len(calls))

    def _record(self, id: str, call: Call, frame: FrameType) -> None:
        target, args, kwargs = called_in(frame)
        if is_pytorchs(call):
            raise Unfit("it is PyTorch's own, and outside the model")
        if target is None:
            raise Unfit("it is a method, which is replaced only with the module that calls it")
        self._recorded[id].append((call.signature, record(target, args, kwargs)))

    def _notes(self, census: Census) -> list[str]:
        notes = []
        if not census.returns_tensors:
            notes.append("step() returns no tensors. `accelerate` needs some, to check its result.")
        if self._is_too_large:
            notes.append(
                "The step is too large for the CPU, so large operators were counted and not "
                "computed. Choices that depend on their values, such as a router's, were made at "
                "random, and a task's inputs may not have the real statistics."
            )
        return notes


def _estimates(census: Census, job: FindRegions) -> list[tuple[SettingTime, Spending]]:
    """Tuning is not estimated. Without a CUDA graph, the GPU may wait for the host."""
    spendings = {Setting(): attribution.estimated_eager(census, job.rates)}
    if set(job.compilers) != {"eager"}:
        spendings[Setting("compiled")] = attribution.estimated_compiled(census, job.rates)
    waits = sum(operator.waits_for_the_gpu for operator in census.operators)
    estimates = []
    for setting, spending in spendings.items():
        busy_us, launches = sum(spending.time_us), sum(spending.launches)
        wall_us = max(busy_us, job.rates.host_launch_us * launches)
        estimates.append((SettingTime(setting, wall_us), spending))
        if not waits or (setting.compiler != "eager" and launches > _LAUNCHES_A_GRAPH * waits):
            graphed = replace(setting, graphs="reduce-overhead" if waits else "captured")
            estimates.append((SettingTime(graphed, busy_us), spending))
    return estimates
