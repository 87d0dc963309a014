"""Finds the fastest config that passes the full check.

Reading code can mistake a number for a knob, such as a block size that is also the size of a
quantization group. Each refusal narrows down which one it was.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from flopsmith.judge.interface import Judge
from flopsmith.tuner.knobs import Knob
from flopsmith.tuner.scoreboard import Scoreboard
from flopsmith.tuner.space import Config, Space


@dataclass
class Proof:
    winner: Config | None = None
    refusals: list[str] = field(default_factory=list)
    left_alone: list[Knob] = field(default_factory=list)
    """The knobs that the refusals point to."""


def prove(
    judge: Judge, space: Space, board: Scoreboard, checks: int, say: Callable[[str], None]
) -> Proof:
    proof = Proof()
    refused: list[set[Knob]] = []
    for turn in range(checks):
        # The last check is not spent on a guess.
        cautious = turn == checks - 1
        winners = board.winners(_candidates(space, board, refused, cautious))
        if not winners:
            break
        say("checking the fastest config" if not refused else "checking the next config")
        verdict = judge.check(board.tried[winners[0]])
        changed = space.changes(winners[0]).keys()
        if verdict.correct:
            proof.winner = winners[0]
            proof.left_alone = [k for k in space.knobs if k in _suspects(refused) - changed]
            _discredit(space, board, proof.left_alone)
            break
        reason = verdict.failure.message if verdict.failure else "it could not be run"
        proof.refusals.append(reason.strip().partition("\n")[0])
        board.drop(winners[0], f"failed the full check: {proof.refusals[-1]}")
        refused.append({knob for knob in changed if not knob.is_option} or set(changed))
        if turn < checks - 1:
            _step_back(space, board, winners[0], refused)
    return proof


def _discredit(space: Space, board: Scoreboard, knobs: list[Knob]) -> None:
    """Keeps the table from showing as fast what is most likely wrong."""
    labels = ", ".join(knob.label for knob in knobs)
    for config in board.ranking() if knobs else []:
        if space.changes(config).keys() >= set(knobs):
            board.drop(config, f"changes {labels}, like a config that failed the full check")


def _suspects(refused: list[set[Knob]]) -> set[Knob]:
    """One knob that explains every refusal is likelier than several."""
    return (set.intersection(*refused) or set.union(*refused)) if refused else set()


def _candidates(
    space: Space, board: Scoreboard, refused: list[set[Knob]], cautious: bool
) -> list[Config]:
    """The ranking, less what keeps every suspect changed or, if cautious, any."""
    ranking = board.ranking()
    if not refused:
        return ranking
    suspects = _suspects(refused)
    needed = len(suspects) if cautious else 1
    return [c for c in ranking if len(suspects - space.changes(c).keys()) >= needed]


def _step_back(space: Space, board: Scoreboard, config: Config, refused: list[set[Knob]]) -> None:
    """Times the refused config without each suspect in turn, and without them all."""
    suspects = [knob for knob in space.knobs if knob in _suspects(refused)]
    retreats = [space.reset(config, knobs) for knobs in (*([k] for k in suspects), suspects)]
    if new := [c for c in dict.fromkeys(retreats) if c not in board.tried and space.may_fit(c)]:
        board.measure(new)
