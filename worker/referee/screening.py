"""Quick times on the GPU for the variants in a parameter search. None of them is a verdict."""

import secrets
import statistics
from pathlib import Path

from flopsmith.worker.referee.remote import Remote, Stage, well_formed
from flopsmith.worker.referee.trial import Trial
from flopsmith.worker.refusal import Refused
from flopsmith.worker.timed_calls import SAMPLES_A_LAP
from flopsmith.worker.wire import Message

_CONTENDER_RATIO = 1.25
_CONTENDER_ROUNDS = 9
_SECONDS_A_VARIANT = 20


class Screening:
    """All variants share one runner, which a variant that fails takes down with it."""

    def __init__(self, stage: Stage, folder: Path, trials: list[Trial]) -> None:
        self._stage, self._folder, self._trials = stage, folder, trials
        self._seed = secrets.randbits(62)
        self._expected = [each.expected.sampled(self._seed, SAMPLES_A_LAP) for each in trials]
        self._remote: Remote | None = None
        self._loaded: dict[str, int] = {}
        self._taken: Trial | None = None
        self._layout = 0

    def time(self, sources: list[str]) -> dict[str, Message]:
        """For each source, its `time_us` or why it was `dropped`."""
        self._layout += 1
        results = {source: self._first_look(source) for source in dict.fromkeys(sources)}
        times = {source: each["time_us"] for source, each in results.items() if "time_us" in each}
        limit = _CONTENDER_RATIO * min(times.values(), default=0)
        contenders = [source for source, time_us in times.items() if time_us <= limit]
        try:
            results |= self._interleaved(contenders)
            if self._remote and self._remote.alive:
                self._remote.ask("give_back")
        except Refused:
            self.stop()  # The first look stands.
        return results

    def stop(self) -> None:
        if self._remote:
            self._remote.stop()

    def _first_look(self, source: str) -> Message:
        try:
            total = 0.0
            for trial, expected in zip(self._trials, self._expected, strict=True):
                remote = self._runner(trial)
                total += min(self._laps(remote, [source] * 3)[1:])
                expected.judge(remote.read(remote.ask("inspect", seed=self._seed, keep=False)))
        except Refused as refusal:
            if refusal.kind != "mismatch":
                self.stop()
            wrong = refusal.kind == "mismatch"
            return {"dropped": "wrong output" if wrong else refusal.message.partition("\n")[0]}
        return {"time_us": total}

    def _interleaved(self, sources: list[str]) -> dict[str, Message]:
        totals = dict.fromkeys(sources, 0.0)
        for trial in self._trials if sources else []:
            times = self._laps(self._runner(trial), sources * _CONTENDER_ROUNDS)
            for position, source in enumerate(sources):
                totals[source] += statistics.median(times[position :: len(sources)])
        return {source: {"time_us": total} for source, total in totals.items()}

    def _runner(self, trial: Trial) -> Remote:
        if self._remote is None or not self._remote.alive:
            self._remote, self._loaded = Remote(self._stage, self._folder, _SECONDS_A_VARIANT), {}
            self._taken = None
            self._remote.prepare()
        self._remote.allow(_SECONDS_A_VARIANT)
        if self._taken is not trial:
            self._remote.stage(trial.case.key, trial.arguments)
            self._remote.ask("take_inputs", key=trial.case.key, mutated=trial.expected.mutated)
            self._taken = trial
        return self._remote

    def _laps(self, remote: Remote, sources: list[str]) -> list[float]:
        remote.ask("start_laps", traced=False)
        with remote.awake():
            for source in sources:
                remote.allow(_SECONDS_A_VARIANT)
                if source not in self._loaded:
                    self._loaded[source] = remote.ask("load", source=source)
                remote.ask("lap", recipe=[], layout=self._layout, kernel=self._loaded[source])
        with well_formed():
            return [float(lap["us"]) for lap in remote.ask("stop_laps")]
