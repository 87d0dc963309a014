"""Searches the parameters of any kernel, validates the best, and writes it as a small edit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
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
from flopsmith.tuner.search import SearchBudget, TrialHistory, TriedConfig, search
from flopsmith.tuner.space import Config, Space

Effort = Literal["brief", "thorough"]

_LONGEST_REASON = 120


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
        space = read_space(judge, source)
    except Unreadable as reason:
        return Tuning(summary=f"not tuned: {_first_line(str(reason))}")
    history, budget = TrialHistory(judge, space, known), _budget(judge, effort, scale)
    most = budget.trials + (len({space.start, *space.proposed()}) if space.listed else 0)

    def report() -> None:
        times = [history.trial(config).time_us for config in history.ranking()[:1]]
        best = f", best {times[0]:.1f} us ({history.basis})" if times else ""
        say(f"tried {len(history.tried)} of at most {most} configs{best}")

    say(f"searching {', '.join(knob.label for knob in space.knobs)}")
    cut_short = not search(space, history, budget, report)
    found = _validate(judge, space, history, budget.checks, say)
    trials = sorted(map(history.trial, history.tried), key=lambda trial: trial.time_us or inf)
    if found.winner is None:
        summary, failed = _why_nothing(found.refusals, trials), bool(found.refusals)
        return Tuning(summary=summary, trials=trials, failed_a_check=failed, cut_short=cut_short)
    winner, summary = found.winner, _what_changed(space, found.winner, found.left_alone)
    return Tuning(source=history.tried[winner], summary=summary, trials=trials, cut_short=cut_short)


def read_space(judge: Judge, source: str) -> Space:
    """The space of a kernel, once its lists are pinned. Raises `Unreadable` if it has no knob."""
    card, source = judge.setup.card, _with_a_fit_first(judge, source)
    code, dry_run = Code(source), _dry_run(judge, source)
    pinned, lists = pin_lists(code, dry_run, card)
    if violation(source, pinned):
        raise Unreadable("its list of configs lies outside the EVOLVE-BLOCK markers")
    if lists:
        code, dry_run = Code(pinned), _dry_run(judge, pinned)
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


def _dry_run(judge: Judge, source: str) -> DryRun:
    dry_run = judge.dry_run(source)
    reason = dry_run.failure.message if dry_run.failure else dry_run.gap
    if reason and not dry_run.launches:
        raise Unreadable(reason)
    return dry_run


def _budget(judge: Judge, effort: Effort, scale: float) -> SearchBudget:
    if judge.setup.has_gpu:
        batch = min(max(judge.parallelism, 6), 16)
        trials, seconds, checks = (84, 45, 5) if effort == "thorough" else (28, 15, 3)
    else:
        batch = min(judge.parallelism, 4)
        trials, seconds, checks = (20, 25, 4) if effort == "thorough" else (8, 10, 2)
    return SearchBudget(round(trials * scale), batch, seconds * scale, checks)


@dataclass
class _Validation:
    winner: Config | None = None
    refusals: list[str] = field(default_factory=list)
    left_alone: list[Knob] = field(default_factory=list)
    """The knobs that the refusals point to."""


def _validate(
    judge: Judge, space: Space, history: TrialHistory, checks: int, say: Callable[[str], None]
) -> _Validation:
    """Finds the fastest config that passes the full check.

    Reading code can mistake a number for a knob, such as a block size that is also the size of a
    quantization group. Each refusal narrows down which one it was.
    """
    found = _Validation()
    refused: list[set[Knob]] = []
    suspects: list[Knob] = []
    for checks_left in reversed(range(checks)):
        # A config must leave one suspect alone, and all of them for the last check.
        needed = min(len(suspects), 1) if checks_left else len(suspects)
        ranking = history.ranking()
        likely = [c for c in ranking if len(suspects - space.changes(c).keys()) >= needed]
        if not (winners := history.winners(likely)):
            break
        say("checking the next config" if refused else "checking the fastest config")
        verdict, changed = judge.check(history.tried[winners[0]]), space.changes(winners[0])
        # No knob is to blame if the kernel's speed depends on the data as it was written.
        is_fragile = _is_fragile(verdict) and not _is_fragile(
            judge.check(history.tried[space.start])
        )
        if verdict.correct and not is_fragile:
            found.winner, found.left_alone = winners[0], [k for k in suspects if k not in changed]
            _drop_likely_wrong(space, history, found.left_alone)
            break
        reason = _first_line(verdict.failure.message) if verdict.failure else "it could not be run"
        if is_fragile:
            reason = "its speed depends on the data"
        found.refusals.append(reason)
        history.drop(winners[0], f"failed the full check: {reason}")
        refused.append({knob for knob in changed if not knob.is_option} or set(changed))
        # One knob that explains every refusal is likelier than several.
        likeliest = set.intersection(*refused) or set.union(*refused)
        suspects = [knob for knob in space.knobs if knob in likeliest]
        if checks_left:
            _step_back(space, history, winners[0], suspects)
    return found


def _is_fragile(verdict: Verdict) -> bool:
    return verdict.speed is not None and verdict.speed.depends_on_the_data


def _step_back(space: Space, history: TrialHistory, config: Config, suspects: list[Knob]) -> None:
    """Times the refused config without each suspect in turn, and without them all."""
    retreats = [space.reset(config, knobs) for knobs in (*([k] for k in suspects), suspects)]
    if new := [c for c in dict.fromkeys(retreats) if c not in history.tried and space.may_fit(c)]:
        history.measure(new)


def _drop_likely_wrong(space: Space, history: TrialHistory, knobs: list[Knob]) -> None:
    """Drops the configs that change all these knobs, so that the table shows none as fast."""
    labels = ", ".join(knob.label for knob in knobs)
    for config in history.ranking() if knobs else []:
        if space.changes(config).keys() >= set(knobs):
            history.drop(config, f"changes {labels}, like a config that failed the full check")


def _what_changed(space: Space, winner: Config, left_alone: list[Knob]) -> str:
    changes = [f"{k.label} {k.start} -> {value}" for k, value in space.changes(winner).items()]
    summary = ", ".join(["pinned one config", *changes] if space.listed else changes)
    if labels := ", ".join(knob.label for knob in left_alone):
        summary += f"; left {labels} alone after a failed check"
    return summary


def _why_nothing(refusals: list[str], trials: list[TriedConfig]) -> str:
    if refusals:
        return f"the faster configs failed the full check: {refusals[0]}"
    if reason := trials[0].dropped:
        return f"no config could be timed: {_first_line(reason)}"
    return f"none of {len(trials)} configs beat the kernel by more than noise ({trials[0].basis})"


def _row(trial: TriedConfig) -> str:
    values = ", ".join(f"{name}={value}" for name, value in trial.config.items())
    if trial.dropped:
        return f"{values}: {shortened(trial.dropped, _LONGEST_REASON)}"
    footprint = f"; {trial.footprint}" if trial.footprint else ""
    return f"{values}: {trial.time_us:.1f} us ({trial.basis}){footprint}"


def _first_line(message: str) -> str:
    return message.strip().partition("\n")[0]
