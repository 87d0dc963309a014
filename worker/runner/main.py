"""A runner: holds one kernel and its inputs, and does what the referee asks."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

from flopsmith.worker.arena import Arena, decode, on_meta
from flopsmith.worker.counters.collect import collect
from flopsmith.worker.modules import summary
from flopsmith.worker.native.build import watch_builds
from flopsmith.worker.native.sanitizer import sanitize
from flopsmith.worker.recipe import Recipe, derive
from flopsmith.worker.recording.example import record
from flopsmith.worker.redirect import Redirect
from flopsmith.worker.refusal import NotRunnable, Refused
from flopsmith.worker.runner.absent_gpu import pretend_gpu
from flopsmith.worker.runner.calls import WatchedCalls, require_plain
from flopsmith.worker.runner.kernel import KernelFile, stop_at_native_builds
from flopsmith.worker.runner.tamper import Seal
from flopsmith.worker.runner.unwrap import unwrapped
from flopsmith.worker.stopwatch import Stopwatch
from flopsmith.worker.survey.capture import survey
from flopsmith.worker.tensors import Arguments, copy_of, map_tensors, sample, tensors_in
from flopsmith.worker.timed_calls import TimedCalls
from flopsmith.worker.triton_api import autotuning, caches, interpreter, launches, startup
from flopsmith.worker.wire import Channel, ChannelClosed, Message


def serve(channel: Channel, arena_descriptor: int) -> None:
    runner = Runner(Arena(arena_descriptor), **channel.receive())
    while True:
        try:
            request = channel.receive()
        except ChannelClosed:
            return
        reply = _answer(runner, request)
        sys.stdout.flush()
        channel.send(reply)


def _answer(runner: "Runner", request: Message) -> Message:
    try:
        with torch.no_grad():
            answer = getattr(runner, request.pop("do"))(**request)
        runner.verify_seal()
    except Refused as refusal:
        return {"refused": refusal.as_message(), "category": type(refusal).__name__}
    except Exception as error:
        return {"refused": Refused("runtime", summary(error)).as_message()}
    return {"answer": answer}


class Runner:
    """Each public method is a request. Only a parameter search loads more than one kernel."""

    def __init__(self, arena: Arena, device: str, card: Message, tf32: bool) -> None:
        self._arena, self._device, self._card, self._tf32 = arena, device, card, tf32
        self._on_gpu = device == "cuda"
        self._seal: Seal | None = None
        self._kernels: list[tuple[KernelFile, Callable[..., Any]]] = []
        self._staged: dict[str, Arguments] = {}
        self._own_names: set[str] = set()
        startup.renew_thread_pool()
        caches.use_cache(Path.cwd())
        startup.set_precision(tf32)

    def verify_seal(self) -> None:
        if self._seal:
            self._seal.verify()

    def survey(self, source: str, inputs: list[Any], count: bool) -> Message:
        file = KernelFile(source)
        arguments = [decode(each, on_meta) for each in inputs]
        pretend_gpu(self._card)
        stop_at_native_builds()
        try:
            with file.blamed(), Redirect("meta"):
                return survey(lambda: unwrapped(file.load()), arguments, self._card, count)
        except NotRunnable as native:
            return {"gap": native.message, "native": True}

    def prepare(self, sealed: bool, timed: bool) -> None:
        """Comes before any kernel is loaded, so a failure here is the machine's."""
        if self._on_gpu:
            self.use_device()
            self._own_names = launches.record_kernel_names()
        else:
            pretend_gpu(self._card)
            interpreter.enable(self._card, self._tf32)
        if self._on_gpu and timed:
            self._stopwatch = Stopwatch(self._card["cache_bytes"])
            self._stopwatch.start(traced=True)  # The first trace is slow to start.
            self._stopwatch.lap(lambda: None)
            self._stopwatch.stop()
        self._builds = watch_builds(self._card, self._on_gpu)
        self._seal = Seal() if sealed else None

    def load(self, source: str) -> int:
        file = KernelFile(source)
        with file.blamed(), self._surroundings():
            function = file.load()
        self._kernels.append((file, function))
        self._watched = WatchedCalls(function, file.path, self._on_gpu, self._surroundings)
        return len(self._kernels) - 1

    def use_device(self) -> None:
        """Fails after an illegal access."""
        torch.zeros(1, device=self._device).item()

    def record(self, source: str, job: Message) -> Message:
        with torch.enable_grad(), self._surroundings():
            return record(KernelFile(source).path, job, self._on_gpu)

    def stage(self, key: str, arguments: Any) -> None:
        self._staged[key] = self._arena.read(arguments, self._device)

    def call(
        self,
        key: str,
        recipe: Recipe,
        mutated: list[int] | None,
        veiled: bool,
        same_address: bool,
        sampling: tuple[int, int] | None,
        config: int | None = None,
        zero_bands: bool = False,
    ) -> Message:
        arguments = derive(self._staged[key], recipe)
        file, function = self._kernels[-1]
        # A native launch cannot be intercepted, so the GPU's trace stands in for the veil.
        traced = veiled and self._on_gpu and self._builds.count > 0
        choosing = nullcontext([1]) if config is None else autotuning.taking_config(config)
        with file.blamed(), choosing as configs:
            results, seen = self._watched.call(
                arguments, mutated, veiled and not traced, same_address, zero_bands
            )
            seen["configs"] = max(configs, default=1)
            seen["trace"] = self._trace(function, arguments) if traced else None
        seen["native"] = self._on_gpu and self._builds.count > 0
        if sampling:
            results = [sample(each, *sampling) for each in results]
        return {**seen, "results": self._arena.write(results)}

    def counters(self, source: str, keys: list[str], names: list[str], seconds: float) -> Message:
        command = self._command(source, keys)
        return collect(command, Path.cwd(), self._card["vendor"], names, seconds)

    def sanitize(self, source: str, keys: list[str], seconds: float) -> Message:
        return sanitize(self._command(source, keys), Path.cwd(), seconds)

    def take_inputs(self, key: str, mutated: list[int]) -> None:
        if self._kernels:
            self._watched.forget()
        self._timed = TimedCalls(self._stopwatch, self._staged[key], mutated)

    def start_laps(self, traced: bool) -> None:
        self._stopwatch.start(traced)

    def lap(self, recipe: Recipe, layout: int = 0, kernel: int = -1) -> None:
        file, function = self._kernels[kernel]

        def checked(*arguments: Any) -> Any:
            result = function(*arguments)
            for output in tensors_in(result):
                require_plain(output, on_gpu=True)
            return result

        with file.blamed():
            self._timed.lap(checked, recipe, layout)
            torch.cuda.synchronize()

    def host_us(self, calls: int) -> float:
        file, function = self._kernels[-1]
        with file.blamed():
            return self._timed.host_us(function, calls)

    def inspect(self, seed: int, keep: bool) -> Any:
        return self._arena.write(self._timed.inspect(seed, keep))

    def give_back(self) -> None:
        self._timed.give_back()

    def stop_laps(self) -> list[Message]:
        return self._stopwatch.stop(self._is_own)

    def kept(self) -> Any:
        return self._arena.write(self._timed.kept)

    def _is_own(self, kernel: str) -> bool:
        return kernel.removesuffix(".kd") in self._own_names or self._builds.owns(kernel)

    def _trace(self, function: Callable[..., Any], arguments: Arguments) -> Message:
        copies = map_tensors(copy_of, arguments)
        self._stopwatch.start(traced=True)
        self._stopwatch.lap(lambda: function(*copies))
        return self.stop_laps()[0]

    def _command(self, source: str, keys: list[str]) -> list[str]:
        """A vendor's tool must start the process that it watches, so that one reads a file."""
        job = Path("job.pt").resolve()
        inputs = [self._staged[key] for key in keys]
        torch.save(
            {"source": source, "inputs": inputs, "card": self._card, "tf32": self._tf32}, job
        )
        return [sys.executable, "-m", "flopsmith.worker.runner.once", str(job)]

    def _surroundings(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._on_gpu else Redirect("cpu")
