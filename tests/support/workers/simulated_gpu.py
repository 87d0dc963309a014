"""The real worker on a GPU that is not there: CPU tensors, the interpreter and a made-up trace.

A launch takes a microsecond, and a tenth more for each load. Each process has its own launch gap.
The host takes a microsecond for each launch, and as many as a kernel's file says in `HOST_US`. Each
process has its own pace.
A file named `lose` in SIMULATED_GPU makes every process lose the last marker of so many traces.
One named `memory` has the bytes that the GPU reports.
`torch.compile` makes one launch of 3 us by default, and of 2 us with any option. A file named
`default` or `tuned` makes that compile fail if it says `fails`, hang if it says `hangs`, and
take its process down in a later call if it says `dies`. It may also say `lacks memory once`.
"""

import os
import random
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from triton.runtime import interpreter as tritons

from flopsmith.protocol.machine import Device, Machine
from flopsmith.worker import serve, timed_calls, timer
from flopsmith.worker.no_gpu import Redirect, pretend_gpu
from flopsmith.worker.referee import main as referee
from flopsmith.worker.referee import peers
from flopsmith.worker.runner import calls, watch
from flopsmith.worker.runner import main as runner
from flopsmith.worker.triton_api import hooks, interpreter

gpu = SimpleNamespace(now_ns=0, loads=0, gap_ns=1000, trace=[], names=set(), traces=0)
DEVICE = Device("Simulated", "sm_90", 132, 227 * 1024, 1024, 2**34)


def run(name, us):
    start = gpu.now_ns + gpu.gap_ns
    gpu.now_ns = start + round(1000 * us)
    gpu.trace.append(timer.Activity(start, gpu.now_ns, 7, name))


class Event:
    def __init__(self, **_):
        pass

    def record(self, stream):
        self.ns = gpu.now_ns

    def elapsed_time(self, end):
        return (end.ns - self.ns + 1000) / 1e6


class Profile:
    def __init__(self, **_):
        pass

    def __enter__(self):
        gpu.trace = []


def finish_trace(self):
    self._profile, gpu.traces = None, gpu.traces + 1
    lose = Path(os.environ["SIMULATED_GPU"], "lose")
    is_lost = lose.exists() and gpu.traces <= int(lose.read_text())
    return gpu.trace[:-1] if is_lost else gpu.trace


def memory_bytes():
    file = Path(os.environ["SIMULATED_GPU"], "memory")
    return int(file.read_text()) if file.exists() else 80 * 2**30


def mend_cuda():
    vars(torch.cuda).update(
        Event=Event,
        _sleep=lambda _: run("spin_kernel", 1),
        synchronize=lambda: None,
        set_stream=lambda _: None,
        memory_reserved=lambda: 0,
        mem_get_info=lambda: (memory_bytes(),) * 2,
        get_allocator_backend=lambda: "simulated",
    )
    torch.cuda.get_device_properties(0).uuid = "simulated"


def prepare(self, request, real=runner.Handler._prepare):
    gpu.gap_ns, gpu.traces = random.SystemRandom().choice([960, 1180]), 0
    gpu.pace = random.SystemRandom().uniform(0.85, 1.15)
    interpreter.enable(self._config.card, self._config.tf32)
    launch, load = tritons.GridExecutor.__call__, tritons.InterpreterBuilder.create_masked_load

    def timed_launch(executor, *args, **kwargs):
        gpu.loads = 0
        launch(executor, *args, **kwargs)
        gpu.names.add(executor.fn.__name__)
        run(executor.fn.__name__, 1 + gpu.loads / 10)

    def counted_load(*args, **kwargs):
        gpu.loads += 1
        return load(*args, **kwargs)

    tritons.GridExecutor.__call__ = timed_launch
    tritons.InterpreterBuilder.create_masked_load = counted_load
    real(self, request)


def host_us(self, function, calls):
    before = len(gpu.trace)
    function(*self._placement.take(layout=0))
    self._placement.give_back()
    extra_us = getattr(function, "__globals__", {}).get("HOST_US", 0)
    return (max(len(gpu.trace) - before, 1) + extra_us) * gpu.pace


def compile_function(function, options, dynamic):
    fate, made = Path(os.environ["SIMULATED_GPU"], "tuned" if options else "default"), []

    def compiled(*arguments):
        says = fate.read_text() if fate.exists() else ""
        if says == "fails":
            raise RuntimeError("Inductor gave up")
        if says == "lacks memory once":
            fate.unlink(missing_ok=True)
            raise RuntimeError("CUDA out of memory")
        time.sleep(1000 * (says == "hangs"))
        if says == "dies" and made:
            os._exit(1)
        made.append(run("triton_fused_0", 2 if options else 3))
        return function(*arguments)

    return compiled


def start_referee(self, channel, real=referee.Referee.__init__):
    real(self, channel)
    Redirect("cpu", pretending=False).__enter__()


def start_runner(self, config, arena, real=runner.Handler.__init__):
    real(self, config, arena)
    if config.device == "cuda":
        Redirect("cpu", pretending=False).__enter__()


if __name__ == "__main__":
    import torch._dynamo

    pretend_gpu(SimpleNamespace(vendor="nvidia", **vars(DEVICE)))
    mend_cuda()
    torch.compile = compile_function
    referee._describe_machine = lambda: Machine(DEVICE, [0], "simulated", "0", 2)
    referee.Referee.__init__, runner.Handler.__init__ = start_referee, start_runner
    runner.Handler._prepare = prepare
    runner.Watchdog._gpu_is_stuck = lambda _: False
    hooks.record_kernel_names = lambda: gpu.names
    timer._MIN_FLUSH_BYTES, timer.profiler = 4, SimpleNamespace(profile=Profile)
    timer.Timer._finish_trace = finish_trace
    timed_calls.TimedCalls.host_us = host_us
    peers._COPY_BYTES, peers._MATRIX_SIDE = 64, 4
    real_time = timer.Timer.time
    # PyTorch's own work leaves no record here, and no call may take no time.
    timer.Timer.time = lambda self, call: real_time(self, lambda: (run("Memset", 1), call())[1])
    plain, intercepted = calls.require_plain, watch.intercepted
    calls.require_plain = runner.require_plain = lambda output, on_gpu: plain(output, False)
    watch.intercepted = lambda on_gpu, *hooks: intercepted(False, *hooks)
    serve.main()
