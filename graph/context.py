"""A run in progress: what its nodes need but a checkpoint cannot hold."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass

from flopsmith.agents.access.reply import Reply
from flopsmith.agents.attempt import Agent, Attempt
from flopsmith.agents.models import default_base_url
from flopsmith.formats.registry import built_in_tasks, read_task
from flopsmith.graph.budget import Budget
from flopsmith.graph.cast import Cast, involves_model_code
from flopsmith.graph.trust import is_default_url, needs_receipts, note_choices
from flopsmith.judge.client import SandboxedJudge
from flopsmith.judge.verdict import Verdict
from flopsmith.profiler.profile import Profile
from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.report.result import Device
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.sandbox.interface import Isolation
from flopsmith.store.events import Events
from flopsmith.store.folder import ATTEMPTS, BEST, REPLIES, RunFolder, damaged
from flopsmith.store.journal import JournalledJudge
from flopsmith.store.replies import Recording
from flopsmith.store.settings import Settings, storable_url
from flopsmith.tuner.tune import Effort, Tuning, replaces


@dataclass(frozen=True)
class Kernel:
    """An attempt's kernel, or as number 0 the starting one, tuned if that has paid."""

    id: int
    source: str
    verdict: Verdict
    tuning: str | None = None
    """What a search that was no part of an attempt changed in it."""


def require_machine(settings: Settings) -> None:
    """Raises for a sandbox, Python or target that cannot be had."""
    sandbox, any_task = choose_sandbox(settings.sandbox, settings.python), built_in_tasks()[0]
    SandboxedJudge.alone(read_task(any_task), sandbox, settings.target, settings.timeout).close()


