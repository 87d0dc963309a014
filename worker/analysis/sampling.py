"""Which programs and which turns of a loop are looked at, and how many each stands for."""

import itertools
import math

_INNER_PAIRS = 4
_WHOLE_GRID = 8
_WHOLE_LOOP = 5
# Irrational steps, one an axis, so that samples never fall in step with a grid's own period.
_STEPS = (0.6180339887, 0.4142135624, 0.7320508076)


def sample_programs(grid: tuple[int, int, int]) -> list[tuple[tuple[int, ...], float]]:
    """Program ids with weights that add up to the grid.

    The first program of an axis often has extra work and the last is ragged, so each stands for
    itself alone. The others come in mirrored pairs, which averages triangular work exactly.
    """
    if math.prod(grid) <= _WHOLE_GRID:
        return [(ids, 1.0) for ids in itertools.product(*map(range, grid))]
    samples: dict[tuple[int, ...], float] = {}
    for spans in itertools.product(*map(_spans, grid)):
        size = math.prod(map(len, spans))
        pairs = math.ceil(_INNER_PAIRS * size / math.prod(grid))
        for pair in range(1, pairs + 1):
            picks = [
                (span, int(pair * step % 1 * len(span)))
                for span, step in zip(spans, _STEPS, strict=True)
            ]
            for ids in (tuple(s[i] for s, i in picks), tuple(s[-1 - i] for s, i in picks)):
                samples[ids] = samples.get(ids, 0) + size / (2 * pairs)
    return list(samples.items())


def sample_trips(trips: int) -> list[tuple[int, float]]:
    """Turns with weights that add up to `trips`: the first two, a mirrored pair and the last."""
    if trips <= _WHOLE_LOOP:
        return [(turn, 1.0) for turn in range(trips)]
    middle = range(2, trips - 1)
    pick, weight = len(middle) // 4, len(middle) / 2
    return [(0, 1.0), (1, 1.0), (middle[pick], weight), (middle[-1 - pick], weight), (trips - 1, 1)]


def _spans(size: int) -> list[range]:
    edges = sorted({0, 1, size - 1, size})
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]
