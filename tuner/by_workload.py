"""Finds the fastest kernel at each of a task's workloads, and joins them into one file."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain, islice, zip_longest
from math import inf
from statistics import geometric_mean

from flopsmith.judge.interface import Judge
from flopsmith.profiler.roofline import Setup
from flopsmith.pysource.dataflow import Unreadable
from flopsmith.tuner.dispatch import Plan, Times, plan_dispatch
from flopsmith.tuner.joining import CannotJoin, describe_branch, join, kernel_at
from flopsmith.tuner.neighbours import Searched, head_start
from flopsmith.tuner.search import TriedConfig
from flopsmith.tuner.tune import Effort, Search, Tuning, tune, why_nothing
from flopsmith.tuner.validation import first_line

_SHARE_OF_AN_END = 0.6
"""Of one search's budget, for the smallest workload and for the largest."""
_SHARE_OF_THE_REST = 1.2
_LEAST_SHARE = 0.2
_TIMINGS_ON_A_GPU = 2
_MOST_PLANS = 4


def tune_workloads(
    judge: Judge,
    source: str,
    effort: Effort,
    on_progress: Callable[[str], None] | None = None,
    *,
    scale: float = 1,
    known: Sequence[TriedConfig] = (),
) -> Tuning:
    """As `tune`, with a search at each workload. They share one cache of compiled kernels."""
    setup, say = judge.setup, on_progress or (lambda _: None)
    if len(setup.workloads) == 1:
        return tune(judge, source, effort, say, scale=scale, known=known)
    own = [kernel_at(setup, source, workload) for workload in setup.workloads]
    by_size = sorted(range(len(own)), key=lambda at: setup.workloads[at].work.input_bytes)
    searches: dict[int, Search] = {}
    reason, ends = "", [by_size[-1], by_size[0]]
    share = min(max(_SHARE_OF_THE_REST / max(len(own) - 2, 1), _LEAST_SHARE), _SHARE_OF_AN_END)
    for at in [*ends, *_middles_first(by_size[1:-1])]:
        budget = scale * (_SHARE_OF_AN_END if at in ends else share)
        try:
            search = Search(judge, own[at], effort, budget, known, at)
        except Unreadable as error:
            reason = first_line(str(error))
            continue
        place = by_size.index(at)
        neighbours = (
            Searched(setup.workloads[other], searches[other].trials())
            for side in (reversed(by_size[:place]), by_size[place + 1 :])
            for other in islice(filter(searches.__contains__, side), 1)
        )
        search.run(say, head_start(setup.workloads[at], list(neighbours)))
        searches[at], own[at] = search, search.space.source(search.space.start)
    if not searches:
        return Tuning(summary=f"not tuned: {reason}")
    finals = _Finals(judge, source, own, searches, say)
    found, summary = finals.joined() or (None, "")
    ranked = zip_longest(*(searches[at].trials() for at in sorted(searches)))
    trials = [trial for trial in chain.from_iterable(ranked) if trial]
    return Tuning(
        source=found,
        summary=summary or why_nothing(finals.refusals, trials),
        trials=trials,
        failed_a_check=found is None and bool(finals.refusals),
        cut_short=any(search.cut_short for search in searches.values()),
    )


def _middles_first(items: list[int]) -> list[int]:
    if not items:
        return []
    middle = len(items) // 2
    return [items[middle], *_middles_first(items[:middle]), *_middles_first(items[middle + 1 :])]


def join_fastest(
    setup: Setup, best: str, gains: Mapping[str, Sequence[float]]
) -> tuple[str, list[str]] | None:
    """`best`, with another kernel wherever that is faster; and the labels of those workloads.

    `gains` has each other kernel's speedup over `best` at every workload.
    """
    times = []
    for at, workload in enumerate(setup.workloads):
        times.append({kernel_at(setup, best, workload): 1.0})
        for source, speedups in gains.items():
            times[at].setdefault(kernel_at(setup, source, workload), 1 / speedups[at])
    plan = plan_dispatch(setup.workloads, times)
    taken = {at: b.source for branches in plan.values() for b in branches for at in b.workloads}
    changed = [at for at in sorted(taken) if taken[at] != next(iter(times[at]))]
    try:
        return (
            (join(setup, plan), [setup.workloads[at].label for at in changed]) if changed else None
        )
    except CannotJoin:
        return None


