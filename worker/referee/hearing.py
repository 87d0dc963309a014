"""One candidate's way through the judge: compiled, examined and, on a GPU, timed."""

import json
from concurrent.futures import Future
from dataclasses import asdict

from flopsmith.protocol.measurements import Measurement, device_times, speedup, total
from flopsmith.worker.process.turn import Turn
from flopsmith.worker.referee.baseline import Baseline
from flopsmith.worker.referee.entrant import Entrant
from flopsmith.worker.referee.examination import Examination
from flopsmith.worker.referee.lanes import RivalFailed
from flopsmith.worker.referee.race import Race
from flopsmith.worker.referee.remote import well_formed
from flopsmith.worker.referee.surveys import Surveys
from flopsmith.worker.refusal import NotBuildable, NotRunnable, Refused
from flopsmith.worker.stopwatch import Stopwatch
from flopsmith.worker.wire import Message

_SANITIZER_SECONDS = 90
_NO_TRACE = (
    "its timed calls left no GPU trace: it switched the trace off, or other work had filled the "
    "card's memory"
)
_ONLY_ON_A_GPU = (
    "With no GPU: the values at the BENCH shapes, races between programs, the rounding of the "
    "card's own instructions, and every autotune config at every shape."
)


def compile_ahead(
    surveys: Surveys, baseline: Baseline, entrant: Entrant, seconds: float
) -> list[Future[Message]]:
    """The first job is the survey at the BENCH shapes. On a GPU, others compile for the rest."""
    outlines = [baseline.outline(case) for case in baseline.benches]
    jobs = [surveys.start(entrant.source, outlines, entrant.folder, seconds)]
    if baseline.device == "cuda":
        small = [[baseline.outline(case)] for case in (*baseline.checks, *baseline.hidden)]
        for case in baseline.example_calls:
            if (outline := [baseline.outline(case)]) not in small:
                small.append(outline)
        jobs += [
            surveys.start(entrant.source, each, entrant.folder, seconds, False) for each in small
        ]
    return jobs


