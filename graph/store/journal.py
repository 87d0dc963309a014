"""A judge whose answers are kept in the run folder, so that a resumed run repeats none."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

from pydantic import BaseModel, RootModel

from flopsmith.graph.store.folder import JOURNAL, RunFolder
from flopsmith.graph.tracing import traced
from flopsmith.judge.client import DEFAULT_TIMEOUT, SandboxedJudge
from flopsmith.judge.evidence import Survey
from flopsmith.judge.keyed_lock import KeyedLock
from flopsmith.judge.profile import Profile
from flopsmith.judge.setup import Setup
from flopsmith.judge.verdict import Failure, Ratio, Trial, Verdict
from flopsmith.worker.errors import UsageError

_Answer = TypeVar("_Answer", bound=BaseModel)
_ProfileOrFailure = RootModel[Profile | Failure]
_NOT_NATIVE = Failure(
    kind="rule", message="a translation does all its work in native code, and this launches Triton"
)


@dataclass(frozen=True)
class JournalledJudge:
    folder: RunFolder
    judge: SandboxedJudge
    reads_counters: bool
    timeout: float = DEFAULT_TIMEOUT
    best: str | None = None
    native_only: bool = False
    _asking: KeyedLock = field(default_factory=KeyedLock)

    def against(self, best: str) -> "JournalledJudge":
        """Times every kernel against `best` too, so that one verdict serves agent and graph."""
        return replace(self, best=best)

    def for_translations_of(self, triton: str) -> "JournalledJudge":
        return replace(self, best=triton, native_only=True)

    @property
    def setup(self) -> Setup:
        return self.judge.setup

    @property
    def parallelism(self) -> int:
        return self.judge.parallelism

    def check(self, source: str, best: str | None = None) -> Verdict:
        best = best or self.best
        rival = None if best in (source, self.setup.start_source) else best
        verdict = self._in_sandbox(
            "check", [source, rival], Verdict, lambda: self.judge.check(source, rival)
        )
        if self.native_only and verdict.failure is None and verdict.language != "native":
            return Verdict.refusal(_NOT_NATIVE)
        if verdict.speed and source == best:  # The best kernel over again is no gain.
            speed = verdict.speed.model_copy(update={"over_best": Ratio(speedup=1)})
            return verdict.model_copy(update={"speed": speed})
        return verdict

    def confirm(self, source: str) -> Verdict:
        """In new processes, with new seeds and new hidden shapes."""

        def afresh() -> Verdict:
            self.judge.close()
            return self.judge.check(source, self.best)

        return self._in_sandbox("confirm", [source, self.best], Verdict, afresh)

    def profile(self, source: str) -> Profile | Failure:
        def profile() -> _ProfileOrFailure:
            return _ProfileOrFailure(self.judge.profile(source, self.reads_counters))

        return self._in_sandbox("profile", [source], _ProfileOrFailure, profile).root

    def survey(self, source: str) -> Survey:
        return self.judge.survey(source)

    def survey_variants(self, sources: Sequence[str]) -> list[Survey]:
        return self.judge.survey_variants(sources)

    def screen(self, sources: Sequence[str]) -> list[Trial]:
        inputs = {"variants": len(sources)}
        return traced("sandbox.screen", inputs, lambda: self.judge.screen(sources))

    def once(
        self, what: str, key: list[str | None], kind: type[_Answer], work: Callable[[], _Answer]
    ) -> _Answer:
        """A time-out is an answer only under the limit that it ran into."""
        under_limit = [*key, f"within {self.timeout:g} s"]
        with self._asking.on(self._name(what, key)):  # Two branches may ask the same.
            answer = self.recall(what, key, kind) or self.recall(what, under_limit, kind)
            if answer is None:
                answer = work()
                name = self._name(what, under_limit if _timed_out(answer) else key)
                self.folder.store(name, answer)
        return answer

    def recall(self, what: str, key: list[str | None], kind: type[_Answer]) -> _Answer | None:
        with suppress(UsageError):  # A damaged answer can be had again.
            return self.folder.load(self._name(what, key), kind)
        return None

    def _name(self, what: str, key: list[str | None]) -> str:
        """Answers from another card, torch or Triton are not reused."""
        card, versions = self.judge.card, self.judge.versions
        machine = [card.name, card.target, self.judge.has_gpu]
        identity = json.dumps([*key, *machine, versions["torch"], versions["triton"]])
        return f"{JOURNAL}/{what}-{hashlib.sha256(identity.encode()).hexdigest()[:20]}.json"

    def _in_sandbox(
        self, what: str, key: list[str | None], kind: type[_Answer], work: Callable[[], _Answer]
    ) -> _Answer:
        inputs = {"kernel": key[0]}
        return self.once(what, key, kind, lambda: traced(f"sandbox.{what}", inputs, work))


def _timed_out(answer: BaseModel) -> bool:
    found = answer.failure if isinstance(answer, Verdict) else getattr(answer, "root", None)
    return isinstance(found, Failure) and found.kind == "timeout"
