"""Quick times on the GPU for the variants in a parameter search. None of them is a verdict."""

import secrets
import statistics
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from flopsmith.protocol import runner as requests
from flopsmith.protocol.failures import Refused
from flopsmith.protocol.referee import QuickTime
from flopsmith.worker.referee.checked_call import CheckedCall
from flopsmith.worker.referee.runners import Runner, RunnerBug, RunnerSetup
from flopsmith.worker.timed_calls import RESULT_BYTES_A_TURN, SAMPLED_ELEMENTS

_FIRST_CALLS = 2
_CONTENDER_RATIO = 1.25
_CONTENDER_CALLS = 9
_SECONDS_A_VARIANT = 20


class QuickBenchmark:
    """All variants share one runner, which a variant that fails takes down with it."""

    def __init__(self, setup: RunnerSetup, folder: Path, calls: list[CheckedCall]) -> None:
        """`calls` has one for each BENCH shape, and `folder` the compiled variants."""
        self._setup, self._folder, self._calls = setup, folder, calls
        self._seed = secrets.randbits(62)
        self._expected = [call.expected.sampled(self._seed, SAMPLED_ELEMENTS) for call in calls]
        self._runner: Runner | None = None
        self._numbers: dict[str, int] = {}
        """Of the variants that the runner has loaded."""
        self._right: set[tuple[str, int]] = set()
        """Those of them that gave the right output, with the shape."""
        self._shapes: list[int] = []
        """Those that are being timed."""
        self._layout = 0

    def time(self, sources: list[str], gpu_seconds: float, shape: int | None) -> list[QuickTime]:
        """Imports and first calls are over before the GPU is taken alone."""
        self._layout += 1
        self._shapes = list(range(len(self._calls))) if shape is None else [shape]
        if self._runner is None:
            self._start()
        found: dict[str, QuickTime] = {}
        with self._setup.lease.held("none" if all(map(self._is_ready, sources)) else "shared"):
            # Most variants are right, and a turn costs more than its calls.
            for batch in self._batches(sources):
                if len(batch) > 1:
                    self._load(batch, gpu_seconds)
                if self._runner is None:  # One took it down, and only single calls show which.
                    break
            while waiting := [s for s in sources if s not in found and not self._is_ready(s)]:
                if reason := self._load(waiting[:1], gpu_seconds):
                    found[waiting[0]] = QuickTime(dropped=reason)
        loaded = [source for source in dict.fromkeys(sources) if source not in found]
        try:
            with self._setup.lease.held("alone"):
                times = self._times(loaded, _FIRST_CALLS, min)
                limit = _CONTENDER_RATIO * min(times.values(), default=0)
                contenders = [source for source in loaded if times[source] <= limit]
                times |= self._times(contenders, _CONTENDER_CALLS, statistics.median)
            found |= {source: QuickTime(time_us) for source, time_us in times.items()}
        except (Refused, RunnerBug):
            self._stop()
            found |= dict.fromkeys(loaded, QuickTime(dropped="a variant in its batch failed"))
        return [found[source] for source in sources]

    def _is_ready(self, source: str) -> bool:
        return all((source, shape) in self._right for shape in self._shapes)

    def _batches(self, sources: list[str]) -> list[list[str]]:
        """The variants that have yet to run, in groups whose results fit in one turn."""
        waiting = [source for source in dict.fromkeys(sources) if not self._is_ready(source)]
        size = max(self._calls[shape].expected.nbytes for shape in self._shapes)
        most = max(RESULT_BYTES_A_TURN // max(size, 1), 1)
        return [waiting[at : at + most] for at in range(0, len(waiting), most)]

    def _load(self, sources: list[str], gpu_seconds: float) -> str | None:
        """Calls each once, and notes those that are right. Returns what went wrong, if anything."""
        runner = self._runner or self._start()
        runner.allow(_SECONDS_A_VARIANT * len(self._shapes))
        try:
            for source in sources:
                if source not in self._numbers:
                    self._numbers[source] = runner.ask(requests.Load(source, gpu_seconds))
            runner.ask(requests.StartTimer(traced=False))
            samples = {}
            for shape in self._shapes:
                call = self._calls[shape]
                self._call(runner, call, [self._numbers[s] for s in sources], checked=True)
                layouts = runner.ask(requests.Inspect(call.case.key, [self._seed] * len(sources)))
                for source, own in zip(sources, layouts, strict=False):
                    samples[source, shape] = runner.read(own)
            runner.ask(requests.StopTimer())
        except (Refused, RunnerBug) as failure:
            self._stop()
            return str(failure).partition("\n")[0]
        for (source, shape), results in samples.items():
            with suppress(Refused):
                self._expected[shape].judge(results)
                self._right.add((source, shape))
        return None if all(map(self._is_ready, sources)) else "wrong output"

    def _times(
        self, sources: list[str], calls: int, summary: Callable[[list[float]], float]
    ) -> dict[str, float]:
        """Calls the variants in turn, and sums each one's `summary` over the shapes."""
        totals, runner = dict.fromkeys(sources, 0.0), self._runner
        for call in (self._calls[shape] for shape in self._shapes if sources):
            assert runner
            self._setup.lease.between_turns()
            runner.allow(_SECONDS_A_VARIANT)
            runner.ask(requests.StartTimer(traced=False))
            self._call(runner, call, [self._numbers[s] for s in sources] * calls, checked=False)
            times = [timed.sample.span_us for timed in runner.ask(requests.StopTimer()).calls]
            if len(times) != len(sources) * calls:
                raise Refused("forged_reply", "its process reported another number of calls")
            for position, source in enumerate(sources):
                totals[source] += summary(times[position :: len(sources)])
        return totals

    def _call(self, runner: Runner, call: CheckedCall, kernels: list[int], checked: bool) -> None:
        key, mutated = call.case.key, call.expected.mutated
        runner.stage(key, call.arguments)
        unaltered: list[requests.Transform] = [[] for _ in kernels]
        runner.ask(requests.TimeCalls(key, mutated, unaltered, self._layout, checked, kernels))

    def _start(self) -> Runner:
        self._runner = Runner(self._setup, self._folder, _SECONDS_A_VARIANT)
        self._runner.prepare()
        return self._runner

    def _stop(self) -> None:
        if self._runner:
            self._runner.stop()
        self._runner, self._numbers, self._right = None, {}, set()
