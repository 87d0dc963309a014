"""Decides whether an agent gets another round, what that tries, and which kernels are finalists.

`Rounds` is the policy. The optimizer and the translator differ in what its subclasses say.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from heapq import nlargest
from itertools import combinations, count, takewhile

from flopsmith.agents.attempt import (
    GIVEN_ROUND,
    Agent,
    Attempt,
    in_rounds,
    lags_behind_triton,
    leader_of,
)
from flopsmith.graph.context import JudgedKernel, Run
from flopsmith.graph.peers import judge_afresh
from flopsmith.graph.state import Branch, Update
from flopsmith.judge.verdict import Verdict
from flopsmith.profiler.techniques import all_ideas, ideas_for
from flopsmith.store.replies import Assignment, all_answered, answered
from flopsmith.tuner.tune import replaces

MAX_REPAIRS = 2
"""In a row. After that the next attempt starts from the best kernel."""
_MAX_CONFIRMATIONS = 5
_LINES_OF_A_DESIGN = 20
"""A kernel with so many lines that the best one lacks is another design, and no small edit."""
_WITHIN_REACH = 0.5
"""Of the best kernel's speed."""
_OWN_CHOICE = ("your own choice", "Whatever you expect to pay most.")


class Rounds(ABC):
    """One agent's rounds, as they stand when this is made."""

    agent: Agent

    def __init__(self, run: Run) -> None:
        self.run, self.attempts = run, run.attempts(self.agent)
        self.rounds = in_rounds([one for one in self.attempts if one.round != GIVEN_ROUND])
        since = takewhile(lambda siblings: siblings[-1].hints == run.hints, reversed(self.rounds))
        self.rounds_with_hints = len(list(since))
        """How many of the last rounds had today's hints. New ones get their patience anew."""
        reads_hints = not (run.models.is_builtin or run.models.replayed)
        self.has_unread_hints = reads_hints and bool(run.hints) and not self.rounds_with_hints

    def plan(self, folder: str) -> Update:
        """The branches of the next round, or why there is none."""
        stopped = self._reason_to_stop()
        if stopped and self._leaves_hints_unread():
            self.run.events.notice(f"No round has had the latest hints, because {stopped}.")
        return {"stopped": stopped, "branches": [] if stopped else self._next_branches(folder)}

    def confirm(self, finalists: list[JudgedKernel]) -> tuple[JudgedKernel | None, list[str]]:
        """The first kernel that holds in a fresh process, and a note on each one before it."""
        notes: list[str] = []
        for kernel in finalists[:_MAX_CONFIRMATIONS]:
            if (
                kernel.verdict.correct is None
            ):  # It is only compiled, and there is no GPU to run it.
                return kernel, notes
            which = "the tuned winner" if kernel.tuning else f"attempt {kernel.id}"
            self.run.events.working(f"checking and timing {which} again, in a fresh process")
            verdict = self._judge_afresh(kernel)
            if self._holds(kernel, verdict):
                return JudgedKernel(kernel.id, kernel.source, verdict, kernel.tuning), notes
            why = _why_not(verdict)
            notes.append(f"{which.capitalize()} was set aside when it was judged again: {why}")
        return None, notes

    @abstractmethod
    def _nothing_to_do(self) -> str | None:
        """A reason to stop that holds whatever is left of the budget."""

    @abstractmethod
    def _stopped_paying(self) -> str | None:
        """A reason not to ask a model again."""

    @abstractmethod
    def _parent(self) -> int:
        """The attempt whose kernel a new idea starts from."""

    @abstractmethod
    def _techniques(self) -> Sequence[str | None]:
        """One for each attempt of the next round. None leaves the choice to the model."""

    @abstractmethod
    def _judge_afresh(self, kernel: JudgedKernel) -> Verdict: ...

    @abstractmethod
    def _holds(self, kernel: JudgedKernel, afresh: Verdict) -> bool:
        """Whether a finalist may be reported, given its verdict from a fresh process."""

    def _rivals(self, attempts: Sequence[Attempt]) -> list[Attempt]:
        """Of attempts that did not win, those that the next round goes on from all the same."""
        return []

    def _leaves_hints_unread(self) -> bool:
        """Whether the run would end here, and a model has yet to see the hints."""
        run = self.run
        is_last = (self.agent == "translator") == run.settings.translate
        is_read = any(attempt.hints == run.hints for attempt in run.all_attempts())
        return self.has_unread_hints and is_last and not is_read

    def _reason_to_stop(self) -> str | None:
        # Time comes last, so that a finished run that is resumed gives the same reason.
        budget, models = self.run.budget, self.run.models
        if reason := self._nothing_to_do() or budget.out_of_rounds(len(self.rounds)):
            return reason
        if models.replayed and not self._recorded_round():
            return "every reply is played"
        if models.is_builtin or models.replayed:
            return budget.out_of_time()
        return budget.out_of_credit() or self._stopped_paying() or budget.out_of_time()

    def _fresh_branch(self, folder: str) -> Branch:
        """A new idea for the next round, on the best kernel."""
        last = in_rounds(self.attempts)[-1] if self.attempts else []
        return Branch(
            folder=folder,
            agent=self.agent,
            id=self._next_id(),
            round=last[-1].round + 1 if last else 1,
            parent=self._parent(),
            answers=leader_of(last).id if last else None,
            repairs=0,
            technique=None,
        )

    def _next_branches(self, folder: str) -> list[Branch]:
        fresh, last = self._fresh_branch(folder), self.rounds[-1] if self.rounds else []
        if self.run.models.is_builtin:
            return [fresh]
        if self.run.models.replayed:
            return [fresh | {"id": assignment.id} for assignment in self._recorded_round()]
        # Once a round has gained, its others are edits of a kernel that is no longer the best.
        left = [] if any(one.promoted for one in last) else last
        techniques = self._techniques()
        branches = [_repair_of(fresh, failure) for failure in filter(_is_worth_repair, left)]
        branches += [fresh | {"parent": one.id, "answers": one.id} for one in self._rivals(left)]
        branches += [fresh | {"technique": technique} for technique in techniques]
        numbered = enumerate(branches[: len(techniques)], start=fresh["id"])
        return [branch | {"id": number} for number, branch in numbered]

    def _next_id(self) -> int:
        """Skips the ids of the other agent's replies that a shortened replay has not played."""
        last = max((attempt.id for attempt in self.run.all_attempts()), default=0)
        stored = ((number, answered(self.run.folder.path, number)) for number in count(last + 1))
        return next(number for number, found in stored if not found or found.agent == self.agent)

    def _recorded_round(self) -> list[Assignment]:
        """What the replayed run was assigned in this agent's next round."""
        after = self.attempts[-1].id if self.attempts else 0
        ahead = (
            one for one in all_answered(self.run.folder.path, after) if one.agent == self.agent
        )
        first = next(ahead, None)
        return [first, *takewhile(lambda one: one.round == first.round, ahead)] if first else []


