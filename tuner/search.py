"""A batched pattern search: seeds first, then the untried steps around the fastest configs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from math import inf

from flopsmith.sandbox.gpu_lock import working_seconds
from flopsmith.tuner.moves import Move, apply, moves, proposed
from flopsmith.tuner.scoreboard import Scoreboard
from flopsmith.tuner.space import Config, Space

_BASES = 3
_WORTH_A_LOOK = 1.08
"""A runner-up this close to the leader may lie on the slope of a higher hill."""


@dataclass(frozen=True)
class Budget:
    trials: int
    batch: int
    seconds: float
    """A safety net: the count of trials is what normally ends a search."""
    checks: int

    def times(self, scale: float) -> "Budget":
        return replace(self, trials=round(self.trials * scale), seconds=self.seconds * scale)


def search(
    space: Space,
    board: Scoreboard,
    seeds: list[Config],
    budget: Budget,
    on_batch: Callable[[], None],
) -> bool:
    """False if time ran out. The budget begins once the file's own configs have been tried."""
    if own := proposed(space):
        own = list(dict.fromkeys([space.start, *own]))
        for first in range(0, len(own), budget.batch):
            board.measure(own[first : first + budget.batch])
            on_batch()
    deadline = working_seconds() + budget.seconds
    most = budget.trials + len(board.tried)
    waiting = [space.start, *seeds[: max(budget.batch - 1, budget.trials // 4)]]
    ratios = dict.fromkeys(moves(space), 1.0)
    while (room := min(budget.batch, most - len(board.tried))) > 0:
        origins: dict[Config, tuple[Config, Move]] = {}
        proposals = _proposals(space, board, waiting, seeds, ratios, origins)
        batch = list(islice(_new(space, board, proposals), room))
        if not batch:
            break
        board.measure(batch)
        for config in origins.keys() & batch:
            base, move = origins[config]
            if board.score(base) < inf:
                ratios[move] = board.score(config) / board.score(base)
        on_batch()
        if working_seconds() > deadline:
            return len(board.tried) >= most
    return True


def _proposals(
    space: Space,
    board: Scoreboard,
    first: list[Config],
    last: list[Config],
    ratios: dict[Move, float],
    origins: dict[Config, tuple[Config, Move]],
) -> Iterator[Config]:
    """The most promising first. Notes in `origins` which move led to each."""
    yield from first
    ranking = board.ranking() or [space.start]
    yield _best_of_each_launch(space, ranking)
    yield space.reset(ranking[0], [knob for knob in space.knobs if knob.kind == "amd"])
    for base in ranking[:_BASES]:
        if board.score(base) > board.score(ranking[0]) * _WORTH_A_LOOK:
            break
        # What gained last time comes first, and what lost comes last.
        for move in sorted(ratios, key=ratios.__getitem__):
            if (config := apply(space, base, move)) is not None:
                origins.setdefault(config, (base, move))
                yield config
    yield from last


def _best_of_each_launch(space: Space, ranking: list[Config]) -> Config:
    """Launch times add up, so gains that were found one launch at a time do too."""
    config = ranking[0]
    for site in space.sites:
        own = space.knobs_of(site).keys()
        if not own & space.changes(config).keys():
            alone = (c for c in ranking if space.changes(c).keys() <= own)
            config = space.set(config, space.changes(next(alone, space.start)))
    return config


def _new(space: Space, board: Scoreboard, configs: Iterable[Config]) -> Iterator[Config]:
    seen = set(board.tried)
    for config in configs:
        if config not in seen and board.is_open(config) and space.may_fit(config):
            seen.add(config)
            yield config
