"""The judge's answers, kept in the run folder so that a resumed run repeats none."""

import hashlib
import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from pydantic import BaseModel, RootModel

from flopsmith.judge.interface import KeyedLock, TaskJudge
from flopsmith.judge.verdict import Ratio, Speed, Verdict
from flopsmith.profiler.profile import Profile
from flopsmith.profiler.roofline import Setup
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.failures import Failure
from flopsmith.protocol.launches import DryRun
from flopsmith.protocol.referee import DEFAULT_TIMEOUT, QuickTime
from flopsmith.report.result import RunDevice
from flopsmith.store.events import traced
from flopsmith.store.run_folder import JOURNAL, LockedFolder, Stored

Key = list[str | None]
_ProfileOrFailure = RootModel[Profile | Failure]
_NOT_NATIVE = Failure.of(
    "not_native", "a translation does all its work in native code, and this launches Triton"
)


class Journal:
    """Answers by their question. Those from another card, torch or Triton are not reused."""

    def __init__(
        self, folder: LockedFolder, device: RunDevice, timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        self._folder, self._device, self._timeout = folder, device, timeout
        self._asking = KeyedLock()
        self.terms = f"{device.model_dump_json()} within {timeout:g} s"
        """What its answers depend on."""

    def once(self, what: str, key: Key, kind: type[Stored], work: Callable[[], Stored]) -> Stored:
        """The stored answer, or else that of `work`, which is stored."""
        # A time-out is an answer only under the limit that it ran into.
        under_limit = [*key, f"within {self._timeout:g} s"]
        with self._asking.on(self._name(what, key)):  # Two branches may ask the same.
            answer = self.recall(what, key, kind) or self.recall(what, under_limit, kind)
            if answer is None:
                answer = work()
                name = self._name(what, under_limit if _timed_out(answer) else key)
                self._folder.store(name, answer)
        return answer

    def recall(self, what: str, key: Key, kind: type[Stored]) -> Stored | None:
        with suppress(UsageError):  # A damaged answer can be had again.
            return self._folder.load(self._name(what, key), kind)
        return None

    def _name(self, what: str, key: Key) -> str:
        on = self._device
        identity = json.dumps([*key, on.name, on.target, on.present, on.torch, on.triton])
        return f"{JOURNAL}/{what}-{hashlib.sha256(identity.encode()).hexdigest()[:20]}.json"


@dataclass(frozen=True)
class JournalledJudge:
    """The `Judge` that a run's nodes and agents ask. It asks the real one only what is new."""

    journal: Journal
    judge: TaskJudge
    reads_counters: bool
    best: str | None = None
    native_only: bool = False

    def against(self, best: str) -> "JournalledJudge":
        """Times every kernel against `best` too, so that one verdict serves agent and graph."""
        return replace(self, best=best)

    def for_translations_of(self, triton: str) -> "JournalledJudge":
        """Times every kernel against `triton`, and refuses one that is not CUDA or HIP."""
        return replace(self, best=triton, native_only=True)

    @property
    def setup(self) -> Setup:
        return self.judge.setup

    @property
    def parallelism(self) -> int:
        return self.judge.parallelism

    def check(self, source: str, best: str | None = None, thorough: bool = False) -> Verdict:
        """Unless `thorough`, a rewrite that cannot become the best gets only the plain calls."""
        best = best or self.best
        rival = None if best in (source, self.setup.start_source) else best
        thorough = thorough or self.native_only or source == self.setup.start_source
        key, ask = [source, rival], partial(self.judge.check, source, rival)
        verdict = self._once("check", key, Verdict, partial(ask, thorough))
        if "plain_calls_only" in verdict.codes:
            if thorough:
                self._once("check", [*key, "thorough"], Verdict, partial(ask, True))
            verdict = self.journal.recall("check", [*key, "thorough"], Verdict) or verdict
        if self.native_only and verdict.failure is None and verdict.language != "native":
            return Verdict.refusal(_NOT_NATIVE)
        if verdict.speed and source == best:  # The best kernel over again is no gain.
            level = {"over_best": Ratio(speedup=1)}
            workloads = [at.model_copy(update=level) for at in verdict.speed.workloads]
            speed = verdict.speed.model_copy(update={**level, "workloads": workloads})
            return verdict.model_copy(update={"speed": speed})
        return verdict

    def confirm(self, source: str) -> Verdict:
        """A second verdict: from new processes, with new seeds and new hidden shapes."""

        def afresh() -> Verdict:
            self.judge.restart()
            return self.judge.check(source, self.best)

        return self._once("confirm", [source, self.best], Verdict, afresh)

    def confirm_against_peers(
        self, source: str, patience: float, say: Callable[[str], None]
    ) -> Verdict:
        """As `confirm`, with `torch.compile`. Only a wait for all its settings repeats one."""
        afresh = partial(self.judge.check_against_peers, source, patience, say)
        if patience == math.inf:
            return self._once("confirm", [source, None, "full"], Verdict, afresh)
        full = self.journal.recall("confirm", [source, None, "full"], Verdict)
        return full or self._once("confirm", [source, None], Verdict, afresh)

    def compiled_so_far(self) -> Speed | None:
        """The start against `torch.compile`, as this process or an earlier one has timed it."""
        if speed := self.judge.compiled_so_far():
            self.journal.once("compiled", [], Speed, lambda: speed)
        if known := speed or self.journal.recall("compiled", [], Speed):
            return known
        waited_for = self.journal.recall("compiled-start", [self.setup.start_source], Verdict)
        return waited_for.speed if waited_for else None

    def compiled_now(self, say: Callable[[str], None]) -> Speed | None:
        """As `compiled_so_far`, after a wait for the default setting if none has been timed."""
        start = self.setup.start_source

        def timed() -> Verdict:
            verdict = self.judge.check_against_peers(start, 0, say, tuned=False)
            self.judge.restart()  # The winner is to meet them in processes that judged no attempt.
            return verdict

        return self.compiled_so_far() or self._once("compiled-start", [start], Verdict, timed).speed

    def profile(self, source: str, may_read_counters: bool = True) -> Profile | Failure:
        """Reads the GPU's counters, which takes seconds, only if nothing else explains the time."""

        def profile() -> _ProfileOrFailure:
            found = self.judge.profile(source)
            is_unexplained = isinstance(found, Profile) and not (found.findings or found.at_floor)
            if is_unexplained and self.reads_counters and may_read_counters and self.judge.has_gpu:
                found = self.judge.profile(source, counters=True)
            return _ProfileOrFailure(found)

        return self._once("profile", [source], _ProfileOrFailure, profile).root

    def dry_run(self, source: str) -> DryRun:
        return self.judge.dry_run(source)

    def dry_run_variants(self, sources: Sequence[str], at: int | None = None) -> list[DryRun]:
        return self.judge.dry_run_variants(sources, at)

    def time_quickly(self, sources: Sequence[str], at: int | None = None) -> list[QuickTime]:
        inputs = {"variants": len(sources)}
        return traced("sandbox.screen", inputs, lambda: self.judge.time_quickly(sources, at))

    def _once(self, what: str, key: Key, kind: type[Stored], work: Callable[[], Stored]) -> Stored:
        in_a_span = partial(traced, f"sandbox.{what}", {"kernel": key[0]}, work)
        return self.journal.once(what, key, kind, in_a_span)


def _timed_out(answer: BaseModel) -> bool:
    found = answer.failure if isinstance(answer, Verdict) else getattr(answer, "root", None)
    return isinstance(found, Failure) and found.kind == "timeout"
