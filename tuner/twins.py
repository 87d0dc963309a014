"""Tells which configs compile to the same program, so that each program is timed once."""

from collections.abc import Hashable

from flopsmith.protocol.launches import DryRun
from flopsmith.tuner.space import Config


class Twins:
    def __init__(self) -> None:
        self._first_of: dict[Hashable, Config] = {}
        self._seen: set[Config] = set()
        self._idle_steps: set[tuple[int, int, int]] = set()
        """A knob's place in a config, and two values of it that made no difference."""

    def is_news(self, config: Config, dry_run: DryRun) -> bool:
        self._seen.add(config)
        if not (dry_run.launches and all(launch.digest for launch in dry_run.launches)):
            return True
        first = self._first_of.setdefault(_program(dry_run), config)
        steps = [(i, a, b) for i, (a, b) in enumerate(zip(first, config, strict=True)) if a != b]
        if len(steps) == 1:
            place, before, after = steps[0]
            self._idle_steps |= {(place, before, after), (place, after, before)}
        return first == config

    def is_likely(self, config: Config) -> bool:
        """Whether only a step that has changed nothing before parts it from a known config."""
        return any(
            config[place] == value and (*config[:place], other, *config[place + 1 :]) in self._seen
            for place, value, other in self._idle_steps
        )


def _program(dry_run: DryRun) -> Hashable:
    return (
        *((each.digest, each.grid, each.shape, each.repeats) for each in dry_run.launches),
        *((each.name, each.bytes, each.shape, each.repeats) for each in dry_run.operators),
    )
