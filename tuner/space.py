"""A file's knobs as a space to search: its configs, their source and whether they can fit."""

from collections.abc import Iterable, Mapping
from math import prod

from flopsmith.protocol.launches import DryRun
from flopsmith.protocol.machine import Card
from flopsmith.pysource.protected import has_protected_regions, violation
from flopsmith.tuner.code import Code
from flopsmith.tuner.edits import write
from flopsmith.tuner.knobs import Knob, find_knobs, tell_apart
from flopsmith.tuner.launches import LaunchSite, find_launches
from flopsmith.tuner.listed import admit
from flopsmith.tuner.proposals import ConfigList
from flopsmith.tuner.usage import Shape

Config = tuple[int, ...]
"""A value for each knob of a space, in order."""

_WAVE_LANES = {"nvidia": 32, "amd": 64}
_MOST_A_THREAD = {"nvidia": 192, "amd": 256}
_MOST_A_PROGRAM = {"nvidia": 49152, "amd": 98304}
"""Three quarters of a unit's registers."""
_SHARED_SLACK = 1.3
"""Scaled shared memory is a rough figure, so the compiler decides the close cases."""


class Space:
    def __init__(self, code: Code, dry_run: DryRun, card: Card, lists: list[ConfigList]) -> None:
        sites = find_launches(code, dry_run)
        self._module = code.module
        self.card = card
        self.lanes = _WAVE_LANES[card.vendor]
        # A launch with a dot most likely takes most of the time, so it comes first.
        self.sites = sorted((site for site in sites if site.seen), key=lambda s: not s.has_dot)
        self.knobs = find_knobs(code, sites, card)
        listed = [admit(code, self.sites, self.knobs, each) for each in lists if self.sites]
        tell_apart(code, self.knobs)
        self.knobs = [knob for knob in self.knobs if _may_edit(code, knob)]
        self.start: Config = tuple(knob.start for knob in self.knobs)
        self.proposed = [[self.set(self.start, row) for row in rows] for rows in listed]
        """The configs of each list that the file had before it was pinned."""

    def source(self, config: Config) -> str:
        changes = self.changes(config)
        return write(self._module, {p: v for knob, v in changes.items() for p in knob.places})

    def values(self, config: Config) -> dict[Knob, int]:
        return dict(zip(self.knobs, config, strict=True))

    def changes(self, config: Config) -> dict[Knob, int]:
        return {knob: value for knob, value in self.values(config).items() if value != knob.start}

    def set(self, config: Config, values: Mapping[Knob, int]) -> Config:
        """Each knob takes its choice nearest to the value given."""
        nearest = {k: min(sorted(k.choices), key=lambda c: abs(c - v)) for k, v in values.items()}
        return tuple((self.values(config) | nearest).values())

    def reset(self, config: Config, knobs: Iterable[Knob]) -> Config:
        return self.set(config, {knob: knob.start for knob in knobs})

    def knobs_of(self, site: LaunchSite) -> dict[Knob, str]:
        return {knob: name for knob in self.knobs for user, name in knob.uses if user is site}

    def block_elements(self, site: LaunchSite, config: Config) -> int:
        """The largest block that a program keeps in registers."""
        loads = [] if site.has_dot else [shape for shape, _ in site.usage.loads]
        sizes = self._sizes(site, config)
        shapes = [*site.usage.accumulators, *loads]
        return max((_elements(shape, sizes) for shape in shapes), default=1)

    def may_fit(self, config: Config) -> bool:
        """False for what would spill or overflow shared memory, and be slowest to compile."""
        return all(
            now <= max(1.0, before)
            for site in self.sites
            for now, before in zip(
                self._demands(site, config), self._demands(site, self.start), strict=True
            )
        )

    def _demands(self, site: LaunchSite, config: Config) -> tuple[float, float, float]:
        """Shares of what the card can give. The input's own demands are known to work."""
        elements = self.block_elements(site, config)
        threads = self._sizes(site, config).get("num_warps", 4) * self.lanes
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
        return (
            sum(_elements(shape, sizes) * (buffers if looped else 1) for shape, looped in loads)
            or 1
        )

    def _sizes(self, site: LaunchSite, config: Config) -> dict[str, int]:
        launch = site.seen[0]
        seen = {name: value for name, value in launch.constants.items() if type(value) is int}
        values = self.values(config).items()
        tuned = {name: value for knob, value in values for user, name in knob.uses if user is site}
        return seen | launch.options | tuned


def _may_edit(code: Code, knob: Knob) -> bool:
    source = code.module.code
    if not has_protected_regions(source):
        return True
    other = max(knob.choices - {knob.start}, default=knob.start)
    return violation(source, write(code.module, dict.fromkeys(knob.places, other))) is None


def _elements(shape: Shape, sizes: Mapping[str, int]) -> int:
    return prod(int(name) if name.isdigit() else sizes.get(name, 1) for name in shape) or 1
