"""Searches the parameters of any kernel, and writes the best back as a small edit."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from math import inf
from typing import Literal

from flopsmith.judge.interface import Judge
from flopsmith.judge.verdict import Verdict
from flopsmith.profiler.cost import occupancy
from flopsmith.protocol.launches import DryRun
from flopsmith.protocol.machine import Card
from flopsmith.protocol.objective import Basis
from flopsmith.pysource.protected import has_protected_regions, violation
from flopsmith.tuner.code import Unreadable, parse
from flopsmith.tuner.moves import proposed, seeds
from flopsmith.tuner.pinning import has_config_list, pin_lists, with_other_firsts
from flopsmith.tuner.proof import Proof, prove
from flopsmith.tuner.scoreboard import Scoreboard
from flopsmith.tuner.search import Budget, search
from flopsmith.tuner.space import Config, Space
from flopsmith.tuner.tuning import TriedConfig, Tuning

Effort = Literal["brief", "thorough"]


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
        pinned = pin_lists(parse(fitting), _dry_run(judge, fitting), judge.setup.card).source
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
    """`source` is a correct kernel. One that can't be tuned is an answer, never an exception.

    `scale` multiplies the configs and the time allowed. What clearly lost in `known`, the trials
    of an earlier search on this kernel, is not tried again.
    """
    say = on_progress or (lambda _: None)
    try:
        space = read_space(judge, source)
    except Unreadable as reason:
        return Tuning(summary=f"not tuned: {_first_line(str(reason))}")
    basis: Basis = "measured" if judge.setup.has_gpu else "estimated"
    budget = _budget(judge, effort).times(scale)
    most = budget.trials + (len({space.start, *proposed(space)}) if space.proposed else 0)
    board = Scoreboard(judge, space, known)

    def report() -> None:
        times = [board.trial(config).time_us for config in board.ranking()[:1]]
        best = f", best {times[0]:.1f} us ({basis})" if times else ""
        say(f"tried {len(board.tried)} of at most {most} configs{best}")

    say(f"searching {', '.join(knob.label for knob in space.knobs)}")
    cut_short = not search(space, board, seeds(space), budget, report)
    proof = prove(judge, space, board, budget.checks, say)
    trials = _trials(space, board, basis)
    if proof.winner is None:
        summary, failed = _why_nothing(proof, trials), bool(proof.refusals)
        return Tuning(summary=summary, trials=trials, failed_a_check=failed, cut_short=cut_short)
    winner, summary = board.tried[proof.winner], _what_changed(space, proof, proof.winner)
    return Tuning(source=winner, summary=summary, trials=trials, cut_short=cut_short)


def _budget(judge: Judge, effort: Effort) -> Budget:
    thorough = effort == "thorough"
    if judge.setup.has_gpu:
        batch = min(max(judge.parallelism, 6), 16)
        return Budget(84, batch, 45, checks=5) if thorough else Budget(28, batch, 15, checks=3)
    batch = min(judge.parallelism, 4)
    return Budget(20, batch, 25, checks=4) if thorough else Budget(8, batch, 10, checks=2)


def read_space(judge: Judge, source: str) -> Space:
    card, source = judge.setup.card, _with_a_fit_first(judge, source)
    code, dry_run = parse(source), _dry_run(judge, source)
    pinned = pin_lists(code, dry_run, card)
    if violation(source, pinned.source):
        raise Unreadable("its list of configs lies outside the EVOLVE-BLOCK markers")
    if pinned.lists:
        code, dry_run = parse(pinned.source), _dry_run(judge, pinned.source)
    space = Space(code, dry_run, card, pinned.lists)
    if not space.knobs and space.sites and has_protected_regions(source):
        raise Unreadable("its parameters lie outside the EVOLVE-BLOCK markers")
    if not space.knobs:
        raise Unreadable("no launch of the form kernel[grid](...) runs at the BENCH shapes")
    return space


def _with_a_fit_first(judge: Judge, source: str) -> str:
    """Passes over configs that are too large. Any other fault is for the author to mend."""
    code, failure = parse(source), judge.dry_run(source).failure
    others = with_other_firsts(code) if failure and failure.code == "does_not_fit" else ()
    return next((each for each in others if judge.dry_run(each).failure is None), source)


def _dry_run(judge: Judge, source: str) -> DryRun:
    dry_run = judge.dry_run(source)
    if not dry_run.launches and (
        reason := dry_run.failure.message if dry_run.failure else dry_run.gap
    ):
        raise Unreadable(reason)
    return dry_run


def _first_line(message: str) -> str:
    return message.strip().partition("\n")[0]


def _trials(space: Space, board: Scoreboard, basis: Basis) -> list[TriedConfig]:
    trials = [
        TriedConfig(
            config={knob.label: value for knob, value in space.values(config).items()},
            basis=basis,
            footprint=_footprint(board.dry_runs[config], space.card),
            **asdict(board.trial(config)),
        )
        for config in board.tried
    ]
    return sorted(trials, key=lambda trial: trial.time_us or inf)


def _footprint(dry_run: DryRun, card: Card) -> str:
    launch = max(dry_run.launches, key=lambda e: (e.shared_bytes, e.registers), default=None)
    if launch is None:
        return ""
    spills = f", {launch.spills} spills" if launch.spills else ""
    return (
        f"{launch.registers} registers{spills}, {launch.shared_bytes // 1024} KiB shared, "
        f"{occupancy(launch, card).programs} a unit"
    )


def _what_changed(space: Space, proof: Proof, winner: Config) -> str:
    changes = [f"{k.label} {k.start} -> {value}" for k, value in space.changes(winner).items()]
    summary = ", ".join(["pinned one config", *changes] if space.proposed else changes)
    if proof.left_alone:
        labels = ", ".join(knob.label for knob in proof.left_alone)
        summary += f"; left {labels} alone after a failed check"
    return summary


def _why_nothing(proof: Proof, trials: list[TriedConfig]) -> str:
    if proof.refusals:
        return f"the faster configs failed the full check: {proof.refusals[0]}"
    if reason := trials[0].dropped:
        return f"no config could be timed: {_first_line(reason)}"
    return f"none of {len(trials)} configs beat the kernel by more than noise ({trials[0].basis})"
