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
from flopsmith.worker.recipe import Recipe, derive
from flopsmith.worker.refusal import NotInterpretable, Refused
from flopsmith.worker.runner.absent_gpu import Redirect, pretend_gpu
from flopsmith.worker.runner.calls import WatchedCalls, require_plain
from flopsmith.worker.runner.kernel import KernelFile
from flopsmith.worker.runner.tamper import Seal
from flopsmith.worker.runner.watch import Mode
from flopsmith.worker.stopwatch import Stopwatch
from flopsmith.worker.survey.capture import survey
from flopsmith.worker.tensors import Arguments, sample, tensors_in
from flopsmith.worker.timed_calls import TimedCalls
from flopsmith.worker.triton_api import interpreter, launches, startup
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
        interpreter_only = isinstance(refusal, NotInterpretable)
        return {"refused": refusal.as_message(), "interpreter_only": interpreter_only}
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
        startup.use_cache(Path.cwd())
        startup.set_precision(tf32)

    def verify_seal(self) -> None:
        if self._seal:
            self._seal.verify()

    def survey(self, source: str, inputs: list[Any], count: bool) -> Message:
        file = KernelFile(source)
        arguments = [decode(each, on_meta) for each in inputs]
        pretend_gpu(self._card)
        with file.blamed(), Redirect("meta"):
            return survey(file.load, arguments, self._card, count)

    def prepare(self) -> None:
        """Comes before any kernel is loaded, so a failure here is the machine's."""
        if self._on_gpu:
            self._stopwatch = Stopwatch(self._card["cache_bytes"])
            self._own_names = launches.record_kernel_names()
            self._stopwatch.start(traced=True)  # The first trace is slow to start.
            self._stopwatch.lap(lambda: None)
            self._stopwatch.stop()
        else:
            pretend_gpu(self._card)
            interpreter.enable(self._card, self._tf32)
        self._seal = Seal()

    def load(self, source: str) -> int:
        file = KernelFile(source)
        with file.blamed(), self._surroundings():
            function = file.load()
        self._kernels.append((file, function))
        self._watched = WatchedCalls(function, file.path, self._on_gpu, self._surroundings)
        return len(self._kernels) - 1

    def stage(self, key: str, arguments: Any) -> None:
        self._staged[key] = self._arena.read(arguments, self._device)

    def call(
        self,
        key: str,
        recipe: Recipe,
        mutated: list[int],
        mode: Mode,
        same_address: bool,
        sampling: tuple[int, int] | None,
    ) -> Message:
        arguments = derive(self._staged[key], recipe)
        with self._kernels[-1][0].blamed():
            results, seen = self._watched.call(arguments, mutated, mode, same_address)
        if sampling:
            results = [sample(each, *sampling) for each in results]
        return {**seen, "results": self._arena.write(results)}

    def needless_launches(self, key: str, recipe: Recipe) -> list[int]:
        with self._kernels[-1][0].blamed():
            return self._watched.needless_launches(derive(self._staged[key], recipe))

    def counters(
        self, source: str, keys: list[str], kernel_names: list[str], seconds: float
    ) -> Any:
        """A profiler must start the process that it watches, so that one reads a file."""
        job = Path("profile-job.pt").resolve()
        inputs = [self._staged[key] for key in keys]
        torch.save({"source": source, "inputs": inputs, "tf32": self._tf32}, job)
        command = [sys.executable, "-m", "flopsmith.worker.runner.once", str(job)]
        return collect(command, Path.cwd(), self._card["vendor"], kernel_names, seconds)

    def take_inputs(self, key: str, mutated: list[int]) -> None:
        self._timed = TimedCalls(self._stopwatch, self._staged[key], mutated)

    def start_laps(self, traced: bool) -> None:
        self._stopwatch.start(traced)

    def lap(self, recipe: Recipe, kernel: int = -1) -> None:
        file, function = self._kernels[kernel]

        def checked(*arguments: Any) -> Any:
            result = function(*arguments)
            for output in tensors_in(result):
                require_plain(output, on_gpu=True)
            return result

        with file.blamed():
            self._timed.lap(checked, recipe)
            torch.cuda.synchronize()

    def host_us(self, calls: int) -> float:
        file, function = self._kernels[-1]
        with file.blamed():
            return self._timed.host_us(function, calls)

    def inspect(self, seed: int, keep: bool) -> Any:
        return self._arena.write(self._timed.inspect(seed, keep))

    def stop_laps(self) -> list[Message]:
        own = frozenset(self._own_names)
        laps = self._stopwatch.stop(own)
        for lap in laps:
            lap["foreign"] = [name for name, _ in lap["kernels"] or [] if name not in own]
        return laps

    def kept(self) -> Any:
        return self._arena.write(self._timed.kept)

    def _surroundings(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._on_gpu else Redirect("cpu")
