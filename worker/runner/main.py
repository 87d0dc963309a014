"""A runner: holds one kernel and its inputs, and does what the referee asks."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, assert_never

import torch

from flopsmith.protocol import runner as requests
from flopsmith.protocol.channel import Answer, Channel, ChannelClosed, Fault, Reply
from flopsmith.protocol.codec import decode
from flopsmith.protocol.errors import InternalError
from flopsmith.protocol.export import ExportJob
from flopsmith.protocol.failures import Failure, Refused
from flopsmith.protocol.launches import DryRun, Prepared
from flopsmith.protocol.measurements import StepReport, Trace
from flopsmith.protocol.model import AppJob
from flopsmith.protocol.recording import ExampleReport
from flopsmith.protocol.step import MoreSteps, RunSteps
from flopsmith.worker.analysis.dry_run import dry_run
from flopsmith.worker.analysis.memory import memory_of
from flopsmith.worker.arena import Arena, on_meta, rebuild
from flopsmith.worker.capture.example import record
from flopsmith.worker.model.jobs import AppHandler
from flopsmith.worker.model.stepper import Stepper
from flopsmith.worker.modules import summary
from flopsmith.worker.native.build import watch_builds
from flopsmith.worker.native.diagnostics import sanitize
from flopsmith.worker.no_gpu import Redirect, pretend_gpu
from flopsmith.worker.runner.calls import WatchedCalls, require_plain
from flopsmith.worker.runner.kernel import KernelFile, stop_at_native_builds
from flopsmith.worker.runner.once import Profiler, command_for
from flopsmith.worker.runner.preparing import Preparing, prepared_for
from flopsmith.worker.runner.sizes import grow_sizes
from flopsmith.worker.runner.tamper import Seal
from flopsmith.worker.runner.watch import unwrapped
from flopsmith.worker.runner.watchdog import Watchdog
from flopsmith.worker.tensors import Arguments, copy_of, map_tensors, rolled, sample, tensors_in
from flopsmith.worker.timed_calls import TimedCalls, free_spare_memory
from flopsmith.worker.timer import Timer
from flopsmith.worker.training import forward_only
from flopsmith.worker.transforms import transformed
from flopsmith.worker.triton_api import compiles, hooks, interpreter, startup

_COMPILE_NICENESS = 10
"""Compiles give way to the processes that feed the GPU, whose lease others wait for."""


def serve(channel: Channel, arena_descriptor: int) -> None:
    handler = Handler(decode(requests.Configure, channel.receive()), Arena(arena_descriptor))
    while True:
        try:
            request: requests.RunnerRequest = decode(requests.RunnerRequest, channel.receive())
        except ChannelClosed:
            return
        with handler.watchdog.watching(channel):
            reply = handler.reply(request)
        sys.stdout.flush()
        channel.send(reply)


class Handler:
    """Serves the referee's requests, one method each."""

    def __init__(self, config: requests.Configure, arena: Arena) -> None:
        self._config, self._arena = config, arena
        self._on_gpu = config.device == "cuda"
        self._seal: Seal | None = None
        self._kernels: list[tuple[KernelFile, Callable[..., Any]]] = []
        self._staged: dict[str, Arguments] = {}
        self._timed: dict[str, TimedCalls] = {}
        self._prepared: list[Arguments] = []
        """For each call of the next turn."""
        self._own_names: set[str] = set()
        self._app = AppHandler()
        self.watchdog = Watchdog()
        self._stepper = Stepper(arena)
        startup.renew_thread_pool()
        startup.use_cache(Path.cwd())
        startup.set_precision(config.tf32)

    def reply(self, request: requests.RunnerRequest) -> Reply:
        try:
            try:
                with torch.no_grad():
                    return self._answer(request)
            finally:
                if self._seal:
                    self._seal.verify()
        except Refused as refusal:
            return refusal.failure
        except (RuntimeError, MemoryError, OSError) as error:
            # A kernel's illegal access or its greed shows in whatever code runs next.
            return Failure.of("runtime", summary(error))
        except Exception as error:
            return Fault.of(InternalError.of(error, "a runner"))

    def _answer(self, request: requests.RunnerRequest) -> Answer:
        match request:
            case requests.CompileOnly():
                return request.answer(self._compile_only(request))
            case requests.GrowSizes():
                return request.answer(grow_sizes(request, self._config.card))
            case requests.Prepare():
                self._prepare(request)
                return request.answer(None)
            case requests.Load():
                return request.answer(self._load(request))
            case requests.Ping():
                self._use_device()
                return request.answer(None)
            case requests.Record():
                return request.answer(self._record(request))
            case requests.Stage():
                self._stage(request)
                return request.answer(None)
            case requests.Call():
                report = self._call(request)
                free_spare_memory()
                return request.answer(report)
            case requests.StartTimer(traced, patience_seconds):
                self._watched.forget()
                self._timer.start(traced, patience_seconds)
                return request.answer(None)
            case requests.PrepareTurn(key, transforms):
                self._prepared = [self._prepare_weights(-1, key, steps) for steps in transforms]
                return request.answer(None)
            case requests.TimeCalls():
                self._time_calls(request)
                return request.answer(None)
            case requests.Inspect(key, seeds, keep):
                samples = self._timed[key].inspect(seeds, keep)
                return request.answer(self._arena.write_groups(samples))
            case requests.StopTimer():
                return request.answer(self._timer.stop(self._is_own))
            case requests.SendKept(key):
                return request.answer(self._arena.write_groups([self._timed[key].kept])[0])
            case requests.TimeHost(key, calls):
                file, function = self._kernels[-1]
                function = _given(function, self._prepare_weights(-1, key, []))
                with file.blamed():
                    return request.answer(self._timed[key].host_us(function, calls))
            case RunSteps() | MoreSteps():
                return self._stepper.answer(request)
            case requests.DescribeStep(key):
                return request.answer(self._describe_step(self._staged[key]))
            case requests.StartProfiler(source, keys):
                inputs = [self._staged[key] for key in keys]
                self._profiler = Profiler(request, inputs, self._config)
                return request.answer(None)
            case requests.FinishProfiler():
                return request.answer(self._profiler.finish())
            case requests.Sanitize(source, keys, seconds):
                command = command_for(source, [self._staged[key] for key in keys], self._config)
                return request.answer(sanitize(command, Path.cwd(), seconds))
            case AppJob():
                return self._app.answer(request)
            case ExportJob():
                # Only after the fork: in a GPU build, importing PyTorch's compiler starts CUDA.
                from flopsmith.worker.export import jobs

                return jobs.answer(request)
        assert_never(request)

    def _compile_only(self, request: requests.CompileOnly) -> DryRun:
        if request.for_a_gpu:
            os.nice(_COMPILE_NICENESS)
        file, card = KernelFile(request.source), self._config.card
        inputs = [rebuild(arguments, on_meta) for arguments in request.inputs]
        pretend_gpu(card)
        stop_at_native_builds()
        kernel, sizes = cache(partial(file.load, self._config.weights)), list[Prepared]()

        def prepared(arguments: Any) -> Arguments:
            if isinstance(function := kernel(), Preparing):
                sizes.append(function.sizes(arguments, made := function.prepare(arguments)))
                return (map_tensors(copy_of, made),)
            return ()

        try:
            with file.blamed(), Redirect("meta"):
                load = lambda: unwrapped(kernel())  # noqa: E731
                found = dry_run(load, inputs, card, request.count, request.for_a_gpu, prepared)
            return replace(found, prepared=dict(enumerate(sizes)))
        except Refused as refusal:
            if refusal.code != "not_runnable":
                raise
            return DryRun(gap=refusal.message, native=True)

    def _prepare(self, request: requests.Prepare) -> None:
        card = self._config.card
        if self._on_gpu:
            self._use_device()
            self._own_names = hooks.record_kernel_names()
            compiles.watch_triton()
        else:
            pretend_gpu(card)
            interpreter.enable(card, self._config.tf32)
            self._own_names = hooks.record_interpreted_names()
        if self._on_gpu and request.timed:
            self._timer = Timer(card.cache_bytes)
            self._timer.start(traced=True)  # The first trace is slow to start.
            self._timer.time(lambda: None)
            self._timer.stop()
        self._builds = watch_builds(card, self._on_gpu)
        self._seal = Seal() if request.sealed else None

    def _load(self, request: requests.Load) -> int:
        self.watchdog.gpu_seconds = request.gpu_seconds if self._on_gpu else None
        file = KernelFile(request.source)
        with file.blamed(), self._surroundings():
            function = file.load(self._config.weights)
        self._kernels.append((file, function))
        self._watched = WatchedCalls(function, file.path, self._on_gpu, self._surroundings)
        return len(self._kernels) - 1

    def _stage(self, request: requests.Stage) -> None:
        self._staged.pop(request.key, None)
        self._timed.pop(request.key, None)
        arguments = self._arena.read(request.arguments, self._config.device)
        if request.rolled:
            tensors = tensors_in(arguments)
            for at, key, amount in request.rolled:
                tensors[at] = rolled(self._staged[key][0], amount)
            arguments = map_tensors(lambda _: tensors.pop(0), arguments)
        self._staged[request.key] = arguments

    def _use_device(self) -> None:
        torch.zeros(1, device=self._config.device).item()

    def _record(self, request: requests.Record) -> ExampleReport:
        with torch.enable_grad(), self._surroundings():
            return record(
                KernelFile(request.source).path, request.job, request.seconds, self._on_gpu
            )

    def _call(self, request: requests.Call) -> requests.CallReport:
        arguments = transformed(self._staged[request.key], request.transform)
        file, function = self._kernels[-1]
        # A native launch cannot be intercepted, so the GPU's trace stands in for the scrambling.
        traced = request.scrambled and self._on_gpu and self._builds.count > 0
        config = request.config
        choosing = nullcontext([1]) if config is None else hooks.taking_config(config)
        with file.blamed(), choosing as configs:
            watched = replace(request, scrambled=request.scrambled and not traced)
            with self._surroundings():
                prepared = prepared_for(function, arguments, request.mutated or ())
            results, report = self._watched.call(arguments, prepared, watched)
            trace = self._trace(function, (*arguments, *prepared)) if traced else None
        if request.sampling:
            results = [sample(result, *request.sampling) for result in results]
        return replace(
            report,
            results=self._arena.write_groups([results])[0],
            native=self._on_gpu and self._builds.count > 0,
            trace=trace,
            configs=max(configs, default=1),
            kernels=sorted(self._own_names),
        )

    def _time_calls(self, request: requests.TimeCalls) -> None:
        if (key := request.key) not in self._timed:
            self._timed[key] = TimedCalls(self._timer, self._staged[key], request.mutated)
        numbers, ahead = request.kernels or [-1] * len(request.transforms), self._prepared
        self._prepared = []

        def call(number: int, transform: requests.Transform) -> tuple[Any, requests.Transform]:
            prepared = ahead.pop(0) if ahead else self._prepare_weights(number, key, transform)
            return _returning_plain_tensors(_given(self._kernels[number][1], prepared)), transform

        with self._kernels[numbers[-1]][0].blamed():
            calls = map(call, numbers, request.transforms)
            self._timed[key].take_turn(calls, request.layout, request.checked)

    def _prepare_weights(self, kernel: int, key: str, transform: requests.Transform) -> Arguments:
        """In memory of their own, so that no write to them reaches the staged weights."""
        file, function = self._kernels[kernel]
        if not isinstance(function, Preparing):
            return ()
        with file.blamed():
            made = function.prepare(transformed(self._staged[key], transform))
        return (map_tensors(copy_of, made),)

    def _describe_step(self, arguments: Arguments) -> StepReport:
        file, function = self._kernels[-1]
        with file.blamed():
            trace = self._trace(function, forward_only(arguments))
            memory = memory_of(unwrapped(function), arguments)
        torch.cuda.empty_cache()
        return StepReport(
            trace.names_in(trace.calls[0]) if trace.source == "trace" else None, memory
        )

    def _trace(self, function: Callable[..., Any], arguments: Arguments) -> Trace:
        for patience_seconds in (0, 0.2, 1):
            copies = map_tensors(copy_of, arguments)
            self._timer.start(True, patience_seconds)
            self._timer.time(partial(function, *copies))
            if (trace := self._timer.stop(self._is_own)).source != "lost":
                break
        return trace

    def _is_own(self, kernel: str) -> bool:
        return kernel.removesuffix(".kd") in self._own_names or self._builds.owns(kernel)

    def _surroundings(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._on_gpu else Redirect("cpu")


def _given(function: Callable[..., Any], prepared: Arguments) -> Callable[..., Any]:
    return (lambda *arguments: function(*arguments, *prepared)) if prepared else function


def _returning_plain_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        result = function(*arguments)
        for output in tensors_in(result):
            require_plain(output, on_gpu=True)
        return result

    return call
