"""The referee's work on one task. Each public method answers one request."""

import time
from concurrent.futures import wait
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch

from flopsmith.protocol import referee as requests
from flopsmith.protocol.errors import Disturbed, EnvironmentFault, is_out_of_memory
from flopsmith.protocol.failures import Failure, Refused
from flopsmith.protocol.launches import CounterReport, DryRun
from flopsmith.protocol.machine import Ceilings
from flopsmith.protocol.measurements import BEST, START
from flopsmith.protocol.referee import Compiles, Evaluation, OpenedTask, QuickTime
from flopsmith.protocol.runner import FinishProfiler, StartProfiler
from flopsmith.worker.isolation.spawner import Spawner
from flopsmith.worker.modules import project_files, runner_files, write_files
from flopsmith.worker.native.compilers import missing_compiler
from flopsmith.worker.referee.differential import Differential
from flopsmith.worker.referee.evaluation import Evaluator, compile_ahead
from flopsmith.worker.referee.large_weights import with_shared_weights
from flopsmith.worker.referee.lease import GpuLease
from flopsmith.worker.referee.open_task import OpenTask
from flopsmith.worker.referee.oracle import OriginalRunner
from flopsmith.worker.referee.peers import CompiledPeers, measure_ceilings
from flopsmith.worker.referee.quick_benchmark import QuickBenchmark
from flopsmith.worker.referee.runners import DryRuns, Kernel, Runner, RunnerBug, RunnerSetup
from flopsmith.worker.referee.training import with_random_upstream
from flopsmith.worker.task_folder import read_folder
from flopsmith.worker.timer import Timer
from flopsmith.worker.triton_api.startup import copy_launchers, set_precision

TASK_FOLDER = "task"
_SECONDS_FOR_ROOM = 2
_LEAST_FREE_SHARE = 0.25
_LEAST_GPU_SECONDS = 3.0
_TIMES_THE_START = 10
"""Work that keeps the GPU this many times as long as a check of the start is taken to hang."""


