"""The times of the configs tried, made comparable across batches."""

from collections import defaultdict
from math import inf
from statistics import geometric_mean, median

from flopsmith.agents.tuner.space import Config, Space
from flopsmith.judge.interface import Judge
from flopsmith.judge.verdict import ESTIMATED_MARGIN, MEASURED_MARGIN, Trial

_ANCHORS = 3
_FINALISTS = 5
_FINAL_ROUNDS = 4
_COST_OF_A_STEP = 1.002
"""Among equals, the config nearest to the input wins."""
_COST_OF_AN_AMD_OPTION = 1.02
"""It makes the launch fail on NVIDIA, so it has to earn its place."""
_NOISE = 0.005
"""What is left of the timing noise after the final rounds, on top of the judge's margin."""


class Scoreboard:
    def __init__(self, judge: Judge, space: Space, source: str) -> None:
        self._judge = judge
        self._space = space
        self._input = source
        self._noisy = judge.setup.has_gpu
        self._times: dict[str, list[float]] = defaultdict(list)
        self._levelled: dict[str, list[float]] = defaultdict(list)
        self._dropped: dict[str, str] = {}
        self.tried: dict[Config, str] = {}
        """With the source of each."""

    def measure(self, configs: list[Config]) -> None:
        """On a GPU the leaders run again, to show how far this batch has drifted."""
        anchors = self.ranking()[:_ANCHORS] if self._noisy else []
        self.tried |= {config: self._space.source(config) for config in configs}
        self._screen([self.tried[config] for config in (*configs, *anchors)])

    def winners(self, among: list[Config]) -> list[Config]:
        """Those that beat the input by more than noise, the best first."""
        if self._noisy:
            among = among[:_FINALISTS]
            sources = [self._input, *(self.tried[config] for config in among)]
            # Their times so far made them finalists, luck included, so they start afresh.
            for source in sources:
                self._levelled.pop(source, None)
            for _ in range(_FINAL_ROUNDS):
                self._screen(sources)
        elif self._input not in self._times:
            self._screen([self._input])
        margin = MEASURED_MARGIN + _NOISE if self._noisy else ESTIMATED_MARGIN
        was_autotuned = self._input != self.tried[self._space.start]
        # A pinned config is worth having as long as it is no slower.
        limit = self._time(self._input) * (margin if was_autotuned else 1 / margin)
        faster = [config for config in among if self._time(self.tried[config]) < limit]
        return sorted((c for c in faster if self.tried[c] != self._input), key=self.score)

    def ranking(self) -> list[Config]:
        return sorted((c for c in self.tried if self.score(c) < inf), key=self.score)

    def score(self, config: Config) -> float:
        """Lower is better. Infinite without a time."""
        score = self._time(self.tried[config]) if config in self.tried else inf
        for knob, value in self._space.changes(config).items():
            choices = sorted(knob.choices)
            score *= _COST_OF_A_STEP ** abs(choices.index(value) - choices.index(knob.start))
            score *= _COST_OF_AN_AMD_OPTION if knob.kind == "amd" else 1
        return score

    def drop(self, config: Config, reason: str) -> None:
        self._dropped[self.tried[config]] = reason

    def trial(self, config: Config) -> Trial:
        source = self.tried[config]
        if source in self._dropped:
            return Trial(dropped=self._dropped[source])
        return Trial(time_us=median(self._times[source]))

    def _time(self, source: str) -> float:
        times = self._levelled[source]
        return geometric_mean(times) if times and source not in self._dropped else inf

    def _screen(self, sources: list[str]) -> None:
        sources = list(dict.fromkeys(sources))
        times = {}
        for source, trial in zip(sources, self._judge.screen(sources), strict=True):
            if trial.time_us:
                times[source] = trial.time_us
            elif source not in self._times:  # A leader outlives a batch that another one broke.
                self._dropped[source] = trial.dropped or "it got no time"
        drifts = [now / self._time(s) for s, now in times.items() if self._time(s) < inf]
        drift = geometric_mean(drifts) if drifts else 1.0
        for source, now in times.items():
            self._times[source].append(now)
            self._levelled[source].append(now / drift)
