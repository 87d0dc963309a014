"""Where a search looks: seeds that suit most kernels of a kind, then steps from the best."""

from collections.abc import Iterable, Iterator
from itertools import permutations, zip_longest
from typing import TypeVar

from flopsmith.tuner.knobs import Kind, Knob
from flopsmith.tuner.launches import LaunchSite
from flopsmith.tuner.space import Config, Space
from flopsmith.tuner.tuning import MOST_PROPOSED

Move = tuple[tuple[Knob, int], ...]
"""How many choices up or down each knob goes."""

_T = TypeVar("_T")

_MOST_PROPOSED_IN_ALL = 4 * MOST_PROPOSED
# Rows and columns of the accumulator, the depth of a step, and warps.
_DOT_SEEDS = (
    (128, 128, 64, 4),
    (128, 256, 64, 8),
    (64, 64, 128, 4),
    (256, 128, 32, 8),
    (128, 128, 128, 8),
    (64, 128, 64, 4),
    (128, 64, 32, 4),
    (32, 32, 256, 4),
    (256, 256, 64, 8),
    (64, 64, 64, 4),
    (16, 64, 128, 4),
)
# Elements a thread, and warps. Eight 2-byte elements make the widest load.
_STREAM_SEEDS = ((8, 4), (16, 8), (32, 8), (8, 16), (32, 4), (16, 16), (8, 8), (4, 4), (16, 2))


def proposed(space: Space) -> list[Config]:
    """The author's own configs. They are tried whatever the budget, and the compiler sifts them."""
    configs = _interleave(rows[:MOST_PROPOSED] for rows in space.proposed)
    return list(dict.fromkeys(configs))[:_MOST_PROPOSED_IN_ALL]


def seeds(space: Space) -> list[Config]:
    """The most promising first. Each changes one launch, so that its effect can be told."""
    return _interleave(_site_seeds(space, site) for site in space.sites)


def moves(space: Space) -> list[Move]:
    return list(dict.fromkeys(_interleave(_site_moves(space, site) for site in space.sites)))


def apply(space: Space, config: Config, move: Move) -> Config | None:
    """None if the move leaves the space."""
    values = space.values(config)
    for knob, steps in move:
        choices = sorted(knob.choices)
        place = choices.index(values[knob]) + steps
        if not 0 <= place < len(choices):
            return None
        values[knob] = choices[place]
    return tuple(values.values())


def _interleave(sequences: Iterable[Iterable[_T]]) -> list[_T]:
    return [item for row in zip_longest(*sequences) for item in row if item is not None]


def _of_kind(space: Space, site: LaunchSite, *kinds: Kind) -> list[Knob]:
    return [knob for knob in space.knobs_of(site) if knob.kind in kinds]


def _site_seeds(space: Space, site: LaunchSite) -> list[Config]:
    def usable(configs: Iterable[Config]) -> list[Config]:
        return [c for c in dict.fromkeys(configs) if c != space.start and space.may_fit(c)]

    general = usable(_dot_seeds(space, site) if site.has_dot else _stream_seeds(space, site))
    surplus = usable(config for rows in space.proposed for config in rows[MOST_PROPOSED:])
    surplus.sort(key=lambda config: -space.block_elements(site, config))
    return usable(_interleave([general, surplus]))


def _dot_seeds(space: Space, site: LaunchSite) -> Iterator[Config]:
    names = space.knobs_of(site)
    sizes = _of_kind(space, site, "size")
    held = {name for shape in site.usage.accumulators for name in shape}
    tiles = [knob for knob in sizes if names[knob] in held]
    tiles = tiles or [knob for knob in sizes if not site.usage.loops_follow(names[knob])]
    for rows, columns, depth, warps in _DOT_SEEDS:
        values = dict.fromkeys(sizes, depth) | dict(zip(tiles, (rows, columns), strict=False))
        values |= dict.fromkeys(_of_kind(space, site, "warps"), warps)
        yield space.set(space.start, values)


def _stream_seeds(space: Space, site: LaunchSite) -> Iterator[Config]:
    for per_thread, warps in _STREAM_SEEDS:
        config = space.set(space.start, dict.fromkeys(_of_kind(space, site, "warps"), warps))
        yield _resized(space, site, config, per_thread * warps * space.lanes)


def _resized(space: Space, site: LaunchSite, config: Config, elements: int) -> Config:
    """Doubles or halves the block sizes in turn, up to a block of about that many elements."""
    direction = 1 if space.block_elements(site, config) < elements else -1
    while True:
        before = config
        for knob in reversed(_of_kind(space, site, "size")):
            if (elements - space.block_elements(site, config)) * direction > 0:
                config = apply(space, config, ((knob, direction),)) or config
        if space.block_elements(site, config) == space.block_elements(site, before):
            return before


def _site_moves(space: Space, site: LaunchSite) -> Iterator[Move]:
    sizes = _of_kind(space, site, "size", "count")
    warps, stages = _of_kind(space, site, "warps"), _of_kind(space, site, "stages")
    for step in (1, -1):
        for knob in [*sizes, *warps, *stages, *_of_kind(space, site, "group")]:
            yield ((knob, step),)
        # More warps pay only with more work for them, and the other way round.
        yield from (((size, step), (knob, step)) for size in sizes for knob in warps)
    for step in (1, -1):
        yield tuple((knob, step) for knob in [*sizes, *warps])
    # At the limit of registers or shared memory, one thing grows only if another shrinks.
    yield from (((a, 1), (b, -1)) for a, b in permutations([*sizes, *stages], 2))
    for step in (1, -1, 2, -2):
        yield from (((knob, step),) for knob in _of_kind(space, site, "amd"))
