"""Compiles in a runner: what counts as one, and that an autotuner's come before its search."""

import pytest
import torch
import triton
import triton.language as tl
from torch._inductor.runtime.benchmarking import benchmarker
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from flopsmith.profiler.cards import card_for_target
from flopsmith.worker.isolation import pausing
from flopsmith.worker.triton_api import compiles
from flopsmith.worker.triton_api.offline import StandInDriver

pytestmark = pytest.mark.slow


def is_compiling():
    try:
        return pausing.pause()
    finally:
        pausing.resume()


def fill(out, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 64)
    tl.store(out + tl.arange(0, BLOCK), 1.0)


def test_an_autotuners_configs_are_all_compiled_before_the_first_is_timed(monkeypatch, tmp_path):
    monkeypatch.setattr(driver, "_active", StandInDriver(card_for_target("sm_90")))
    for owner, name in ((Autotuner, "_bench"), (JITFunction, "_do_compile")):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # So that it is put back.
    compiles.watch_triton()
    events = []

    def bench(call, quantiles):
        events.append(("timed", is_compiling()))
        return [1.0] * len(quantiles)

    configs = [triton.Config({"BLOCK": size}) for size in (32, 64, 128)]
    kernel = triton.autotune(configs, key=[], do_bench=bench)(JITFunction(fill))
    with triton.knobs.cache.scope(), triton.knobs.runtime.scope():
        triton.knobs.cache.dir = str(tmp_path)
        triton.knobs.runtime.jit_post_compile_hook = lambda **_: events.append(
            ("compiled", is_compiling())
        )
        kernel.run(torch.empty(128), grid=(1,), warmup=True)
    assert events == [("compiled", True)] * 2 + [("timed", False)] * 3


def test_torch_compile_counts_as_a_compile_except_for_its_benchmarks(monkeypatch):
    seen = []
    monkeypatch.setitem(vars(benchmarker), "benchmark_gpu", lambda: seen.append(is_compiling()))

    def backend(graph, inputs):
        seen.append(is_compiling())
        benchmarker.benchmark_gpu()
        seen.append(is_compiling())
        return lambda x: (seen.append(is_compiling()), graph(x))[1]

    compiles._watch_benchmarks.cache_clear()
    compiles.watch_torch_compile()
    try:
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2))
    finally:
        torch.compiler.reset()
    assert seen == [True, False, True, False]
