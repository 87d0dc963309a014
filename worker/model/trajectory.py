"""Makes an app's steps, and sketches all that each of them gives. A model's test file copies it."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from flopsmith.protocol.step import (
    RegionCalls,
    RunSteps,
    Sketch,
    Trajectory,
    Way,
)
from flopsmith.worker.model.accuracy import Sketched
from flopsmith.worker.model.app import App, blamed
from flopsmith.worker.model.region_call import as_under
from flopsmith.worker.model.settings import steps
from flopsmith.worker.model.sketches import named_tensors, sketch, vary_app, vary_weights
from flopsmith.worker.model.wide import NearTies, Widened, WidenedCalls
from flopsmith.worker.no_gpu import has_gpu
from flopsmith.worker.tensors import dtype_name

_CHOOSERS = ("argmax", "multinomial", "max", "topk")
_MOST_CHOSEN = 2**15


class _Choices(TorchFunctionMode):
    """Records the indices that a step chooses outside its model, or follows recorded ones."""

    def __init__(self, recorded: list[list[int]] | None) -> None:
        super().__init__()
        self._recorded = None if recorded is None else iter(recorded)
        self.made: list[list[int]] = []
        self.model_calls = self.depth = 0

    def is_in_the_model(self) -> bool:
        """A step that only calls the model's methods is taken to be in it throughout."""
        return bool(self.depth or not self.model_calls)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.is_in_the_model() or getattr(func, "__name__", "") not in _CHOOSERS:
            return result
        is_a_pair = isinstance(result, tuple)
        indices = result[1] if is_a_pair else result
        if (func.__name__ == "max" and not is_a_pair) or indices.numel() > _MOST_CHOSEN:
            return result
        if self._recorded is None:
            self.made.append(indices.flatten().tolist())
        elif len(chosen := next(self._recorded, [])) == indices.numel():
            indices = indices.new_tensor(chosen).view_as(indices)
        return type(result)((result[0], indices)) if is_a_pair else indices


