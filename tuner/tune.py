"""Searches the parameters of any kernel, validates the best, and writes it as a small edit."""

from collections.abc import Callable, Collection, Sequence
from math import inf
from typing import Literal

from pydantic import BaseModel, Field

from flopsmith.judge.interface import Judge
from flopsmith.judge.verdict import Verdict
from flopsmith.profiler.units import shortened
from flopsmith.protocol.launches import DryRun
from flopsmith.pysource.dataflow import Code, Unreadable
from flopsmith.pysource.protected import has_protected_regions, violation
from flopsmith.tuner.config_lists import has_config_list, pin_lists, with_other_firsts
from flopsmith.tuner.knobs import Knob
from flopsmith.tuner.neighbours import HeadStart, Values
from flopsmith.tuner.search import SearchBudget, TrialHistory, TriedConfig, search
from flopsmith.tuner.space import Config, Space
from flopsmith.tuner.validation import Validation, drop_likely_wrong, first_line, validate

Effort = Literal["brief", "thorough"]

_LONGEST_REASON = 120
_MOST_A_BATCH = 16
_SEEDS_WITHOUT_GPU = 6


class Tuning(BaseModel):
    """What a parameter search hands back."""

    source: str | None = None
    """It has passed the full check. None when there was nothing to pin, and no gain."""
    summary: str
    """One line: what was changed, or why nothing was."""
    trials: list[TriedConfig] = []
    """The fastest first. Their times are for ranking, and are never a result."""
    failed_a_check: bool = Field(default=False, exclude_if=lambda value: not value)
    """A faster config failed the full check, which the kernel itself may not have had."""
    cut_short: bool = False
    """Its time ran out before its count of configs did."""

    def table(self, rows: int = 20) -> str:
        """The first trials as plain text, for a model or a log."""
        lines = [_row(trial) for trial in self.trials[:rows]]
        if len(self.trials) > rows:
            lines.append(f"and {len(self.trials) - rows} more")
        return "\n".join(lines)


def replaces(verdict: Verdict, original: str) -> bool:
    """Whether a search's result takes the place of `original`, which `verdict` is against.

    A pinned config only has to be as fast as a list of them.
    """
    return verdict.beats_best or (verdict.is_no_slower and has_config_list(original))


def with_first_config(judge: Judge, source: str) -> str:
    """Each list pinned at its first config that fits, so that a check compiles one and not all."""
    if not has_config_list(source):
        return source
    try:
        fitting = _with_a_fit_first(judge, source)
        pinned, _ = pin_lists(Code(fitting), _dry_run(judge, fitting), judge.setup.card)
    except Unreadable:
        return source
    return source if violation(source, pinned) else pinned


def tune(
    judge: Judge,
    source: str,
    effort: Effort,
    on_progress: Callable[[str], None] | None = None,
    *,
    scale: float = 1,
    known: Sequence[TriedConfig] = (),
) -> Tuning:
    """Searches a correct kernel's parameters. One that can't be tuned is an answer, not an error.

    `scale` multiplies the configs and the time allowed. What clearly lost in `known`, the trials
    of an earlier search on this kernel, is not tried again.
    """
    say = on_progress or (lambda _: None)
    try:
        searched = Search(judge, source, effort, scale, known)
    except Unreadable as reason:
        return Tuning(summary=f"not tuned: {first_line(str(reason))}")
    searched.run(say)
    found, trials, cut_short = searched.validate(say), searched.trials(), searched.cut_short
    if found.winner is None:
        summary, failed = why_nothing(found.refusals, trials), bool(found.refusals)
        return Tuning(summary=summary, trials=trials, failed_a_check=failed, cut_short=cut_short)
    winner = searched.space.source(found.winner)
    return Tuning(
        source=winner, summary=searched.describe(winner), trials=trials, cut_short=cut_short
    )


