"""Judges a run's winner again before it is exported, with today's judge and without timing."""

from contextlib import closing

from flopsmith.export.bundle import Judged, card_of_the_run
from flopsmith.formats.task import TaskSources
from flopsmith.graph.judges import Judges
from flopsmith.judge.client import SandboxedJudge
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.failures import Failure
from flopsmith.report.result import Result
from flopsmith.sandbox.interface import Place
from flopsmith.store.settings import Settings


def judge_again(
    task: TaskSources,
    result: Result,
    winner: str,
    was_judged: bool,
    settings: Settings,
    judges: Judges,
) -> Judged:
    """Raises `UsageError` if the winner fails. `was_judged` is false if it has been edited."""
    pool, stored = judges.pool(settings), result.best.verdict.domain
    connection = pool.take(Place())
    try:
        has_gpu = connection.machine.device is not None
    finally:
        pool.put_back(connection)
    lacks_the_gpu = result.device.present and not has_gpu
    try:
        target = None if has_gpu else card_of_the_run(result).target
        with closing(SandboxedJudge.of(task, pool, target, settings.timeout)) as judge:
            evaluation = judge.check_untimed(winner)
    except UsageError as error:
        return Judged(stored, not_judged=str(error).partition("\n")[0])
    failure = evaluation.failure
    if failure and not _is_the_machines(failure, lacks_the_gpu):
        where = f", line {failure.line}" if failure.line else ""
        raise UsageError(
            f"{result.best.file} fails the judge ({failure.code}{where}), so nothing was exported: "
            f"{failure.message}\nMend it, or start a new run."
        )
    if not evaluation.correct:
        reason = failure.message if failure else "it cannot run without a GPU"
        return Judged(stored, evaluation.dropped, reason)
    # The interpreter has time for fewer calls than the run's GPU made.
    domain = stored if stored and was_judged and lacks_the_gpu else evaluation.domain
    return Judged(domain, evaluation.dropped)


def _is_the_machines(failure: Failure, lacks_the_gpu: bool) -> bool:
    """The sizes of a run on a GPU may be too much for the interpreter."""
    return failure.code == "needs_compiler" or (lacks_the_gpu and failure.kind == "timeout")