class Hearing:
    def __init__(
        self, baseline: Baseline, surveys: Surveys, turn: Turn, candidate: Entrant, seconds: float
    ) -> None:
        self._baseline, self._surveys, self._turn = baseline, surveys, turn
        self._candidate, self._seconds = candidate, seconds
        self._examination = Examination(baseline, candidate)
        self._unchecked = list(baseline.unchecked)
        self._sanitized = False

    def hold(
        self, surveying: Future[Message], rivals: dict[str, Entrant], stopwatch: Stopwatch | None
    ) -> Message:
        outcome: Message = {"correct": True, "failure": None, "races": []}
        try:
            if stopwatch:
                outcome["races"] = self._on_gpu(surveying.result(), rivals, stopwatch)
            else:
                outcome["correct"] = self._without_gpu(surveying)
        except Refused as refusal:
            outcome |= {"correct": False, "failure": refusal.as_message()}
            outcome["failure"]["needs_install"] = isinstance(refusal, NotBuildable)
        examination = self._examination
        return outcome | {
            "survey": surveying.result(),
            "language": self._language(surveying.result()),
            "sanitized": self._sanitized,
            "accuracy": {**asdict(examination.error), "calls": examination.calls},
            "unchecked": [*self._unchecked, *examination.unchecked],
        }

    def _on_gpu(
        self, survey: Message, rivals: dict[str, Entrant], stopwatch: Stopwatch
    ) -> list[Message]:
        # The real calls decide, but time that is spent is not granted again.
        _raise_failure(survey, only="timeout")
        self._examination.run()
        if any(seen["native"] for seen in self._examination.seen.values()):
            self._sanitize()
        races, held = [], []
        self._turn.take("alone")
        for case in self._baseline.benches:
            trial, seen = self._baseline.trial(case), self._examination.seen[case]
            held.append(Race(trial, self._candidate, rivals, stopwatch, seen))
            try:
                races.append(held[-1].run())
            except Refused as refusal:
                raise refusal.during(f"At {case}, while it was timed") from None
            if not races[-1]["checked"]:
                self._unchecked.append(
                    f"The timed calls at {case}: the starting kernel too is wrong on shuffled "
                    'inputs. Mark inputs that have structure as "fixed" in DOMAIN.'
                )
            if races[-1]["laps"]["start"][0]["kernels"] is None:
                self._unchecked.append("Work on other streams: PyTorch gave no GPU trace.")
            elif any(lap["kernels"] is None for lap in races[-1]["laps"]["candidate"]):
                raise Refused("rule", _NO_TRACE)
        if _may_win(races):
            for race, outcome in zip(held, races, strict=True):
                outcome["stress"] = self._stress(race)
        return json.loads(json.dumps(races, default=asdict))  # type: ignore[no-any-return]

    def _stress(self, race: Race) -> dict[str, dict[str, Measurement]]:
        try:
            return race.stress()
        except RivalFailed:
            race.rivals["start"].reset()
            self._candidate.reset()
            self._unchecked.append(
                f"Speed on larger data at {race.trial.case}: the starting kernel fails there."
            )
            return {}
        except Refused as refusal:
            raise refusal.during(f"At {race.trial.case}, timed on larger data") from None

    def _sanitize(self) -> None:
        """Triton's compiler places its own barriers and shared memory. Native code has to."""
        baseline, remote = self._baseline, self._candidate.remote
        cases = [*baseline.checks, *baseline.hidden]
        for case in cases:
            remote.stage(case.key, baseline.trial(case).arguments)
        job = {"source": self._candidate.source, "keys": [case.key for case in cases]}
        remote.extend(2 * _SANITIZER_SECONDS)
        report = remote.ask("sanitize", seconds=_SANITIZER_SECONDS, **job)
        with well_formed():
            if report["errors"]:
                line = report["line"] and int(report["line"])
                raise Refused("runtime", f"compute-sanitizer: {report['errors']}", line)
            self._sanitized = bool(report["ran"])
            if report["note"]:
                self._unchecked.append(str(report["note"]))

    def _language(self, survey: Message) -> str:
        calls = self._examination.seen.values()
        if not (survey.get("native") or any(seen["native"] for seen in calls)):
            return "triton"
        return "mixed" if any(seen["launches"] for seen in calls) else "native"

    def _without_gpu(self, surveying: Future[Message]) -> bool | None:
        """None for a kernel that compiles but that cannot be run here."""
        self._unchecked.append(_ONLY_ON_A_GPU)
        correct: bool | None = True
        try:
            self._examination.run()
        except Refused as refusal:
            # The compiler explains an error better than the interpreter does.
            _raise_failure(surveying.result(), only="compile")
            if not isinstance(refusal, NotRunnable):
                raise
            self._require_compiles_where_it_stopped()
            self._unchecked = [f"Every value, until it runs on a GPU. {refusal.message}"]
            correct = None
        _raise_failure(surveying.result())
        self._baseline.conduct.enforce_on_survey(surveying.result(), self._examination.on_constants)
        return correct

    def _require_compiles_where_it_stopped(self) -> None:
        case, candidate = self._examination.case, self._candidate
        assert case
        outline = [self._baseline.outline(case)]
        job = self._surveys.start(candidate.source, outline, candidate.folder, self._seconds, False)
        _raise_failure(job.result(), where=f"At {case}")


def _may_win(races: list[Message]) -> bool:
    times = [device_times(race["measurements"]) for race in races]
    mine, start = (total([time[name] for time in times]) for name in ("candidate", "start"))
    return speedup(mine, over=start).low > 1


def _raise_failure(survey: Message, only: str | None = None, where: str | None = None) -> None:
    failure = survey.get("failure")
    if failure and only in (None, failure["kind"]):
        refusal = Refused(failure["kind"], failure["message"], failure.get("line"))
        if where is None and failure["kind"] == "runtime":
            where = "At a BENCH shape"
        raise refusal.during(where) if where else refusal
