"""Runs an app's step in one of PyTorch's settings, with or without flopsmith's kernels in it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from flopsmith.protocol.model import Compiler, Setting
from flopsmith.worker.model.app import App
from flopsmith.worker.model.markers import mark_compiled_kernels
from flopsmith.worker.triton_api.compiles import compile_threads, watch_torch_compile

STEPS_BEFORE_CAPTURE = 3
WARM_STEPS = STEPS_BEFORE_CAPTURE + 1
"""After so many, no setting compiles or captures any more."""

_OPTIONS: dict[Compiler, dict[str, Any]] = {
    "compiled": {},
    "coordinate-descent": {"coordinate_descent_tuning": True},
    "max-autotune": {"max_autotune": True, "coordinate_descent_tuning": True},
}


def steps(setting: Setting, app: App) -> Callable[[], Any]:
    """Each call makes exactly one step. Under CUDA graphs, the next one overwrites its outputs."""
    mark_compiled_kernels()  # Always, since a scan reads what any process has compiled.
    torch._inductor.config.compile_threads = compile_threads()
    watch_torch_compile()
    step: Callable[[], Any] = app.step
    if setting.compiler != "eager":
        options = _OPTIONS[setting.compiler]
        if setting.graphs == "reduce-overhead":
            options = options | {"triton.cudagraphs": True}
        if setting.scope == "model":
            app.model.compile(options=options)
        else:
            step = partial(torch.compile(app.function, options=options), *app.built)
    if setting.graphs == "reduce-overhead":
        return partial(_as_a_new_iteration, step)
    return _Captured(step) if setting.graphs == "captured" else step


def _as_a_new_iteration(step: Callable[[], Any]) -> Any:
    torch.compiler.cudagraph_mark_step_begin()
    return step()


class _Captured:
    """One CUDA graph of the whole step. Python's part of the step runs no more once it is made."""

    def __init__(self, step: Callable[[], Any]) -> None:
        self._step, self._stream = step, torch.cuda.Stream()
        self._steps_left = STEPS_BEFORE_CAPTURE
        self._graph: torch.cuda.CUDAGraph | None = None
        self._outputs: Any = None

    def __call__(self) -> Any:
        if self._steps_left:
            self._steps_left -= 1
            return self._on_the_side_stream()
        if self._graph is None:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=self._stream):
                self._outputs = self._step()
            self._graph = graph
        self._graph.replay()
        return self._outputs

    def _on_the_side_stream(self) -> Any:
        """Libraries and autograd set themselves up for each stream, which a capture forbids."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            outputs = self._step()
        torch.cuda.synchronize()
        return outputs
