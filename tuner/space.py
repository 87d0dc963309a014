"""A file's knobs as a space to search: its configs, their source, which can fit, where to look."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import permutations, zip_longest
from math import prod
from typing import TypeVar

from flopsmith.protocol.launches import DryRun
from flopsmith.protocol.machine import Card
from flopsmith.pysource.dataflow import Code
from flopsmith.pysource.protected import has_protected_regions, violation
from flopsmith.tuner.config_lists import MOST_PROPOSED, ConfigList, add_listed_choices
from flopsmith.tuner.knobs import Kind, Knob, find_knobs, make_labels_unique
from flopsmith.tuner.launch_sites import LaunchSite, find_launches
from flopsmith.tuner.usage import Shape

Config = tuple[int, ...]
"""A value for each knob of a space, in order."""
Move = tuple[tuple[Knob, int], ...]
"""How many choices up or down each knob goes."""

_T = TypeVar("_T")

_WAVE_LANES = {"nvidia": 32, "amd": 64}
_MOST_A_THREAD = {"nvidia": 192, "amd": 256}
_MOST_A_PROGRAM = {"nvidia": 49152, "amd": 98304}
"""Three quarters of a unit's registers."""
_SHARED_SLACK = 1.3
"""Scaled shared memory is a rough figure, so the compiler decides the close cases."""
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


