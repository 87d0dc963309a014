"""Tells which configs compile to the same program, so that each program is timed once."""

from collections.abc import Hashable

from flopsmith.agents.tuner.space import Config
from flopsmith.judge.evidence import Survey


class Twins:
    def __init__(self) -> None:
        self._first_of: dict[Hashable, Config] = {}
        self._seen: set[Config] = set()
        self._idle_steps: set[tuple[int, int, int]] = set()
        """A knob's place in a config, and two values of it that made no difference."""

    def is_news(self, config: Config, survey: Survey) -> bool:
        self._seen.add(config)
        if not (survey.launches and all(launch.digest for launch in survey.launches)):
            return True
        first = self._first_of.setdefault(_program(survey), config)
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


def _program(survey: Survey) -> Hashable:
    return (
        *((each.digest, each.grid, each.shape, each.repeats) for each in survey.launches),
        *((each.name, each.bytes, each.shape, each.repeats) for each in survey.operators),
    )
