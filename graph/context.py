"""A run in progress: what its nodes need but a checkpoint cannot hold."""

import difflib
import threading
import time
from dataclasses import dataclass
from typing import Any

from flopsmith.agents.attempt import Attempt
from flopsmith.agents.models import Model
from flopsmith.graph.cast import Cast
from flopsmith.graph.events import Events
from flopsmith.graph.store import folder as names
from flopsmith.graph.store.folder import RunFolder
from flopsmith.graph.store.journal import JournalledJudge
from flopsmith.graph.store.replies import RecordedModel, Recording, Role, recording_name
from flopsmith.judge.client import SandboxedJudge
from flopsmith.judge.profile import Profile
from flopsmith.judge.verdict import Verdict
from flopsmith.report.result import Best, Device, Result, Spend
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.worker.errors import EnvironmentFault


@dataclass(frozen=True)
class Kernel:
    """An attempt's kernel, or as number 0 the starting one."""

    id: int
    source: str
    verdict: Verdict


class Run:
    def __init__(self, cast: Cast, folder: RunFolder) -> None:
        self.cast, self.settings, self.folder = cast, cast.settings, folder
        self.manifest = folder.manifest
        self.events = Events(folder)
        self._lock = threading.Lock()
        self._clock = time.monotonic()
        self._attempts = {each.id: each for each in folder.load_all(names.ATTEMPTS, Attempt)}
        self.spend = Spend()
        for recording in folder.load_all(names.REPLIES, Recording):
            self.spend = self.spend.plus(recording.spend)
        sandbox = choose_sandbox(self.settings.sandbox, self.settings.python)
        if not (cast.is_builtin or sandbox.isolation.admits_model_code):
            raise EnvironmentFault(
                "This machine allows neither namespaces nor Landlock, so code from a model would "
                "run with all your rights. Pass --sandbox docker, or accept that with "
                "--sandbox process."
            )
        judge = SandboxedJudge(
            self.manifest.task, sandbox, self.settings.target, self.settings.timeout
        )
        self.judge = JournalledJudge(folder, judge, reads_counters=not cast.is_builtin)
        self.device = Device.of(judge)
        self.events.send(
            "started",
            task=self.manifest.task.name,
            model=cast.name,
            device=str(self.device),
            sandbox=str(sandbox.isolation),
            gaps=list(sandbox.isolation.gaps),
        )

    def close(self) -> None:
        self.judge.judge.close()

    def attempts(self, before_round: int | None = None) -> list[Attempt]:
        with self._lock:
            every = [self._attempts[number] for number in sorted(self._attempts)]
        return [each for each in every if before_round is None or each.round < before_round]

    def attempt(self, number: int) -> Attempt:
        return self._attempts[number]

    def record(self, attempt: Attempt) -> None:
        self.folder.store(f"{names.ATTEMPTS}/{attempt.id:03}.json", attempt)
        with self._lock:
            self._attempts[attempt.id] = attempt

    def kernel(self, number: int) -> Kernel:
        if number == 0:
            start = self.manifest.task.start
            return Kernel(0, start, self.judge.check(start))
        attempt = self._attempts[number]
        assert attempt.file
        return Kernel(number, self.folder.read(attempt.file), attempt.verdict)

    def best(self) -> Kernel:
        return self.kernel(max((each.id for each in self.attempts() if each.promoted), default=0))

    def profile(self, kernel: Kernel) -> Profile | None:
        profile = self.judge.profile(kernel.source) if kernel.verdict.correct else None
        return profile if isinstance(profile, Profile) else None

    def recorded(self, model: Model, attempt: int, role: Role) -> RecordedModel:
        return RecordedModel(model, self.folder, recording_name(attempt, role), self._add_spend)

    def take_seconds(self) -> float:
        """Since the last call."""
        began, self._clock = self._clock, time.monotonic()
        return self._clock - began

    def publish(self, best: Kernel, tuning: str | None = None, **fields: Any) -> Result:
        """Writes the best kernel, its diff and the result so far."""
        start = self.manifest.task.start
        lines = (each.removesuffix("\n").split("\n") for each in (start, best.source))
        diff = difflib.unified_diff(*lines, "a/kernel.py", "b/kernel.py", lineterm="")
        self.folder.write(names.BEST, best.source)
        self.folder.write(names.DIFF, "".join(f"{line}\n" for line in diff))
        result = Result(
            run=self.manifest.name,
            task=self.manifest.task.name,
            model=self.cast.name,
            device=self.device,
            best=Best(file=names.BEST, verdict=best.verdict, attempt=best.id, tuning=tuning),
            attempts=self.attempts(),
            usage=self.spend,
            **{"status": "running", **fields},
        )
        self.folder.store(names.RESULT, result)
        return result

    def _add_spend(self, spend: Spend) -> None:
        with self._lock:
            self.spend = total = self.spend.plus(spend)
        self.events.send("spent", usage=total.model_dump())
