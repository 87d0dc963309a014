"""The judge as the rest of flopsmith sees it: source text in, verdicts out."""

from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel, ValidationError

from flopsmith.judge import speed as speeds
from flopsmith.judge.cards import Ceilings, datasheet_ceilings
from flopsmith.judge.cautions import precision_warnings, size_warnings
from flopsmith.judge.ceilings import cached_ceilings
from flopsmith.judge.evidence import Survey
from flopsmith.judge.fences import trespass
from flopsmith.judge.keyed_lock import KeyedLock
from flopsmith.judge.pool import Pool
from flopsmith.judge.profile import Profile, build_profile
from flopsmith.judge.referee import Disturbed
from flopsmith.judge.roofline import as_surveyed
from flopsmith.judge.setup import Setup, Work
from flopsmith.judge.sources import MAX_SOURCE_BYTES, TaskSources
from flopsmith.judge.task_sources import ORIGINAL
from flopsmith.judge.verdict import Accuracy, Failure, Language, Trial, Verdict
from flopsmith.sandbox.interface import Sandbox
from flopsmith.worker.errors import UsageError

DEFAULT_TIMEOUT = 120.0
_SCREEN_COMPILE_SECONDS = 20.0
_SCREEN_RUN_SECONDS = 25.0
_PEER_SECONDS = 900.0
_BAD_SPILLS = 32
_DIFFERS_FROM_ITSELF = (
    "\nThis file is its own reference, so two calls with the same inputs disagree. Look for "
    "programs that write to one place, a read out of bounds, or autotune configs that differ."
)
_FORGED = Failure(kind="rule", message="its process sent a reply that the judge did not write")


class WrongStart(UsageError):
    def __init__(self, task: str, failure: Failure) -> None:
        where = f", line {failure.line}" if failure.line else ""
        super().__init__(
            f"The starting kernel of {task} fails the judge ({failure.kind}{where}): "
            f"{failure.message}\nMend it or the reference: a run needs a correct start."
        )
        self.failure = failure


class _Hearing(BaseModel):
    """The referee's report on one candidate."""

    correct: bool | None
    failure: Failure | None
    survey: Survey = Survey()
    races: list[speeds.Race] = []
    accuracy: Accuracy | None = None
    language: Language = "triton"
    sanitized: bool = False
    unchecked: list[str] = []


