"""The nodes around the rounds: before the first, after each, and after the last."""

from typing import Any

from flopsmith.graph.context import Kernel, Run
from flopsmith.graph.nodes.translation import plan_translation
from flopsmith.graph.planning import next_branches, reason_to_stop
from flopsmith.graph.publishing import publish
from flopsmith.graph.stand_ins import copy_replies
from flopsmith.graph.state import State
from flopsmith.graph.tuning import search_parameters, tune_start
from flopsmith.judge.client import WrongStart
from flopsmith.judge.verdict import Verdict
from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.store.events import describe_trace
from flopsmith.store.folder import RESULT, START
from flopsmith.tuner.tune import replaces

Update = dict[str, Any]

_MAX_CONFIRMATIONS = 5


def baseline(run: Run, state: State) -> Update:
    """Judges the starting kernel like any other. A run that is between rounds resumes here too."""
    run.events.working("checking the task and its starting kernel")
    if run.settings.translate and (lack := run.judge.judge.missing_compiler()):
        raise EnvironmentFault(lack)
    start = run.start()
    if start.verdict.failure:
        raise WrongStart(run.manifest.task.name, start.verdict.failure)
    if start.verdict.correct is None:
        raise EnvironmentFault(
            f"The starting kernel compiles, but cannot be run without a GPU. "
            f"{start.verdict.unchecked[-1]}\nRun this task on a machine with a GPU."
        )
    if run.cast.replayed and not (run.folder.path / RESULT).exists():
        copy_replies(run.cast.replayed, run.folder)
    run.folder.write(START, start.source)
    run.events.send("baseline", verdict=start.verdict.model_dump(mode="json"))
    if run.best().id == 0:
        tune_start(run)
    return {"folder": state["folder"], "translating": False, **_settle_optimizer(run, state)}


def settle(run: Run, state: State) -> Update:
    """Keeps the last round's gain, and plans the next."""
    return plan_translation(run, state) if state["translating"] else _settle_optimizer(run, state)


def _settle_optimizer(run: Run, state: State) -> Update:
    attempts = run.attempts()
    if attempts and (winner := run.promote(attempts[-1].round)):
        run.events.send("promoted", attempt=winner.id)
    publish(run, run.best())
    stopped = reason_to_stop(run)
    return {"stopped": stopped, "branches": [] if stopped else next_branches(run, state["folder"])}


def polish(run: Run, state: State) -> Update:
    """A thorough parameter search on the winner, unless that is how it was found."""
    best = run.best()
    # What an earlier search found still counts. A pinned config that is merely as fast is such.
    if run.cast.is_builtin or not (run.settings.tune and run.settings.optimize):
        tuning = run.earlier_search(best.source, "thorough")
    else:
        tuning = search_parameters(run, best.source, "thorough", best.source)
    if not (tuning and tuning.source):
        return {"finalist": None}
    summary = "; then ".join(filter(None, [best.tuning, tuning.summary]))
    pays = replaces(run.judge.check(tuning.source, best.source), best.source)
    return {"finalist": {"source": tuning.source, "summary": summary} if pays else None}


def confirm(run: Run, state: State) -> Update:
    """Reports the best kernel that is still right, and still faster, in a fresh process."""
    winner, notes = run.start(), []
    for source, (number, tuning) in list(_contenders(run, state).items())[:_MAX_CONFIRMATIONS]:
        which = "the tuned winner" if tuning else f"attempt {number}"
        run.events.working(f"checking and timing {which} again, in a fresh process")
        verdict = run.judge.confirm(source)
        if replaces(verdict, winner.source) if tuning else verdict.beats_best:
            winner = Kernel(number, source, verdict, tuning)
            break
        notes.append(
            f"{which.capitalize()} was set aside when it was judged again: {_why(verdict)}"
        )
    status = "running" if run.settings.translate else "done"
    result = publish(run, winner, status=status, stopped=state["stopped"], notes=notes)
    speed = winner.verdict.speed
    speedup = speed.model_dump(include={"speedup", "basis"}) if speed else {}
    describe_trace(task=result.task, target=run.device.target, **speedup)
    if run.settings.translate:
        return {"translating": True, **plan_translation(run, state)}
    run.events.send("finished", stopped=result.stopped, best=winner.id, **speedup)
    return {"result": result.model_dump(mode="json")}


def _why(verdict: Verdict) -> str:
    if verdict.failure:
        return verdict.failure.message
    if verdict.speed and verdict.speed.depends_on_the_data:
        return verdict.warnings[0]
    return "its gain did not clear the noise."


def _contenders(run: Run, state: State) -> dict[str, tuple[int, str | None]]:
    """Sources, each with its attempt and closing search: the best first, then its runners-up."""
    best, contenders = run.best(), dict[str, tuple[int, str | None]]()
    if finalist := state["finalist"]:
        contenders[finalist["source"]] = best.id, finalist["summary"]
    if best.id or best.tuning:
        contenders[best.source] = best.id, best.tuning
    verdicts = {0: run.kernel(0).verdict} if run.kernel(0).tuning else {}
    verdicts |= {each.id: each.verdict for each in run.attempts() if _over_start(each.verdict)}
    for number in sorted(verdicts, key=lambda number: -_over_start(verdicts[number])):
        kernel = run.kernel(number)
        contenders.setdefault(kernel.source, (number, kernel.tuning))
    return contenders


def _over_start(verdict: Verdict) -> float:
    """0 unless the gain clears the noise."""
    return verdict.speed.speedup if verdict.speed and verdict.beats_start else 0