class Space:
    """The configs of a file. `lists` are the config lists that it had before it was pinned."""

    def __init__(self, code: Code, dry_run: DryRun, card: Card, lists: list[ConfigList]) -> None:
        self._code, self.card = code, card
        self._lanes = _WAVE_LANES[card.vendor]
        sites = find_launches(code, dry_run)
        # A launch with a dot most likely takes most of the time, so it comes first.
        self.sites = sorted((site for site in sites if site.seen), key=lambda s: not s.has_dot)
        knobs = find_knobs(code, sites, card)
        lists = lists if self.sites else []
        tables = [add_listed_choices(code, self.sites, knobs, listed) for listed in lists]
        make_labels_unique(code, knobs)
        self.knobs = list(filter(self._is_editable, knobs))
        self.start: Config = tuple(knob.start for knob in self.knobs)
        self.listed = [[self.set(self.start, row) for row in rows] for rows in tables]
        """The configs of each list."""

    def source(self, config: Config) -> str:
        return self._written(self.changes(config))

    def values(self, config: Config) -> dict[Knob, int]:
        return dict(zip(self.knobs, config, strict=True))

    def changes(self, config: Config) -> dict[Knob, int]:
        return {knob: value for knob, value in self.values(config).items() if value != knob.start}

    def set(self, config: Config, values: Mapping[Knob, int]) -> Config:
        """The config with each of those knobs at its choice nearest to the value given."""
        nearest = {k: min(sorted(k.choices), key=lambda c: abs(c - v)) for k, v in values.items()}
        return tuple((self.values(config) | nearest).values())

    def reset(self, config: Config, knobs: Iterable[Knob]) -> Config:
        return self.set(config, {knob: knob.start for knob in knobs})

    def moved(self, config: Config, move: Move) -> Config | None:
        """The config after the move, or None if that leaves the space."""
        values = self.values(config)
        for knob, steps in move:
            choices = sorted(knob.choices)
            place = choices.index(values[knob]) + steps
            if not 0 <= place < len(choices):
                return None
            values[knob] = choices[place]
        return tuple(values.values())

    def knobs_of(self, site: LaunchSite) -> dict[Knob, str]:
        """The knobs that reach a launch, with their names there."""
        return {knob: name for knob in self.knobs for user, name in knob.uses if user is site}

    def proposed(self) -> list[Config]:
        """The author's own configs, which are tried whatever the budget."""
        return _interleave(rows[:MOST_PROPOSED] for rows in self.listed)[:_MOST_PROPOSED_IN_ALL]

    def seeds(self) -> list[Config]:
        """Configs that suit most kernels of a kind, the most promising first.

        Each changes one launch, so that its effect can be told.
        """
        return _interleave(map(self._site_seeds, self.sites))

    def moves(self) -> list[Move]:
        """The steps to try from a good config."""
        return _interleave(map(self._site_moves, self.sites))

    def may_fit(self, config: Config) -> bool:
        """False for what would spill or overflow shared memory, and be slowest to compile."""
        # The input's own demands are known to work.
        return all(
            now <= max(1.0, before)
            for site in self.sites
            for now, before in zip(
                self._demands(site, config), self._demands(site, self.start), strict=True
            )
        )

    def _demands(self, site: LaunchSite, config: Config) -> tuple[float, float, float]:
        """The shares that a launch takes of a thread's registers, a unit's, and shared memory."""
        elements = self._block_elements(site, config)
        threads = self._sizes(site, config).get("num_warps", 4) * self._lanes
        growth = self._staged(site, config) / self._staged(site, self.start) if site.has_dot else 0
        return (
            elements / threads / _MOST_A_THREAD[self.card.vendor],
            elements / _MOST_A_PROGRAM[self.card.vendor],
            site.seen[0].shared_bytes * growth / self.card.shared_bytes / _SHARED_SLACK,
        )

    def _staged(self, site: LaunchSite, config: Config) -> int:
        """The elements on their way to a dot."""
        sizes = self._sizes(site, config)
        stages = sizes.get("num_stages", 1)
        buffers = max(stages - 1, 1) if self.card.vendor == "amd" else stages
        loads = site.usage.loads
        staged = (_elements(shape, sizes) * (buffers if looped else 1) for shape, looped in loads)
        return sum(staged) or 1

    def _sizes(self, site: LaunchSite, config: Config) -> dict[str, int]:
        launch = site.seen[0]
        seen = {name: value for name, value in launch.constants.items() if type(value) is int}
        values = self.values(config).items()
        tuned = {name: value for knob, value in values for user, name in knob.uses if user is site}
        return seen | launch.options | tuned

    def _block_elements(self, site: LaunchSite, config: Config) -> int:
        """The largest block that a program keeps in registers."""
        loads = [] if site.has_dot else [shape for shape, _ in site.usage.loads]
        sizes = self._sizes(site, config)
        shapes = [*site.usage.accumulators, *loads]
        return max((_elements(shape, sizes) for shape in shapes), default=1)

    def _written(self, values: Mapping[Knob, int]) -> str:
        places = {place: value for knob, value in values.items() for place in knob.places}
        edits = [(place.node, partial(place.with_value, value)) for place, value in places.items()]
        return self._code.text_of(self._code.edited(edits))

    def _is_editable(self, knob: Knob) -> bool:
        """False for a knob that is written in a protected region."""
        if not has_protected_regions(self._code.source):
            return True
        other = max(knob.choices - {knob.start}, default=knob.start)
        return violation(self._code.source, self._written({knob: other})) is None

    def _of_kind(self, site: LaunchSite, *kinds: Kind) -> list[Knob]:
        return [knob for knob in self.knobs_of(site) if knob.kind in kinds]

    def _site_seeds(self, site: LaunchSite) -> list[Config]:
        def usable(configs: Iterable[Config]) -> list[Config]:
            return [c for c in dict.fromkeys(configs) if c != self.start and self.may_fit(c)]

        general = usable(self._dot_seeds(site) if site.has_dot else self._stream_seeds(site))
        surplus = usable(config for rows in self.listed for config in rows[MOST_PROPOSED:])
        surplus.sort(key=lambda config: -self._block_elements(site, config))
        return _interleave([general, surplus])

    def _dot_seeds(self, site: LaunchSite) -> Iterator[Config]:
        names = self.knobs_of(site)
        sizes = self._of_kind(site, "size")
        held = {name for shape in site.usage.accumulators for name in shape}
        tiles = [knob for knob in sizes if names[knob] in held]
        tiles = tiles or [knob for knob in sizes if not site.usage.loops_follow(names[knob])]
        for rows, columns, depth, warps in _DOT_SEEDS:
            values = dict.fromkeys(sizes, depth) | dict(zip(tiles, (rows, columns), strict=False))
            values |= dict.fromkeys(self._of_kind(site, "warps"), warps)
            yield self.set(self.start, values)

    def _stream_seeds(self, site: LaunchSite) -> Iterator[Config]:
        for per_thread, warps in _STREAM_SEEDS:
            config = self.set(self.start, dict.fromkeys(self._of_kind(site, "warps"), warps))
            yield self._resized(site, config, per_thread * warps * self._lanes)

    def _resized(self, site: LaunchSite, config: Config, elements: int) -> Config:
        """Doubles or halves the block sizes in turn, up to a block of about that many elements."""
        direction = 1 if self._block_elements(site, config) < elements else -1
        while True:
            before = config
            for knob in reversed(self._of_kind(site, "size")):
                if (elements - self._block_elements(site, config)) * direction > 0:
                    config = self.moved(config, ((knob, direction),)) or config
            if self._block_elements(site, config) == self._block_elements(site, before):
                return before

    def _site_moves(self, site: LaunchSite) -> Iterator[Move]:
        sizes = self._of_kind(site, "size", "count")
        warps, stages = self._of_kind(site, "warps"), self._of_kind(site, "stages")
        for step in (1, -1):
            for knob in [*sizes, *warps, *stages, *self._of_kind(site, "group")]:
                yield ((knob, step),)
            # More warps pay only with more work for them, and the other way round.
            yield from (((size, step), (knob, step)) for size in sizes for knob in warps)
        for step in (1, -1):
            yield tuple((knob, step) for knob in [*sizes, *warps])
        # At the limit of registers or shared memory, one thing grows only if another shrinks.
        yield from (((a, 1), (b, -1)) for a, b in permutations([*sizes, *stages], 2))
        for step in (1, -1, 2, -2):
            yield from (((knob, step),) for knob in self._of_kind(site, "amd"))


def _interleave(sequences: Iterable[Iterable[_T]]) -> list[_T]:
    """The sequences' first items, then their second and so on, without repeats."""
    items = (item for row in zip_longest(*sequences) for item in row if item is not None)
    return list(dict.fromkeys(items))


def _elements(shape: Shape, sizes: Mapping[str, int]) -> int:
    return prod(int(name) if name.isdigit() else sizes.get(name, 1) for name in shape) or 1