class SandboxedJudge:
    """Making one finds the machine. The task is opened on first use, or by reading `setup`."""

    def __init__(
        self,
        task: TaskSources,
        sandbox: Sandbox,
        target: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self._pool = Pool(sandbox, task, target, timeout)
        self.task, self._timeout = self._pool.task, timeout
        self._asking = KeyedLock()
        self._setup: Setup | None = None
        self._hearings: dict[tuple[str, str | None], _Hearing] = {}
        self._surveys: dict[str, Survey] = {}
        self.versions = {name: self._pool.machine[name] for name in ("torch", "triton")}
        self.card, self.has_gpu = self._pool.card, self._pool.on_gpu

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the sandbox and forgets all verdicts. Further use starts a fresh one."""
        self._pool.stop()
        self._hearings.clear()

    @property
    def parallelism(self) -> int:
        return int(self._pool.machine["parallelism"])

    @property
    def setup(self) -> Setup:
        """Raises `UsageError` for a bad task, and `WrongStart` in particular."""
        with self._asking.on("setup"):
            self._setup = self._setup or self._set_up()
            return self._setup

    def _set_up(self) -> Setup:
        opening = self._pool.open()
        on_paper = opening.survey.failure
        # On a GPU the real calls decide. Without one, the compiler explains errors best.
        if on_paper and not self.has_gpu and (on_paper.kind == "compile" or not opening.failure):
            if on_paper.kind == "compile" and opening.needs["functions"]:
                on_paper.message += f"\nIf it is not meant for {self.card.target}, give --target."
            raise WrongStart(self.task.name, on_paper)
        if opening.failure:
            is_the_original = self.task.start == self.task.files.get(ORIGINAL)
            if is_the_original and not opening.has_reference and opening.failure.kind == "mismatch":
                opening.failure.message += _DIFFERS_FROM_ITSELF
            raise WrongStart(self.task.name, opening.failure)
        self._surveys[self.task.start] = self._harmless(opening.survey)
        work = Work.model_validate(opening.needs)
        return Setup(
            task=self.task.name,
            task_source=self.task.files["task.py"],
            start_source=self.task.start,
            bench=opening.bench,
            signature=opening.needs["signature"],
            tf32=opening.needs["tf32"],
            functions=list(dict.fromkeys(opening.needs["functions"])),
            library_calls=opening.library_calls,
            work=work if opening.has_reference else as_surveyed(work, opening.survey),
            card=self.card,
            ceilings=self._ceilings(),
            has_gpu=self.has_gpu,
            torch_version=self.versions["torch"],
            triton_version=self.versions["triton"],
        )

    def check(self, source: str, best: str | None = None) -> Verdict:
        best = None if best == self.setup.start_source else best
        return self._verdict(source, best, self._hear(source, best if self.has_gpu else None))

    def check_against_peers(self, source: str) -> Verdict:
        """On a GPU, `torch.compile` is timed in the same race. Compiling it takes a while."""
        if not self.setup.has_gpu:
            return self.check(source)
        lack = self._pool.ask("compile_peers", _PEER_SECONDS)
        verdict = self._verdict(source, None, self._ask_for_hearing(source, None))
        if lack:
            verdict.warnings.append(f"torch.compile failed, so only eager is a peer: {lack}")
        return verdict

    def _verdict(self, source: str, best: str | None, hearing: _Hearing) -> Verdict:
        setup = self.setup
        if hearing.failure:
            return Verdict.refusal(hearing.failure)
        if hearing.language != "native" and (failure := self._trespass(source)):
            return Verdict.refusal(failure)
        accuracy = hearing.accuracy if hearing.correct else None
        facts = hearing.model_dump(include={"correct", "language", "sanitized", "unchecked"})
        verdict = Verdict(**facts, accuracy=accuracy)
        verdict.warnings = [
            *self.task.notes,
            *precision_warnings(setup, source, hearing.survey),
            *size_warnings(setup),
        ]
        start = self.survey(setup.start_source)
        if self.has_gpu:
            return speeds.with_measured_speed(verdict, setup, hearing.races, start, hearing.survey)
        rival = self.survey(best) if best else None
        return speeds.with_estimated_speed(verdict, setup, hearing.survey, start, rival)

    def missing_compiler(self) -> str | None:
        """What is needed before CUDA or HIP can be built for the card, if anything is."""
        lack: str | None = self._pool.ask("missing_compiler", 0)
        return lack

    def survey(self, source: str) -> Survey:
        with self._asking.on("survey", source):
            return self._survey_all([source], self._timeout)[0]

    def profile(self, source: str, counters: bool = False) -> Profile | Failure:
        """`counters` also runs ncu or rocprofv3, which takes some seconds."""
        setup, survey = self.setup, self.survey(source)
        if survey.failure and not self.has_gpu:
            return survey.failure
        speed = readings = None
        if self.has_gpu:
            best = next((best for known, best in list(self._hearings) if known == source), None)
            verdict = self.check(source, best)
            if verdict.failure:
                return verdict.failure
            speed = verdict.speed
            if counters:
                names, seconds = sorted({each.name for each in survey.launches}), self._timeout
                job = {"source": source, "kernel_names": names, "seconds": seconds}
                readings = self._pool.ask("counters", 2 * seconds, **job)
        return build_profile(setup, self._harmless(survey), speed, readings)

    def survey_variants(self, sources: Sequence[str]) -> list[Survey]:
        return self._survey_all(sources, min(self._timeout, _SCREEN_COMPILE_SECONDS))

    def screen(self, sources: Sequence[str]) -> list[Trial]:
        start = self.survey(self.setup.start_source)
        surveys = self.survey_variants(sources)
        trials = [self._on_paper(each, start) for each in surveys]
        if not self.has_gpu:
            return trials
        places = [place for place, trial in enumerate(trials) if trial.dropped is None]
        seconds, fit = _SCREEN_RUN_SECONDS * len(places), [sources[each] for each in places]
        try:
            timed = self._pool.ask("time_quickly", seconds, sources=fit)
        except Disturbed:
            timed = [{"dropped": "a variant in its batch took the referee down"}] * len(places)
        for place, trial in zip(places, timed, strict=True):
            trials[place] = Trial.model_validate(trial)
        return trials

    def _on_paper(self, survey: Survey, start: Survey) -> Trial:
        if survey.failure:
            return Trial(dropped=survey.failure.message.partition("\n")[0])
        if doubt := speeds.unwritten_output(self.setup, survey, start):
            return Trial(dropped=doubt)
        spills, allowed = (max((e.spills for e in s.launches), default=0) for s in (survey, start))
        if spills > max(_BAD_SPILLS, allowed):
            return Trial(dropped=f"spills {spills} registers")
        time_us = speeds.estimated_us(self.setup, survey, start)
        if time_us is None and not self.has_gpu:
            return Trial(dropped=survey.gap or "it launches nothing")
        return Trial(time_us=time_us)

    def _hear(self, source: str, best: str | None) -> _Hearing:
        if failure := _unfit_source(source):
            return _Hearing(correct=False, failure=failure)
        # A translation is a new file, and only its hearing shows that it is one.
        if "cpp_extension" not in source and (failure := self._trespass(source)):
            return _Hearing(correct=False, failure=failure)
        with self._asking.on("check", source, best):
            if (hearing := self._hearings.get((source, best))) is None:
                self._hearings[source, best] = hearing = self._ask_for_hearing(source, best)
                if hearing.failure is None:
                    self._surveys[source] = hearing.survey = self._harmless(hearing.survey)
            return hearing

    def _trespass(self, source: str) -> Failure | None:
        # An answer to KernelBench has no callers but the benchmark, which names no argument.
        is_answer = self.task.origin is not None and self.task.origin.format == "kernelbench"
        problem = trespass(self.task.start, source, [] if is_answer else self.setup.functions)
        return Failure(kind="rule", message=problem) if problem else None

    def _ask_for_hearing(self, source: str, best: str | None) -> _Hearing:
        seconds = self._timeout
        try:
            answer = self._pool.ask("check", 4 * seconds, source=source, best=best, seconds=seconds)
            return _Hearing.model_validate(answer)
        except ValidationError:
            return _Hearing(correct=False, failure=_FORGED)
        except Disturbed as error:
            message = f"it took the judge's other processes down, twice: {str(error)[:300]}"
            return _Hearing(correct=False, failure=Failure(kind="runtime", message=message))

    def _survey_all(self, sources: Sequence[str], seconds: float) -> list[Survey]:
        found = {s: Survey(failure=f) for s in sources if (f := _unfit_source(s))}
        new = [s for s in dict.fromkeys(sources) if s not in found and s not in self._surveys]
        if new:
            try:
                answers = self._pool.ask("survey", seconds * len(new), sources=new, seconds=seconds)
            except Disturbed as error:
                answers = [{"failure": {"kind": "runtime", "message": str(error)}}] * len(new)
            found |= {source: _as_survey(each) for source, each in zip(new, answers, strict=True)}
            # A time-out may not repeat under another limit.
            self._surveys |= {
                source: survey
                for source, survey in found.items()
                if not (survey.failure and survey.failure.kind == "timeout")
            }
        return [found.get(source) or self._surveys[source] for source in sources]

    def _harmless(self, survey: Survey) -> Survey:
        """A kernel that has run on the GPU is not refuted by a failure on paper."""
        return Survey(gap=survey.failure.message) if survey.failure else survey

    def _ceilings(self) -> Ceilings:
        if not self.has_gpu:
            return datasheet_ceilings(self.card)
        return cached_ceilings(
            self.card,
            self.versions["torch"],
            lambda: Ceilings(**self._pool.ask("ceilings", 0), measured=True),
        )


def _unfit_source(source: str) -> Failure | None:
    try:
        size = len(source.encode())
    except UnicodeEncodeError as error:
        return Failure(kind="syntax", message=f"the source is not valid Unicode: {error.reason}")
    if size > MAX_SOURCE_BYTES:
        limit = MAX_SOURCE_BYTES // 1024
        return Failure(
            kind="rule", message=f"the source is {size // 1024} KB; the limit is {limit}"
        )
    return None


def _as_survey(answer: object) -> Survey:
    try:
        return Survey.model_validate(answer)
    except ValidationError:
        return Survey(failure=_FORGED)