class OptimizerRounds(Rounds):
    agent = "optimizer"

    def plan(self, folder: str) -> Update:
        """The user's own kernel comes first, whatever the budget."""
        if self.attempts or self.run.given_kernel is None:
            return super().plan(folder)
        return {"stopped": None, "branches": [self._fresh_branch(folder) | {"round": GIVEN_ROUND}]}

    def finalists(self, polished: dict[str, str] | None) -> list[JudgedKernel]:
        """The best kernel after and before the closing search, then all that beat the start."""
        run, best = self.run, self.run.best()
        kernels = [best] if best.id or best.tuning else []
        if polished:
            kernels.insert(
                0, JudgedKernel(best.id, polished["source"], best.verdict, polished["summary"])
            )
        runners_up = [start] if (start := run.kernel(0)).tuning else []
        runners_up += [run.kernel(one.id) for one in self.attempts if one.verdict.beats_start]
        by_source: dict[str, JudgedKernel] = {}
        for kernel in (*kernels, *sorted(runners_up, key=_gain_over_start, reverse=True)):
            by_source.setdefault(kernel.source, kernel)
        return list(by_source.values())

    def _nothing_to_do(self) -> str | None:
        run = self.run
        if not run.settings.optimize:
            return "only a translation was asked for"
        if not run.models.is_builtin:
            return None
        if not run.settings.tune:
            return "with no model and no tuning there is nothing to try"
        # The tuner searches once on each card: until it finds nothing, or its find is judged.
        of_best = run.earlier_search(run.best().source, "thorough")
        is_done = of_best is not None and of_best.source is None
        for last in self.attempts[-1:]:
            of_parent = run.earlier_search(run.kernel(last.parent).source, "thorough")
            if last.file and of_parent and of_parent.source == run.kernel(last.id).source:
                is_done = True
        return "the parameter search is done" if is_done else None

    def _stopped_paying(self) -> str | None:
        run, leaders = self.run, map(leader_of, reversed(self.rounds))
        idle = list(takewhile(lambda leader: not leader.promoted, leaders))
        idle = idle[: self.rounds_with_hints]
        # A round with nothing but failures counts half, as its idea has not had its chance.
        if sum(0.5 if leader.route == "failed" else 1 for leader in idle) >= run.settings.patience:
            return f"{len(idle)} round{'s in a row' * (len(idle) > 1)} brought no gain"
        may_be_done = self.attempts and run.device.present and not self.has_unread_hints
        profile = run.profile(run.best()) if may_be_done else None
        if profile and profile.at_floor:
            return "the best kernel is within 5% of the card's floor, and no slower than PyTorch"
        return "its winner has been translated" if run.attempts("translator") else None

    def _parent(self) -> int:
        return self.run.best().id

    def _rivals(self, attempts: Sequence[Attempt]) -> list[Attempt]:
        run = self.run
        correct = (one for one in attempts if one.verdict.correct)
        rivals = (one for one in correct if is_a_rival(one, run.kernel(one.id).source, run.best()))
        return nlargest(1, rivals, key=lambda one: one.verdict.gain)

    def _techniques(self) -> Sequence[str | None]:
        """All different: first those that the profile calls for."""
        run = self.run
        if (width := run.budget.affordable_width(len(self.attempts))) == 1:
            return [None]
        profile, setup = run.profile(run.best()), run.judge.setup
        advised = [(one.technique, one.advice) for one in (profile.findings if profile else [])]
        fitting = ideas_for(profile.bound, setup) if profile else all_ideas(setup)
        turn = sum(len(siblings) for siblings in self.rounds if len(siblings) > 1) % len(fitting)
        actions: dict[str, str] = {}
        general = (_OWN_CHOICE, *fitting[turn:], *fitting[:turn], *all_ideas(setup))
        for technique, action in (*advised, *general):
            actions.setdefault(technique.lower(), f"{technique}: {action}")
        single = list(actions.values())
        return [*single, *map(" Together with ".join, combinations(single, 2))][:width]

    def _judge_afresh(self, kernel: JudgedKernel) -> Verdict:
        return judge_afresh(self.run, kernel.source)

    def _holds(self, kernel: JudgedKernel, afresh: Verdict) -> bool:
        start = self.run.manifest.task.start
        return replaces(afresh, start) if kernel.tuning else afresh.beats_best