class Session:
    def __init__(self, request: requests.OpenTask, spawner: Spawner, lease: GpuLease) -> None:
        """Raises `UsageError` for a bad task."""
        folder = Path(TASK_FOLDER).resolve()
        write_files(folder, request.files)
        definition = read_folder(folder).with_weights_counted()
        set_precision(definition.tf32)
        original, seconds = definition.original, request.seconds
        files = runner_files(request.files, original.module if original else None)
        self._setup = RunnerSetup(
            spawner,
            lease,
            "cuda" if request.on_gpu else "cpu",
            request.card,
            definition.tf32,
            files=files if definition.is_described else project_files(request.files),
            weights=definition.preparable if definition.weights else None,
        )
        if original and not definition.reference:
            runner = OriginalRunner(self._setup, original.source, seconds)
            # Any config gives the expected values, and on a GPU choosing one takes seconds.
            run = partial(runner.run, config=0) if request.on_gpu else runner.run
            definition = replace(definition, run_original=run)
        if definition.mode == "training":
            definition = with_random_upstream(definition)
        if request.on_gpu and definition.has_large_weights:
            definition = with_shared_weights(definition)
        self._lease, self._seconds, self._files = lease, seconds, request.files
        self._dry_runs = DryRuns(self._setup, request.files)
        self._start = Kernel(self._setup, request.start, seconds)
        with lease.held("shared"):
            self._task = OpenTask(definition, folder / "task.py", self._setup.device, self._start)
        has_callers = original and not (request.is_a_problem or definition.may_be_constant)
        self._differential = (
            Differential(self._task, self._setup, self._dry_runs) if has_callers else None
        )
        self._timer = Timer(request.card.cache_bytes) if request.on_gpu else None
        self._peers: CompiledPeers | None = None
        self._passed: dict[str, Kernel] = {}
        """Kernels that may be named as the best, with their runners still warm."""

    def open(self) -> OpenedTask:
        task = self._task
        compiling = compile_ahead(self._dry_runs, task, self._start, self._seconds)
        if self._timer:
            self._start.prepare()
            wait(compiling)

        def does_not_compile() -> bool:
            is_known = compiling[0].done() and self._timer is None
            failure = compiling[0].result().failure if is_known else None
            return failure is not None and failure.kind == "compile"

        failure = None
        try:
            with self._lease.held("shared"):
                task.check_start(does_not_compile, self._seconds)
        except Refused as refusal:
            if self._timer and is_out_of_memory(refusal):
                raise Disturbed(refusal.message) from refusal
            failure = refusal.failure
        dry_run = compiling[0].result()
        task.rules.learn_from_dry_run(dry_run)
        self._start.save_cache()
        return task.describe(failure, dry_run)

    def evaluate(self, request: requests.Evaluate) -> Evaluation:
        try:
            evaluation = self._evaluate(request)
            if self._timer and _ran_out_of_gpu_memory(evaluation):
                evaluation = self._evaluate_with_room(request)
        except RunnerBug as bug:
            # A bug of ours shows with the start too, and then ends the request as ours.
            self._evaluate(replace(request, source=self._start.source, best=None))
            cause = str(bug).rpartition("\n")[2]
            message = f"the judge's code failed in its process, but not in the start's: {cause}"
            return Evaluation(False, Failure.of("runtime", message))
        is_unbuilt = evaluation.failure and evaluation.failure.code == "needs_compiler"
        if is_unbuilt and (lack := self.missing_compiler()):
            raise EnvironmentFault(lack)
        return evaluation

    def dry_run(self, request: requests.DryRunKernels) -> list[DryRun]:
        benches, at = self._task.benches, request.workload
        inputs = [self._task.outline(case) for case in (benches if at is None else [benches[at]])]
        jobs = [
            self._dry_runs.start(source, inputs, self._variants_folder, request.seconds)
            for source in request.sources
        ]
        return [job.result() for job in jobs]

    def time_quickly(self, request: requests.TimeQuickly) -> list[QuickTime]:
        return self._quick_benchmark.time(request.sources, self._gpu_seconds, request.workload)

    def read_counters(self, request: requests.ReadCounters) -> CounterReport:
        kernel, inputs = self._kernel(request.source, request.seconds), self._task.bench_inputs
        keys, seconds = [case.key for case in inputs], request.seconds
        try:
            # On the CPU, so that only the profiled process holds the GPU.
            with Runner(replace(self._setup, device="cpu"), kernel.folder, 2 * seconds) as runner:
                with self._lease.held("shared"):
                    for case, arguments in inputs.items():
                        runner.stage(case.key, arguments)
                runner.ask(StartProfiler(request.source, keys, request.kernel_names, seconds))
                with self._lease.held("alone"):
                    return runner.ask(FinishProfiler())
        except Refused as refusal:
            return CounterReport([], f"The hardware counters could not be read: {refusal.message}")
        finally:
            kernel.discard()

    def compile_peers(self, request: requests.CompilePeers) -> Compiles:
        with self._lease.held("shared"):
            if self._peers is None:
                calls = [self._task.call_at(case) for case in self._task.benches]
                self._peers = CompiledPeers(
                    self._setup, self._files, calls, self._start, request.tuned
                )
            return self._peers.work(request.seconds)

    def missing_compiler(self) -> str | None:
        return missing_compiler(self._setup.card, on_gpu=self._timer is not None)

    def measure_ceilings(self) -> Ceilings:
        assert self._timer
        return measure_ceilings(self._timer, self._lease)

    def _evaluate(self, request: requests.Evaluate) -> Evaluation:
        candidate = self._kernel(request.source, request.seconds)
        evaluator = Evaluator(
            request, candidate, self._task, self._dry_runs, self._lease, self._differential
        )
        peers = self._peers.ready if self._peers and request.with_peers else {}
        rivals = {START: self._start, **peers}
        if request.best is not None and self._timer:
            is_warm = request.best in self._passed
            rivals[BEST] = self._passed.pop(request.best) if is_warm else self._cold(request.best)
        while self._passed:
            self._passed.popitem()[1].discard()
        if request.best is not None and BEST in rivals:
            self._passed[request.best] = rivals[BEST]
        for rival in rivals.values():
            rival.allow(max(request.seconds, self._seconds))
        try:
            evaluation = evaluator.run(rivals, self._timer)
            if evaluation.correct:
                candidate.save_cache()
                if self._timer:
                    self._passed.setdefault(request.source, candidate)
            return evaluation
        finally:
            if self._passed.get(request.source) is not candidate:
                candidate.discard()

    def _evaluate_with_room(self, request: requests.Evaluate) -> Evaluation:
        """A second try, since other jobs may have filled the GPU's memory during the first."""
        if self._peers:
            self._peers.discard()
        torch.cuda.empty_cache()
        time.sleep(_SECONDS_FOR_ROOM)
        evaluation = self._evaluate(request)
        free, total = torch.cuda.mem_get_info()
        # The start has made its calls once, when the task was opened.
        is_blameless = free < _LEAST_FREE_SHARE * total or request.source == self._start.source
        if _ran_out_of_gpu_memory(evaluation) and is_blameless:
            raise Disturbed(f"it ran out of memory, with {free >> 20} MB of the GPU's free")
        return evaluation

    def _cold(self, source: str) -> Kernel:
        """A kernel that has passed before, compiled for the BENCH shapes and ready to be timed."""
        kernel = self._kernel(source, self._seconds)
        inputs = [self._task.outline(case) for case in self._task.benches]
        compiling = self._dry_runs.start(source, inputs, kernel.folder, self._seconds, count=False)
        kernel.prepare()
        compiling.result()
        return kernel

    def _kernel(self, source: str, seconds: float) -> Kernel:
        kernel = Kernel(self._setup, source, seconds, launchers_of=self._start)
        kernel.gpu_seconds = self._gpu_seconds
        return kernel

    @property
    def _gpu_seconds(self) -> float:
        slowest = max(case.seconds for case in (*self._task.checks, *self._task.benches))
        return max(_LEAST_GPU_SECONDS, _TIMES_THE_START * slowest)

    @cached_property
    def _variants_folder(self) -> Path:
        """One compile cache for all dry runs and searches. No verdict reads from it."""
        folder = self._setup.new_folder()
        copy_launchers(self._start.folder, folder)
        return folder

    @cached_property
    def _quick_benchmark(self) -> QuickBenchmark:
        with self._lease.held("shared"):
            calls = [self._task.call_at(case) for case in self._task.benches]
            return QuickBenchmark(self._setup, self._variants_folder, calls)


def _ran_out_of_gpu_memory(evaluation: Evaluation) -> bool:
    failure = evaluation.failure
    return failure is not None and failure.code == "runtime" and is_out_of_memory(failure.message)