class SketchedSteps:
    def __init__(self, app: App, request: RunSteps, module: ModuleType | None) -> None:
        """The app is newly built, with the request's seed."""
        self._app, self._request, self._module = app, request, module
        vary_app(app.built, request.seed)
        if module:
            with blamed("apply(model)"):
                module.apply(app.model)
            module.call_counts(reset=True)
        self.step = steps(request.setting, app) if request.way == "plain" else app.step
        self._numbers = [torch.zeros(0, dtype=torch.float64, device="cpu")]
        self._sketches: list[list[Sketch]] = []
        self._peaks: list[int] = []
        self._own_modules = [__name__, module.__name__] if module else [__name__]
        self._autocast: torch.dtype | None = None
        self._choices = _Choices(None if request.way == "original" else request.choices)
        precision = getattr(torch, request.precision)
        self._ties = NearTies(precision, request.way == "ties", self._choices.is_in_the_model)
        self._widened = Widened(precision)
        self._captured, self._in_last_step = Counter[str](), Counter[str]()

    def make(self) -> Sketched:
        request, began = self._request, time.monotonic()
        if request.way == "wide":
            self._widened.widen_in_place(tensor for _, tensor in self._state())
        first, count = self._state_now(), request.steps
        with self._hooks():
            while (made := len(self._sketches)) < count:
                if made and request.seconds and time.monotonic() > began + request.seconds:
                    break
                if made not in (0, 2):  # One later step finds its weights as they were.
                    vary_weights(self._app.model, request.seed + made)
                self._make_one(request.seed + made)
                if made == 0 and self._state_now() != first:
                    count = request.steps_with_state
        calls = self._module.call_counts() if self._module else {}
        timed = self._in_last_step | self._captured
        trajectory = Trajectory(
            self._sketches,
            dtype_name(self._precision()),
            self._choices.made,
            -(-self._choices.model_calls // len(self._sketches)),
            self._ties.seen,
            # The first step's has what autotuners tried.
            peak_bytes=max(self._peaks[1:] or self._peaks, default=None),
            calls={
                name: RegionCalls(count["winner"], count["original"], timed[name])
                for name, count in calls.items()
            },
        )
        return Sketched(trajectory, torch.cat(self._numbers))

    def _make_one(self, seed: int) -> None:
        way = self._request.way
        self._sketches.append([])
        torch.manual_seed(seed)
        if has_gpu():
            torch.cuda.reset_peak_memory_stats()
        modes: dict[Way, list[AbstractContextManager[Any]]] = {
            "plain": [],
            "watched": [self._choices],
            "wide": [self._choices, WidenedCalls(self._widened), self._widened],
        }
        before = self._winner_calls()
        with blamed("step()"), ExitStack() as stack:
            for mode in modes.get(way, [self._choices, self._ties]):
                stack.enter_context(mode)
            if way != "plain":  # The winners were made for the calls of that setting.
                stack.enter_context(as_under(self._request.setting, self._own_modules))
            results = self.step()
            if has_gpu():
                torch.cuda.synchronize()
        self._in_last_step = self._winner_calls() - before
        if has_gpu():
            self._peaks.append(torch.cuda.max_memory_allocated())
        self._note(named_tensors(results, "step()"))
        if isinstance(results, float):
            self._note([("step()", torch.tensor(results))])
        self._note(self._gradients("the gradient of {}"))
        self._note(self._state())

    def _note(self, tensors: Any) -> None:
        seed = self._request.seed + len(self._sketches)
        with _disable_current_modes():
            for name, tensor in tensors:
                described, numbers = sketch(name, tensor, seed)
                self._sketches[-1].append(described)
                self._numbers.append(numbers)

    def _state(self) -> Iterator[tuple[str, Tensor]]:
        return named_tensors(self._app.built, "build()")

    def _state_now(self) -> list[tuple[str, bytes]]:
        sketches = (sketch(name, tensor, 0) for name, tensor in self._state())
        return [(one.layout, numbers.numpy().tobytes()) for one, numbers in sketches]

    def _gradients(self, wording: str) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in [*self._app.model.named_parameters(), *self._state()]:
            if tensor.is_leaf and tensor.grad is not None:
                yield wording.format(name), tensor.grad

    def _precision(self) -> torch.dtype:
        """Autocast's, or else that of most of the weights."""
        sizes = Counter({torch.float32: 0})
        for weight in self._app.model.parameters():
            if weight.is_floating_point() and weight.itemsize > 1:
                sizes[weight.dtype] += weight.numel()
        return self._autocast or sizes.most_common(1)[0][0]

    def _winner_calls(self) -> Counter[str]:
        counts = self._module.call_counts() if self._module else {}
        return Counter({name: count["winner"] for name, count in counts.items()})

    @contextmanager
    def _hooks(self) -> Iterator[None]:
        choices, model = self._choices, self._app.model

        def entering(*_: Any) -> None:
            choices.model_calls += 1
            choices.depth += 1
            if torch.is_autocast_enabled(kind := "cuda" if has_gpu() else "cpu"):
                self._autocast = torch.get_autocast_dtype(kind)

        def leaving(_: Any, __: Any, results: Any) -> None:
            choices.depth -= 1
            self._note(named_tensors(results, "model()", deep=False))

        def optimizing(*_: Any) -> None:
            self._note(self._gradients("the gradient of {} that the optimizer gets"))

        with ExitStack() as hooks:
            if self._request.way == "wide":  # TF32 would be no reference.
                hooks.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
                if torch.backends.cuda.matmul.fp32_precision == "tf32":
                    hooks.callback(torch.set_float32_matmul_precision, "high")
                    torch.set_float32_matmul_precision("highest")
            if self._request.way != "plain":
                hooks.enter_context(model.register_forward_pre_hook(entering))
                hooks.enter_context(model.register_forward_hook(leaving))
                hooks.enter_context(register_optimizer_step_pre_hook(optimizing))
            elif self._request.setting.uses_graphs:
                self._count_captures(hooks)
            yield

    def _count_captures(self, hooks: ExitStack) -> None:
        """A replay counts nothing, so the winner's calls are those that went into the graphs."""
        kind = torch.cuda.CUDAGraph
        real_begin, real_end = kind.capture_begin, kind.capture_end

        def capture_begin(*args: Any, **kwargs: Any) -> None:
            self._captured.subtract(self._winner_calls())
            real_begin(*args, **kwargs)

        def capture_end(graph: Any) -> None:
            real_end(graph)
            self._captured.update(self._winner_calls())

        methods = {"capture_begin": capture_begin, "capture_end": capture_end}
        hooks.enter_context(patch.multiple(kind, **methods))  # type: ignore[call-overload]