class TranslatorRounds(Rounds):
    """One attempt a round, until a translation is as fast as its Triton kernel."""

    agent = "translator"

    def finalists(self) -> list[JudgedKernel]:
        return [self.run.kernel(attempt.id) for attempt in self._ranking()]

    def _ranking(self) -> list[Attempt]:
        """Those that have not failed, the fastest first."""
        passed = [attempt for attempt in self.attempts if attempt.verdict.failure is None]
        return sorted(passed, key=lambda attempt: (attempt.verdict.gain, attempt.id), reverse=True)

    def _nothing_to_do(self) -> str | None:
        if self.has_unread_hints:
            return None
        for best in self._ranking()[:1]:
            if best.verdict.correct is None:
                return "the translation compiles, and only a GPU can say more"
            if not lags_behind_triton(best.verdict):
                return "the translation is as fast as the Triton kernel"
        return None

    def _stopped_paying(self) -> str | None:
        ranking = self._ranking()
        idle = min(len(self.rounds) - ranking[0].round, self.rounds_with_hints) if ranking else 0
        if idle >= self.run.settings.patience:
            return "the translation has stopped getting faster"
        return None

    def _parent(self) -> int:
        """0 asks for a whole new translation."""
        return next((attempt.id for attempt in self._ranking()), 0)

    def _techniques(self) -> Sequence[str | None]:
        return [None]

    def _judge_afresh(self, kernel: JudgedKernel) -> Verdict:
        return self.run.judge_for(self.agent).confirm(kernel.source)

    def _holds(self, kernel: JudgedKernel, afresh: Verdict) -> bool:
        return afresh.failure is None


def is_a_rival(attempt: Attempt, source: str, best: JudgedKernel) -> bool:
    """Whether it is a new design that gets one more round, as a first draft is seldom its best."""
    is_a_first_draft = attempt.parent == best.id or attempt.repairs > 0
    added = set(source.splitlines()) - set(best.source.splitlines())
    is_near = attempt.verdict.gain >= _WITHIN_REACH
    return is_a_first_draft and is_near and len(added) >= _LINES_OF_A_DESIGN


def _is_worth_repair(attempt: Attempt) -> bool:
    """Whether it failed, or would have won but for its memory or its speed on other data."""
    speed = attempt.verdict.speed
    is_fragile = speed and speed.is_barred and speed.gain.standing == "faster"
    return bool(attempt.route == "failed" or is_fragile) and attempt.repairs < MAX_REPAIRS


def _repair_of(fresh: Branch, failure: Attempt) -> Branch:
    parent = failure.id if failure.file else failure.parent
    return fresh | {"parent": parent, "answers": failure.id, "repairs": failure.repairs + 1}


def _gain_over_start(kernel: JudgedKernel) -> float:
    """0 unless the gain clears the noise."""
    verdict = kernel.verdict
    return verdict.speed.speedup if verdict.speed and verdict.beats_start else 0


def _why_not(verdict: Verdict) -> str:
    if verdict.failure:
        return verdict.failure.message
    if verdict.speed and verdict.speed.is_barred:
        return verdict.warnings[0]
    if verdict.speed and (losses := verdict.speed.losses):
        return f"it is {losses[0].speedup:.2f}x over the start at {losses[0].label}."
    return "its gain did not clear the noise."
