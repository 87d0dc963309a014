"""A batched pattern search: seeds first, then the untried steps around the fastest configs."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain
from math import inf
from statistics import geometric_mean, median
from typing import NamedTuple

from pydantic import BaseModel, Field

from flopsmith.judge.interface import Judge
from flopsmith.profiler.cost import occupancy
from flopsmith.protocol.launches import DryRun
from flopsmith.protocol.machine import Card
from flopsmith.protocol.objective import Basis, Objective
from flopsmith.sandbox.gpu_lock import working_seconds
from flopsmith.tuner.space import Config, Move, Space

_BASES = 3
_WORTH_A_LOOK = 1.08
"""A runner-up this close to the leader may lie on the slope of a higher hill."""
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


class SearchBudget(NamedTuple):
    trials: int
    batch: int
    seconds: float
    """A safety net: the count of trials is what normally ends a search."""
    checks: int
    enough_us: float = 0
    """A config that is this fast ends the search."""


class TriedConfig(BaseModel):
    """One trial of a search, as it is stored and shown."""

    time_us: float | None = None
    dropped: str | None = None
    """Why it has no time."""
    config: dict[str, int]
    basis: Basis
    footprint: str = ""
    """What its largest launch takes of a unit, which often explains its time."""
    workload: str | None = Field(default=None, exclude_if=lambda label: label is None)
    """Where it was timed, if the task has several."""


class TrialHistory:
    """The times of the configs tried, made comparable across batches."""

    def __init__(
        self, judge: Judge, space: Space, known: Sequence[TriedConfig], at: int | None = None
    ) -> None:
        """`known` is from an earlier search on the same kernel. `at` is the workload to time."""
        self._judge, self._at = judge, at
        self._label = None if at is None else judge.setup.workloads[at].label
        self._space = space
        self._duplicates = _DuplicateBinaries()
        self._losers = _losers(space, [trial for trial in known if trial.workload == self._label])
        self._noisy = judge.setup.has_gpu
        self.basis: Basis = "measured" if self._noisy else "estimated"
        self._times: dict[str, list[float]] = defaultdict(list)
        self._levelled: dict[str, list[float]] = defaultdict(list)
        """The times of each source, less the drift of their batches."""
        self._dropped: dict[str, str] = {}
        self.tried: dict[Config, str] = {}
        """The source of each config that was tried."""
        self._dry_runs: dict[Config, DryRun] = {}

    def is_worth_trying(self, config: Config) -> bool:
        """False if it was tried, lost an earlier search, would repeat a binary, or cannot fit."""
        is_settled = config in self._losers or self._duplicates.is_likely(config)
        is_open = config not in self.tried and (config == self._space.start or not is_settled)
        return is_open and self._space.may_fit(config)

    def rule_out(self, configs: Iterable[Config]) -> None:
        self._losers.update(configs)

    def has_reached(self, time_us: float) -> bool:
        return any(self._time(source) <= time_us for source in self.tried.values())

    def measure(self, configs: list[Config]) -> None:
        """Compiles and times a batch. On a GPU the leaders run again, to show its drift."""
        anchors = self.ranking()[:_ANCHORS] if self._noisy else []
        sources = {config: self._space.source(config) for config in configs}
        self.tried |= sources
        dry_runs = self._judge.dry_run_variants(list(sources.values()), self._at)
        for config, dry_run in zip(sources, dry_runs, strict=True):
            self._dry_runs[config] = dry_run
            if dry_run.failure:
                self.drop(config, dry_run.failure.message.partition("\n")[0])
            elif not self._duplicates.is_new(config, dry_run):
                self.drop(config, "compiles to the same program as another config")
        if new := [source for source in sources.values() if source not in self._dropped]:
            self._time_quickly([*new, *(self.tried[config] for config in anchors)])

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
        margin = Objective(self.basis).margin + _NOISE * self._noisy
        limit = self._time(self.tried[start]) / margin
        faster = sorted((c for c in rivals if self._time(self.tried[c]) < limit), key=self.score)
        return [*faster, start] if self._space.listed and start in among else faster

    def ranking(self) -> list[Config]:
        """The configs that have a time, the best first."""
        return sorted((c for c in self.tried if self.score(c) < inf), key=self.score)

    def score(self, config: Config) -> float:
        """The config's time, raised a little for each change. Infinite without a time."""
        score = self._time(self.tried[config]) if config in self.tried else inf
        for knob, value in self._space.changes(config).items():
            choices = sorted(knob.choices)
            score *= _COST_OF_A_STEP ** abs(choices.index(value) - choices.index(knob.start))
            score *= _COST_OF_AN_AMD_OPTION if knob.kind == "amd" else 1
        return score

    def drop(self, config: Config, reason: str) -> None:
        self._dropped[self.tried[config]] = reason

    def trial(self, config: Config) -> TriedConfig:
        source = self.tried[config]
        return TriedConfig(
            time_us=None if source in self._dropped else median(self._times[source]),
            dropped=self._dropped.get(source),
            config={knob.label: value for knob, value in self._space.values(config).items()},
            basis=self.basis,
            footprint=_footprint(self._dry_runs[config], self._space.card),
            workload=self._label,
        )

    def _time(self, source: str) -> float:
        times = self._levelled[source]
        return geometric_mean(times) if times and source not in self._dropped else inf

    def _time_quickly(self, sources: list[str]) -> None:
        sources = list(dict.fromkeys(sources))
        times = {}
        for source, trial in zip(sources, self._judge.time_quickly(sources, self._at), strict=True):
            if trial.time_us:
                times[source] = trial.time_us
            elif source not in self._times:  # A leader outlives a batch that another one broke.
                self._dropped[source] = trial.dropped or "it got no time"
        drifts = [now / self._time(s) for s, now in times.items() if self._time(s) < inf]
        drift = geometric_mean(drifts) if drifts else 1.0
        for source, now in times.items():
            self._times[source].append(now)
            self._levelled[source].append(now / drift)


