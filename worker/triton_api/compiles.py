"""Keeps compiles from costing GPU time, in a runner that has a GPU."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

import triton
from torch._dynamo.callback import CallbackArgs, CallbackTrigger, callback_handler
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from flopsmith.worker.isolation import pausing
from flopsmith.worker.isolation.limits import MAX_PROCESSES


class _Compiled(dict[str, Any]):
    """The arguments of an autotuner's search, once its configs are compiled."""


def compile_threads() -> int:
    """Each may have a process and start an assembler, and a runner's processes are limited."""
    return min(len(os.sched_getaffinity(0)), MAX_PROCESSES // 4)


def watch_triton() -> None:
    """Triton's compiles go on during a pause, and an autotuner's are made side by side."""
    real_bench = Autotuner._bench

    def bench(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
        if not isinstance(tuner.nargs, _Compiled):
            _compile_configs(tuner, args, kwargs)
            tuner.nargs = _Compiled(tuner.nargs)
        return real_bench(tuner, *args, config=config, **kwargs)

    Autotuner._bench = bench
    JITFunction._do_compile = pausing.compiling()(JITFunction._do_compile)


def _compile_configs(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # A hook may change the arguments that its config is compiled for.
    configs = [config for config in tuner.prune_configs(kwargs) if not config.pre_hook]
    with (
        pausing.compiling(),
        ThreadPoolExecutor(compile_threads()) as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True),
    ):
        for config in configs:
            with suppress(Exception):  # The search meets the same error, and deals with it.
                tuner.fn.run(*args, **kwargs | config.all_kwargs() | {"warmup": True})


def watch_torch_compile() -> None:
    """`torch.compile` goes on during a pause, up to its next benchmark. A reset undoes this."""
    if _began not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(_began)
        callback_handler.register_end_callback(_ended)
    _watch_benchmarks()


def _began(arguments: CallbackArgs) -> None:
    compiles = CallbackTrigger.DYNAMO, CallbackTrigger.LAZY_BACKWARD
    pausing.set_compiling(arguments.callback_trigger in compiles)


def _ended(_: CallbackArgs) -> None:
    pausing.set_compiling(False)


@cache
def _watch_benchmarks() -> None:
    # Not at the top: in a GPU build it starts CUDA, which has to wait until after the fork.
    from torch._inductor.runtime.benchmarking import benchmarker

    vars(benchmarker)["benchmark_gpu"] = pausing.compiling(False)(benchmarker.benchmark_gpu)
