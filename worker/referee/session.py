"""The referee's work on one task. Each public method answers a request from the judge."""

from concurrent.futures import Future, wait
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

from flopsmith.worker.errors import EnvironmentFault
from flopsmith.worker.formats.folder import read_folder
from flopsmith.worker.native.compilers import missing_compiler
from flopsmith.worker.process.spawner import Spawner
from flopsmith.worker.process.turn import Turn
from flopsmith.worker.project import runner_files, write_files
from flopsmith.worker.referee.baseline import Baseline
from flopsmith.worker.referee.ceilings import measure_ceilings
from flopsmith.worker.referee.entrant import Entrant
from flopsmith.worker.referee.hearing import Hearing, compile_ahead
from flopsmith.worker.referee.original import OriginalRunner
from flopsmith.worker.referee.peers import compile_peers
from flopsmith.worker.referee.remote import Remote, Stage
from flopsmith.worker.referee.screening import Screening
from flopsmith.worker.referee.surveys import Surveys
from flopsmith.worker.refusal import Refused
from flopsmith.worker.stopwatch import Stopwatch
from flopsmith.worker.triton_api.caches import copy_launchers
from flopsmith.worker.triton_api.startup import set_precision
from flopsmith.worker.wire import Message, plain

TASK_FOLDER = "task"


class Session:
    def __init__(
        self,
        spawner: Spawner,
        turn: Turn,
        forerunner: Entrant | None,
        files: dict[str, str],
        start: str,
        card: Message,
        on_gpu: bool,
        seconds: float,
    ) -> None:
        """`seconds` is the starting kernel's time limit. What `forerunner` compiled is reused."""
        folder = Path(TASK_FOLDER).resolve()
        write_files(folder, files)
        task = read_folder(folder)
        set_precision(task.tf32)
        support = runner_files(files, task.original.module) if task.original else {}
        self._stage = Stage(spawner, "cuda" if on_gpu else "cpu", card, task.tf32, files=support)
        if task.original and not task.reference:
            original = OriginalRunner(self._stage, task.original.source, seconds, forerunner)
            task = replace(task, run_original=original.run)
        self._turn, self._seconds, self._files = turn, seconds, files
        self._peers: dict[str, Entrant] = {}
        self._surveys = Surveys(self._stage)
        self._start = Entrant(self._stage, start, seconds, forerunner)
        self._baseline = Baseline(task, folder / "task.py", self._stage.device, self._start)
        self._stopwatch = Stopwatch(card["cache_bytes"]) if on_gpu else None
        self._passed: dict[str, Entrant] = {}
        """Kernels that may be named as the best, with their runners still warm."""

    def open(self) -> Message:
        baseline = self._baseline
        compiling = compile_ahead(self._surveys, baseline, self._start, self._seconds)
        self._get_ready(self._start, compiling)
        failure = None

        def does_not_compile() -> bool:
            is_known = compiling[0].done() and self._stopwatch is None
            return (
                is_known and (compiling[0].result().get("failure") or {}).get("kind") == "compile"
            )

        try:
            baseline.examine_start(does_not_compile)
        except Refused as refusal:
            failure = refusal.as_message()
        survey = compiling[0].result()
        baseline.conduct.learn_from_survey(survey)
        return {
            "failure": failure,
            "survey": survey,
            "needs": asdict(baseline.needs) | {"tf32": baseline.task.tf32},
            "library_calls": baseline.task.library_calls,
            "has_reference": baseline.task.reference is not None,
            "bench": [{k: plain(v) for k, v in case.shape.items()} for case in baseline.benches],
        }

    def check(self, source: str, best: str | None, seconds: float) -> Message:
        candidate = self._entrant(source, seconds)
        compiling = compile_ahead(self._surveys, self._baseline, candidate, seconds)
        if best is not None and self._stopwatch and best not in self._passed:
            self._passed[best] = cold = self._entrant(best, self._seconds)
            compiling += compile_ahead(self._surveys, self._baseline, cold, self._seconds)
        self._turn.take("shared")
        rivals = {"start": self._start, **self._peers}
        if best is not None and self._stopwatch:
            rivals["best"] = self._passed.pop(best)
        while self._passed:
            self._passed.popitem()[1].discard()
        for rival in rivals.values():
            rival.allow(max(seconds, self._seconds))
        self._get_ready(candidate, compiling)
        hearing = Hearing(self._baseline, self._surveys, self._turn, candidate, seconds)
        outcome = hearing.hold(compiling[0], rivals, self._stopwatch)
        if (outcome["failure"] or {}).get("needs_install") and (lack := self.missing_compiler()):
            raise EnvironmentFault(lack)
        if "best" in rivals:
            self._passed[rivals["best"].source] = rivals["best"]
        if outcome["correct"] and self._stopwatch and source not in self._passed:
            self._passed[source] = candidate
        else:
            candidate.discard()
        return outcome

    def survey(self, sources: list[str], seconds: float) -> list[Message]:
        outlines = [self._baseline.outline(case) for case in self._baseline.benches]
        jobs = [self._surveys.start(each, outlines, self._workshop, seconds) for each in sources]
        return [job.result() for job in jobs]

    def time_quickly(self, sources: list[str]) -> list[Message]:
        results = self._screening.time(sources)
        return [results[source] for source in sources]

    def counters(self, source: str, kernel_names: list[str], seconds: float) -> Message:
        """What the vendor's profiler reads from the card, or a note on why it could not."""
        inputs = self._baseline.bench_inputs
        entrant = self._entrant(source, seconds)
        try:
            # On the CPU, so that only the profiled process holds the GPU.
            with Remote(replace(self._stage, device="cpu"), entrant.folder, 2 * seconds) as remote:
                for case, arguments in inputs.items():
                    remote.stage(case.key, arguments)
                job = {"keys": [case.key for case in inputs], "names": kernel_names}
                return dict(remote.ask("counters", source=source, seconds=seconds, **job))
        except Refused as refusal:
            return {"note": f"The hardware counters could not be read: {refusal.message}"}
        finally:
            entrant.discard()

    def compile_peers(self) -> str | None:
        """They run in every race from now on. Returns why they cannot, if so."""
        if self._baseline.task.reference is None:
            return "the original is Triton code, and there is no PyTorch to compile"
        try:
            self._peers = self._peers or compile_peers(
                self._stage, self._baseline, self._files, self._turn
            )
        except Refused as refusal:
            return refusal.message[:300]
        return None

    def missing_compiler(self) -> str | None:
        return missing_compiler(self._stage.card, on_gpu=self._stopwatch is not None)

    def ceilings(self) -> Message:
        assert self._stopwatch
        return measure_ceilings(self._stopwatch)

    def _get_ready(self, entrant: Entrant, compiling: list[Future[Message]]) -> None:
        """On a GPU, starts its runner and leaves the card to others until all is compiled."""
        if self._stopwatch:
            entrant.prepare()
            with self._turn.meanwhile("none"):
                wait(compiling)

    def _entrant(self, source: str, seconds: float) -> Entrant:
        return Entrant(self._stage, source, seconds, seed=self._start)

    @cached_property
    def _workshop(self) -> Path:
        """One compiler cache for all surveys and searches. No verdict reads from it."""
        folder = self._stage.new_folder()
        copy_launchers(self._start.folder, folder)
        return folder

    @cached_property
    def _screening(self) -> Screening:
        trials = [self._baseline.trial(case) for case in self._baseline.benches]
        return Screening(self._stage, self._workshop, trials)