class Run:
    def __init__(self, cast: Cast, folder: RunFolder) -> None:
        self.cast, self.settings, self.folder = cast, cast.settings, folder
        self.manifest = folder.manifest
        self.events = Events(folder)
        self.budget = Budget(self.settings, self.events, self.manifest.seconds)
        self._lock = threading.Lock()
        self._attempts = {each.id: each for each in folder.load_all(ATTEMPTS, Attempt)}
        sandbox = choose_sandbox(self.settings.sandbox, self.settings.python)
        is_own = folder.provenance.is_own and not involves_model_code(cast.name, folder.path)
        if not (sandbox.isolation.admits_model_code or is_own):
            raise EnvironmentFault(
                "This machine allows neither namespaces nor Landlock, so code from a model or "
                "from someone else's folder would run with all your rights. Pass --sandbox "
                "docker, or accept that with --sandbox process."
            )
        judge = SandboxedJudge.alone(
            self.manifest.task, sandbox, self.settings.target, self.settings.timeout
        )
        # Counters take seconds to read, and only a model that is still to answer can use them.
        reads_counters = not (cast.is_builtin or cast.replayed)
        self.judge = JournalledJudge(folder, judge, reads_counters, self.settings.timeout)
        self.device = Device.of(judge)
        try:
            self._begin(sandbox.isolation)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.judge.judge.close()

    def all_attempts(self) -> list[Attempt]:
        with self._lock:
            return [self._attempts[number] for number in sorted(self._attempts)]

    def attempts(
        self, before_round: int | None = None, agent: Agent = "optimizer"
    ) -> list[Attempt]:
        every = [each for each in self.all_attempts() if each.agent == agent]
        return [each for each in every if before_round is None or each.round < before_round]

    def attempt(self, number: int) -> Attempt:
        if number not in self._attempts:
            raise damaged(self.folder.path / _attempt_name(number), "it is missing")
        return self._attempts[number]

    def record(self, attempt: Attempt) -> None:
        self.folder.store(_attempt_name(attempt.id), attempt)
        with self._lock:
            self._attempts[attempt.id] = attempt

    def start(self) -> Kernel:
        """As it was given. Every speedup is over this one."""
        return Kernel(0, self.manifest.task.start, self.judge.check(self.manifest.task.start))

    def kernel(self, number: int) -> Kernel:
        if number == 0:
            return self._tuned_start() or self.start()
        attempt = self.attempt(number)
        assert attempt.file
        return Kernel(number, self.folder.read(attempt.file), attempt.verdict)

    def best(self, before_round: int | None = None) -> Kernel:
        promoted = (each.id for each in self.attempts(before_round) if each.promoted)
        return self.kernel(max(promoted, default=0))

    def triton_winner(self) -> str:
        """What the translator works from. Only final once the optimizer's winner is confirmed."""
        return self.folder.read(BEST)

    def promote(self, round_: int) -> Attempt | None:
        """Makes the round's fastest kernel the best, if its gain clears the noise and is news."""
        siblings = [each for each in self.attempts() if each.round == round_]
        winners = [each for each in siblings if each.verdict.beats_best]
        winner = max(winners, key=lambda each: each.verdict.gain, default=None)
        for each in siblings:
            if each.promoted != (each is winner):
                self.record(each.model_copy(update={"promoted": each is winner}))
        return winner if winner and not winner.promoted else None

    def profile(self, kernel: Kernel) -> Profile | None:
        if not kernel.verdict.correct:
            return None
        # The first prompt does not wait for counters, and only the best kernel is built on.
        profile = self.judge.profile(kernel.source, kernel.id != 0 and kernel.verdict.beats_best)
        if not isinstance(profile, Profile):
            return None
        search = self.last_search(kernel.source)
        if search and sum(e.basis == "measured" and not e.dropped for e in search.trials) > 1:
            # A search begins with large tiles, and its times outrank the estimate.
            profile.findings = [e for e in profile.findings if e.bottleneck != "small_tiles"]
        return profile

    def earlier_search(self, source: str, effort: Effort) -> Tuning | None:
        return self.judge.recall("tune", self.search_key(source, effort), Tuning)

    def last_search(self, source: str) -> Tuning | None:
        """One that began with this kernel, or else the one that ended in it."""
        return (
            self.earlier_search(source, "thorough")
            or self.earlier_search(source, "brief")
            or self.judge.recall("origin", [source], Tuning)
        )

    def search_key(self, source: str, effort: Effort) -> list[str | None]:
        """Rounds are built on a brief search, so only a thorough one is redone at a new effort."""
        return [source, effort, *([self.settings.effort] if effort == "thorough" else [])]

    def _tuned_start(self) -> Kernel | None:
        start = self.manifest.task.start
        tuning = self.earlier_search(start, "brief")
        if tuning is None or tuning.source is None:
            return None
        tuned = Kernel(0, tuning.source, self.judge.check(tuning.source), tuning.summary)
        return tuned if replaces(tuned.verdict, start) else None

    def _begin(self, isolation: Isolation) -> None:
        # Only now are new settings known to work, so a mistyped flag does not stay with the run.
        note_choices(self.folder.provenance.receipts, self.cast.stored(), self.cast.unchosen)
        self.folder.amend(settings=self.cast.stored())
        self.folder.sweep()
        self.events.send(
            "started",
            task=self.manifest.task.name,
            model=self.cast.name,
            device=str(self.device),
            sandbox=str(isolation),
            gaps=list(isolation.gaps),
            attempts=len(self._attempts),
        )
        for text in self._cautions():
            self.events.send("notice", text=text)
        recordings = self.folder.load_all(REPLIES, Recording)
        replies = (each for recording in recordings for each in recording.replies)
        self.budget.charge(*((each.model, Reply(each.message)) for each in replies))

    def _cautions(self) -> Iterator[str]:
        url, calls_model = self.settings.base_url, self.cast.optimizer or self.cast.evaluator
        if url and calls_model and default_base_url() and not is_default_url(url):
            yield (
                f"Your key goes to this run's --base-url, {storable_url(url)}, and not to "
                "OPENAI_BASE_URL. Give --base-url to change that."
            )
        if (fault := self.folder.provenance.receipts.fault) and needs_receipts(self.cast.stored()):
            yield (
                f"{fault}, so a resume will ask you to confirm this run's settings. "
                "Set XDG_STATE_HOME to a folder that you can write."
            )


def _attempt_name(number: int) -> str:
    return f"{ATTEMPTS}/{number:03}.json"
