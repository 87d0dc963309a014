"""The times of the configs tried, made comparable across batches."""

from collections import defaultdict
from collections.abc import Sequence
from math import inf
from statistics import geometric_mean, median

from flopsmith.judge.interface import Judge
from flopsmith.protocol.launches import DryRun
from flopsmith.protocol.objective import Objective
from flopsmith.protocol.referee import QuickTime
from flopsmith.tuner.space import Config, Space
from flopsmith.tuner.tuning import TriedConfig
from flopsmith.tuner.twins import Twins

_ANCHORS = 3
_FINALISTS = 5
_FINAL_ROUNDS = 4
_OUT_OF_THE_RUNNING = 1.15
_COST_OF_A_STEP = 1.002
"""Among equals, the config nearest to the input wins."""
_COST_OF_AN_AMD_OPTION = 1.02
"""It makes the launch fail on NVIDIA, so it has to earn its place."""
_NOISE = 0.005
"""What is left of the timing noise after the final rounds, on top of the judge's margin."""


class Scoreboard:
    def __init__(self, judge: Judge, space: Space, known: Sequence[TriedConfig]) -> None:
        """`known` is from an earlier search on the same kernel."""
        self._judge = judge
        self._space = space
        self._twins = Twins()
        self._losers = _losers(space, known)
        self._noisy = judge.setup.has_gpu
        self._times: dict[str, list[float]] = defaultdict(list)
        self._levelled: dict[str, list[float]] = defaultdict(list)
        self._dropped: dict[str, str] = {}
        self.tried: dict[Config, str] = {}
        """With the source of each."""
        self.dry_runs: dict[Config, DryRun] = {}

    def is_open(self, config: Config) -> bool:
        """False if it has clearly lost an earlier search, or would only repeat a program."""
        is_settled = config in self._losers or self._twins.is_likely(config)
        return config == self._space.start or not is_settled

    def measure(self, configs: list[Config]) -> None:
        """On a GPU the leaders run again, to show how far this batch has drifted."""
        anchors = self.ranking()[:_ANCHORS] if self._noisy else []
        sources = {config: self._space.source(config) for config in configs}
        self.tried |= sources
        dry_runs = self._judge.dry_run_variants(list(sources.values()))
        for config, dry_run in zip(sources, dry_runs, strict=True):
            self.dry_runs[config] = dry_run
            if dry_run.failure:
                self.drop(config, dry_run.failure.message.partition("\n")[0])
            elif not self._twins.is_news(config, dry_run):
                self.drop(config, "compiles to the same program as another config")
        if news := [source for source in sources.values() if source not in self._dropped]:
            self._time_quickly([*news, *(self.tried[config] for config in anchors)])

    def winners(self, among: list[Config]) -> list[Config]:
        """Those that beat the input by more than noise, the best first.

        If the input had a list of configs, its first is worth pinning too, and comes last.
        """
        start = self._space.start
        rivals = [config for config in among if config != start]
        if self._noisy and rivals:
            rivals = rivals[:_FINALISTS]
            sources = [self.tried[c] for c in (start, *rivals) if self.score(c) < inf]
            # Their times so far made them finalists, luck included, so they start afresh.
            for source in sources:
                self._levelled.pop(source, None)
            for _ in range(_FINAL_ROUNDS):
                self._time_quickly(sources)
        margin = Objective("measured" if self._noisy else "estimated").margin + _NOISE * self._noisy
        limit = self._time(self.tried[start]) / margin
        faster = sorted((c for c in rivals if self._time(self.tried[c]) < limit), key=self.score)
        return [*faster, start] if self._space.proposed and start in among else faster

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

    def trial(self, config: Config) -> QuickTime:
        source = self.tried[config]
        if source in self._dropped:
            return QuickTime(dropped=self._dropped[source])
        return QuickTime(time_us=median(self._times[source]))

    def _time(self, source: str) -> float:
        times = self._levelled[source]
        return geometric_mean(times) if times and source not in self._dropped else inf

    def _time_quickly(self, sources: list[str]) -> None:
        sources = list(dict.fromkeys(sources))
        times = {}
        for source, trial in zip(sources, self._judge.time_quickly(sources), strict=True):
            if trial.time_us:
                times[source] = trial.time_us
            elif source not in self._times:  # A leader outlives a batch that another one broke.
                self._dropped[source] = trial.dropped or "it got no time"
        drifts = [now / self._time(s) for s, now in times.items() if self._time(s) < inf]
        drift = geometric_mean(drifts) if drifts else 1.0
        for source, now in times.items():
            self._times[source].append(now)
            self._levelled[source].append(now / drift)


def _losers(space: Space, known: Sequence[TriedConfig]) -> set[Config]:
    labels = [knob.label for knob in space.knobs]
    limit = _OUT_OF_THE_RUNNING * min((each.time_us or inf for each in known), default=inf)
    return {
        tuple(each.config[label] for label in labels)
        for each in known
        if each.config.keys() == set(labels) and (each.time_us or inf) > limit
    }