def search(
    space: Space, history: TrialHistory, budget: SearchBudget, on_batch: Callable[[], None]
) -> bool:
    """Fills the history, and returns False if time ran out first.

    The budget begins once the file's own configs have been tried.
    """
    own = list(dict.fromkeys([space.start, *space.proposed()])) if space.proposed() else []
    for first in range(0, len(own), budget.batch):
        history.measure(own[first : first + budget.batch])
        on_batch()
    deadline, most = working_seconds() + budget.seconds, budget.trials + len(history.tried)
    seeds, ratios = space.seeds(), dict.fromkeys(space.moves(), 1.0)
    first_seeds = [space.start, *seeds[: max(budget.batch - 1, budget.trials // 4)]]
    while (room := min(budget.batch, most - len(history.tried))) > 0:
        if history.has_reached(budget.enough_us):
            break
        origins: dict[Config, tuple[Config, Move]] = {}
        steps = _steps(space, history, ratios, origins)
        batch: list[Config] = []
        for config in chain(first_seeds, _combinations(space, history), steps, seeds):
            if config not in batch and history.is_worth_trying(config):
                batch.append(config)
            if len(batch) == room:
                break
        if not batch:
            break
        history.measure(batch)
        for config in origins.keys() & batch:
            base, move = origins[config]
            if history.score(base) < inf:
                ratios[move] = history.score(config) / history.score(base)
        on_batch()
        if working_seconds() > deadline:
            return len(history.tried) >= most
    return True


def _steps(
    space: Space,
    history: TrialHistory,
    ratios: dict[Move, float],
    origins: dict[Config, tuple[Config, Move]],
) -> Iterator[Config]:
    """The leaders' neighbours, by what each move gained last. Notes their `origins`."""
    ranking = history.ranking() or [space.start]
    for base in ranking[:_BASES]:
        if history.score(base) > history.score(ranking[0]) * _WORTH_A_LOOK:
            break
        for move in sorted(ratios, key=ratios.__getitem__):
            if (config := space.moved(base, move)) is not None:
                origins.setdefault(config, (base, move))
                yield config


def _combinations(space: Space, history: TrialHistory) -> Iterator[Config]:
    """The leader with each other launch at its own best, and the leader without AMD's options."""
    ranking = history.ranking() or [space.start]
    config = ranking[0]
    # Launch times add up, so gains that were found one launch at a time do too.
    for site in space.sites:
        own = space.knobs_of(site).keys()
        if not own & space.changes(config).keys():
            alone = (c for c in ranking if space.changes(c).keys() <= own)
            config = space.set(config, space.changes(next(alone, space.start)))
    yield config
    yield space.reset(ranking[0], [knob for knob in space.knobs if knob.kind == "amd"])


class _DuplicateBinaries:
    """Tells which configs compile to the same program, so that each program is timed once."""

    def __init__(self) -> None:
        self._first_of: dict[Hashable, Config] = {}
        self._seen: set[Config] = set()
        self._idle_steps: set[tuple[int, int, int]] = set()
        """A knob's place in a config, and two values of it that made no difference."""

    def is_new(self, config: Config, dry_run: DryRun) -> bool:
        self._seen.add(config)
        if not (dry_run.launches and all(launch.digest for launch in dry_run.launches)):
            return True
        launches = [(run.digest, run.grid, run.shape, run.repeats) for run in dry_run.launches]
        operators = [(op.name, op.bytes, op.shape, op.repeats) for op in dry_run.operators]
        first = self._first_of.setdefault((*launches, *operators), config)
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


def _losers(space: Space, known: Sequence[TriedConfig]) -> set[Config]:
    """The configs that were far behind in an earlier search."""
    labels = [knob.label for knob in space.knobs]
    limit = _OUT_OF_THE_RUNNING * min((trial.time_us or inf for trial in known), default=inf)
    return {
        tuple(trial.config[label] for label in labels)
        for trial in known
        if trial.config.keys() == set(labels) and (trial.time_us or inf) > limit
    }


def _footprint(dry_run: DryRun, card: Card) -> str:
    """What the largest launch takes of a unit, in words."""
    if not dry_run.launches:
        return ""
    launch = max(dry_run.launches, key=lambda launch: (launch.shared_bytes, launch.registers))
    spills = f", {launch.spills} spills" if launch.spills else ""
    return (
        f"{launch.registers} registers{spills}, {launch.shared_bytes // 1024} KiB shared, "
        f"{occupancy(launch, card).programs} a unit"
    )
