"""A runner's part in a scan: it holds one app in one setting, and does the referee's jobs."""

import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flopsmith.protocol import model as jobs
from flopsmith.protocol.channel import Answer
from flopsmith.worker.model import markers, settings
from flopsmith.worker.model.app import App, as_a_script, blamed, tensors_of
from flopsmith.worker.model.applied import load_module
from flopsmith.worker.model.hollow import BUILD_BUDGET, Hollow
from flopsmith.worker.model.operator_work import plain_tensors
from flopsmith.worker.model.survey import Survey
from flopsmith.worker.no_gpu import has_gpu
from flopsmith.worker.tensors import sample

_SAMPLED_TENSORS, _SAMPLED_VALUES = 8, 256
_BATCHES, _SLOW_BATCHES = 5, 3
_BATCH_SECONDS = 0.02
_MOST_STEPS_A_BATCH = 8
"""Few, because each step may take a place in a cache."""
_TRACED_STEPS = 2


class AppHandler:
    def answer(self, job: jobs.AppJob[Any]) -> Answer:
        with as_a_script():
            match job:
                case jobs.StartApp():
                    return job.answer(self._start(job))
                case jobs.TimeSteps():
                    return job.answer(self._time_us())
                case jobs.TraceSteps():
                    _, launches = markers.traced(lambda: self._seconds(_TRACED_STEPS))
                    return job.answer(markers.kernel_times(launches, _TRACED_STEPS))
                case jobs.FindRegions():
                    return job.answer(self._survey.scan(job))
                case jobs.RecordRegions(ids):
                    self._survey.record(ids)
                    return job.answer(None)
                case jobs.WriteTask():
                    return job.answer(self._survey.task(job))
        raise TypeError(f"no runner answers a {type(job).__name__}")

    def _start(self, job: jobs.StartApp) -> jobs.Started:
        hollow = Hollow(is_needed=not has_gpu())
        if job.setting is None:
            torch.compiler.set_stance("force_eager")
        with hollow.within(BUILD_BUDGET):
            app = App.load(Path.cwd(), job.entry)
        if job.module is not None:
            with blamed("apply()"):
                load_module(job.module).apply(app.model)
        self._survey = Survey(app, hollow)
        self._step: Callable[[], Any] = self._survey.step
        if job.setting:
            self._step = settings.steps(job.setting, app)
        self._steps_made = 0
        model_calls: list[None] = []
        with app.model.register_forward_pre_hook(lambda *_: model_calls.append(None)) as hook:
            if job.setting != jobs.Setting():  # It would be compiled too.
                hook.remove()
            samples = [_sampled(self._make_step(), app)]
        samples += (_sampled(self._make_step(), app) for _ in range(job.steps - 1))
        host_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        memory = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        return jobs.Started(samples, len(model_calls), *memory, host_bytes)

    def _make_step(self) -> Any:
        self._steps_made += 1
        with blamed(f"call {self._steps_made} of step()" if self._steps_made > 1 else "step()"):
            return self._step()

    def _seconds(self, steps: int) -> float:
        """A step's share of the wall time of so many."""
        with blamed("step()"):
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(steps):
                self._make_step()
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / steps

    def _time_us(self) -> float:
        first = self._seconds(1)
        steps = max(min(int(_BATCH_SECONDS / first), _MOST_STEPS_A_BATCH), 1)
        batches = _BATCHES if first < 10 * _BATCH_SECONDS else _SLOW_BATCHES
        return 1e6 * statistics.median(self._seconds(steps) for _ in range(batches))


def _sampled(outputs: Any, app: App) -> list[list[float]]:
    """With some weights and gradients, since a training step may return only its loss."""
    weights = [weight for weight in app.model.parameters() if weight.grad is not None]
    trained = [tensor for weight in weights[:1] + weights[-1:] for tensor in (weight, weight.grad)]
    tensors: list[Tensor] = plain_tensors([tensors_of(outputs)[:_SAMPLED_TENSORS], trained])
    with blamed("step()"):
        chosen = (sample(tensor.detach(), 0, _SAMPLED_VALUES) for tensor in tensors)
        return [values.float().nan_to_num(0, 0, 0).tolist() for values in chosen]