class Search:
    """The search of one kernel's parameters. Making one raises `Unreadable` if it has none."""

    def __init__(
        self,
        judge: Judge,
        source: str,
        effort: Effort,
        scale: float,
        known: Sequence[TriedConfig],
        at: int | None = None,
    ) -> None:
        """`at` is the workload to time, if the task has several."""
        self._judge, self.space = judge, read_space(judge, source, at)
        self._history = TrialHistory(judge, self.space, known, at)
        budget = _budget(judge, effort, scale)
        self._budget = budget if at is None else _in_whole_batches(budget)
        self._where = "" if at is None else f" at {judge.setup.workloads[at].label}"
        self._left_alone: list[Knob] = []
        self.cut_short = False

    def run(self, say: Callable[[str], None], head_start: HeadStart | None = None) -> None:
        space, history, budget = self.space, self._history, self._budget
        say(f"searching {', '.join(knob.label for knob in space.knobs)}{self._where}")
        if head_start:
            self._take(head_start)
            budget = budget._replace(enough_us=head_start.enough_us)
        own = {space.start, *space.proposed()} if space.listed else set()
        most = budget.trials + len({*own, *history.tried})

        def report() -> None:
            times = [history.trial(config).time_us for config in history.ranking()[:1]]
            best = f", best {times[0]:.1f} us ({history.basis})" if times else ""
            say(f"tried {len(history.tried)} of at most {most} configs{self._where}{best}")

        self.cut_short = not search(space, history, budget, report)

    def _take(self, head_start: HeadStart) -> None:
        space, history = self.space, self._history

        def nearest(values: Values) -> Config:
            return space.set(space.start, {k: values.get(k.label, k.start) for k in space.knobs})

        labels = {knob.label for knob in space.knobs}
        history.rule_out(nearest(lost) for lost in head_start.losers if lost.keys() == labels)
        # The usual seeds are compiled once for all workloads, so they too cost little.
        usual = space.seeds()[: None if self._judge.setup.has_gpu else _SEEDS_WITHOUT_GPU]
        wanted = dict.fromkeys([space.start, *map(nearest, head_start.seeds), *usual])
        configs = list(filter(history.is_worth_trying, wanted))
        for at in range(0, len(configs), _MOST_A_BATCH):
            history.measure(configs[at : at + _MOST_A_BATCH])

    def fastest(self) -> str | None:
        """The source of the best config, if that is worth taking. It has not been checked."""
        winners = self._history.winners(self._history.ranking())
        return self._history.tried[winners[0]] if winners else None

    def validate(self, say: Callable[[str], None]) -> Validation:
        found = validate(self._judge, self.space, self._history, self._budget.checks, say)
        self._left_alone = found.left_alone
        return found

    def avoid(self, source: str, labels: Collection[str]) -> None:
        """Drops a source that failed the full check, and what changes the knobs to blame for it."""
        for config in (c for c, tried in self._history.tried.items() if tried == source):
            self._history.drop(config, "failed the full check")
        blamed = [knob for knob in self.space.knobs if knob.label in labels]
        drop_likely_wrong(self.space, self._history, blamed)

    def trials(self) -> list[TriedConfig]:
        """The fastest first."""
        trials = map(self._history.trial, self._history.tried)
        return sorted(trials, key=lambda trial: trial.time_us or inf)

    def describe(self, source: str) -> str:
        """What was changed in one of the sources that were tried."""
        config = next(config for config, tried in self._history.tried.items() if tried == source)
        changes = self.space.changes(config).items()
        phrases = [f"{knob.label} {knob.start} -> {value}" for knob, value in changes]
        summary = ", ".join(["pinned one config", *phrases] if self.space.listed else phrases)
        if labels := ", ".join(knob.label for knob in self._left_alone):
            summary += f"; left {labels} alone after a failed check"
        return summary


def read_space(judge: Judge, source: str, at: int | None = None) -> Space:
    """The space of a kernel, once its lists are pinned. Raises `Unreadable` if it has no knob."""
    card, source = judge.setup.card, _with_a_fit_first(judge, source)
    code, dry_run = Code(source), _dry_run(judge, source, at)
    pinned, lists = pin_lists(code, dry_run, card)
    if violation(source, pinned):
        raise Unreadable("its list of configs lies outside the EVOLVE-BLOCK markers")
    if lists:
        code, dry_run = Code(pinned), _dry_run(judge, pinned, at)
    space = Space(code, dry_run, card, lists)
    if not space.knobs and space.sites and has_protected_regions(source):
        raise Unreadable("its parameters lie outside the EVOLVE-BLOCK markers")
    if not space.knobs:
        raise Unreadable("no launch of the form kernel[grid](...) runs at the BENCH shapes")
    return space


def _with_a_fit_first(judge: Judge, source: str) -> str:
    """Moves the first config that fits to the front. Any other fault is for the author to mend."""
    code, failure = Code(source), judge.dry_run(source).failure
    others = with_other_firsts(code) if failure and failure.code == "does_not_fit" else ()
    return next((other for other in others if judge.dry_run(other).failure is None), source)


def _dry_run(judge: Judge, source: str, at: int | None = None) -> DryRun:
    dry_run = judge.dry_run(source) if at is None else judge.dry_run_variants([source], at)[0]
    reason = dry_run.failure.message if dry_run.failure else dry_run.gap
    if reason and not dry_run.launches:
        raise Unreadable(reason)
    return dry_run


def _budget(judge: Judge, effort: Effort, scale: float) -> SearchBudget:
    if judge.setup.has_gpu:
        batch = min(max(judge.parallelism, 6), _MOST_A_BATCH)
        trials, seconds, checks = (84, 45, 5) if effort == "thorough" else (28, 15, 3)
    else:
        batch = min(judge.parallelism, 4)
        trials, seconds, checks = (20, 25, 4) if effort == "thorough" else (8, 10, 2)
    return SearchBudget(round(trials * scale), batch, seconds * scale, checks)


def _in_whole_batches(budget: SearchBudget) -> SearchBudget:
    """Without a last batch that is nearly empty, which would take as long as a full one."""
    full, rest = divmod(budget.trials, budget.batch)
    is_wasteful = full > 0 and rest <= budget.batch // 4
    return budget._replace(trials=full * budget.batch) if is_wasteful else budget


def why_nothing(refusals: list[str], trials: list[TriedConfig]) -> str:
    if refusals:
        return f"the faster configs failed the full check: {refusals[0]}"
    if reason := trials[0].dropped:
        return f"no config could be timed: {first_line(reason)}"
    return f"none of {len(trials)} configs beat the kernel by more than noise ({trials[0].basis})"


def _row(trial: TriedConfig) -> str:
    values = ", ".join(f"{name}={value}" for name, value in trial.config.items())
    values = f"at {trial.workload}: {values}" if trial.workload else values
    if trial.dropped:
        return f"{values}: {shortened(trial.dropped, _LONGEST_REASON)}"
    footprint = f"; {trial.footprint}" if trial.footprint else ""
    return f"{values}: {trial.time_us:.1f} us ({trial.basis}){footprint}"