class _Finals:
    """Times every search's winner at every workload, and checks the file that joins the best."""

    def __init__(
        self,
        judge: Judge,
        source: str,
        own: list[str],
        searches: dict[int, Search],
        say: Callable[[str], None],
    ) -> None:
        """`own` has what `source` runs at each workload, with its lists of configs pinned."""
        self._judge, self._source, self._own = judge, source, own
        self._searches, self._say, self._setup = searches, say, judge.setup
        self._finds = {at: search.fastest() for at, search in searches.items()}
        self._passed: set[str] = set()
        self.refusals: list[str] = []

    def joined(self) -> tuple[str, str] | None:
        """The file, which has passed the full check, and what was changed in it."""
        # The interpreter runs only small shapes, and so needs to see each branch by itself.
        checks_branches = not self._setup.has_gpu
        for _ in range(_MOST_PLANS):
            if not any(self._finds.values()):
                return None
            plan, source = self._plan()
            if source is None or source == self._source:
                return None
            if checks_branches and not self._all_pass(plan):
                continue
            self._say("checking the configs of all shapes together")
            verdict = self._judge.check(source)
            if verdict.correct:
                return source, self._summary(plan)
            self.refusals.append(first_line(verdict.failure.message) if verdict.failure else "")
            if checks_branches or self._all_pass(plan):
                return None
        return None

    def _plan(self) -> tuple[Plan, str | None]:
        self._say("timing each shape's config at the other shapes")
        times = [self._times(at) for at in range(len(self._own))]
        plan = plan_dispatch(self._setup.workloads, times)
        for tried in (plan, plan_dispatch(self._setup.workloads, times, most=1)):
            try:
                return tried, join(self._setup, tried)
            except CannotJoin:
                continue
        return plan, None

    def _times(self, at: int) -> Times:
        workloads = self._setup.workloads
        alike = (
            s for n, s in self._finds.items() if workloads[n].function == workloads[at].function
        )
        sources = list(dict.fromkeys([self._own[at], *filter(None, alike)]))
        count = _TIMINGS_ON_A_GPU if self._setup.has_gpu else 1
        timings = zip(*(self._judge.time_quickly(sources, at) for _ in range(count)), strict=True)
        times = [geometric_mean(quick.time_us or inf for quick in own) for own in timings]
        if times[0] == inf:  # Nothing can be shown to be as fast as what has no time.
            return {sources[0]: 1.0}
        return {source: time for source, time in zip(sources, times, strict=True) if time < inf}

    def _all_pass(self, plan: Plan) -> bool:
        """Checks each branch's kernel alone. One that fails gives way to its search's next."""
        used = (branch.source for branches in plan.values() for branch in branches)
        for source in [s for s in dict.fromkeys(used) if s not in (*self._passed, *self._own)]:
            search = next(self._searches[at] for at, find in self._finds.items() if find == source)
            # A branch may rely on its condition, and then only the whole file can be judged.
            untuned = search.space.source(search.space.start)
            if self._judge.check(source).correct or not self._judge.check(untuned).correct:
                self._passed.add(source)
                continue
            found = search.validate(self._say)
            self.refusals += found.refusals
            for at, other in self._searches.items():
                other.avoid(source, [knob.label for knob in found.left_alone])
                self._finds[at] = other.fastest()
            return False
        return True

    def _summary(self, plan: Plan) -> str:
        parts = []
        for function, branches in plan.items():
            for branch in branches:
                finder = next((at for at, s in self._finds.items() if s == branch.source), None)
                change = "" if finder is None else self._searches[finder].describe(branch.source)
                when = describe_branch(function, branch) if len(branches) > 1 else ""
                where = " ".join(filter(None, [function * (len(plan) > 1), when]))
                parts.append(": ".join(filter(None, [where, change or "as it was"])))
        return "; ".join(parts)
