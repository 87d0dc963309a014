"""Whether a candidate holds at sizes that are too large to run: 32-bit offsets and tall grids."""

from concurrent.futures import Future, wait
from dataclasses import replace

from flopsmith.protocol.codec import plain
from flopsmith.protocol.domain import Domain
from flopsmith.protocol.failures import Refused
from flopsmith.protocol.runner import GrowSizes, SizeReport
from flopsmith.worker.arena import on_meta, rebuild
from flopsmith.worker.referee.inputs import Case
from flopsmith.worker.referee.lease import CHECK_IN_SECONDS, GpuLease
from flopsmith.worker.referee.open_task import OpenTask
from flopsmith.worker.referee.runners import DryRuns
from flopsmith.worker.sizes.limits import limits_on_inputs, tightest
from flopsmith.worker.task import is_rare

_MOST_SECONDS = 60.0


class SizeCheck:
    """Making one starts it, beside the compiles. It does nothing for a task without an original."""

    def __init__(self, task: OpenTask, source: str, dry_runs: DryRuns, seconds: float) -> None:
        self._task = task
        self._cases = _one_of_each_kind(task) if task.definition.original else []
        self._job: Future[SizeReport] | None = None
        if self._cases and not task.definition.is_original(source):
            shapes = [{k: plain(v) for k, v in case.shape.items()} for case in self._cases]
            request = GrowSizes(source, shapes)
            self._job = dry_runs.grow_sizes(request, min(seconds, _MOST_SECONDS))

    def enforce(self, lease: GpuLease) -> None:
        while self._job and not wait([self._job], CHECK_IN_SECONDS).done:
            lease.check_in()
        if self._job and (failure := self._job.result().failure):
            raise Refused.of(failure)

    def limiting(self, domain: Domain) -> Domain:
        """`domain`, with the sizes past which calls go to the original."""
        report = self._job.result() if self._job else SizeReport()
        limits, parameters = [*domain.limits, *report.limits], dict(domain.parameters)
        for layout in filter(None, map(self._task.outline, self._cases)):
            arguments = rebuild(layout, on_meta)
            how = arguments[-1]
            names = parameters.get(how["function"], [])
            parameters[how["function"]] = max(names, how["args"], key=len)
            limits += [] if report.is_whole else limits_on_inputs(arguments)
        return replace(domain, limits=tightest(limits), parameters=parameters)


def _one_of_each_kind(task: OpenTask) -> list[Case]:
    """For each signature, with and without gradients, its first timed shape or else its largest."""
    kinds: dict[object, Case] = {}
    for case in (*task.benches, *sorted(task.checks, key=lambda case: -case.elements)):
        if not is_rare(case.shape):
            kinds.setdefault((case.shape.get("call"), bool(case.shape.get("gradients"))), case)
    return list(kinds.values())
