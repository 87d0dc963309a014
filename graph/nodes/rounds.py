"""The nodes around the rounds: before the first, after each, and after the last."""

from typing import Any

from flopsmith.graph.context import Kernel, Run
from flopsmith.graph.nodes.attempt import search_parameters
from flopsmith.graph.planning import next_branches, reason_to_stop
from flopsmith.graph.state import State
from flopsmith.graph.store.folder import START
from flopsmith.graph.tracing import describe_trace
from flopsmith.judge.client import WrongStart
from flopsmith.judge.verdict import Verdict
from flopsmith.worker.errors import EnvironmentFault

Update = dict[str, Any]


def baseline(run: Run, state: State) -> Update:
    """Judges the starting kernel like any other."""
    describe_trace(task=run.manifest.task.name, target=run.device.target, model=run.cast.name)
    run.events.working("checking the task and its starting kernel")
    start = run.kernel(0)
    if start.verdict.failure:
        raise WrongStart(run.manifest.task.name, start.verdict.failure)
    if start.verdict.correct is None:
        raise EnvironmentFault(
            f"The starting kernel compiles, but cannot be run without a GPU. "
            f"{start.verdict.unchecked[-1]}\nRun this task on a machine with a GPU."
        )
    run.folder.write(START, start.source)
    run.publish(start)
    run.events.send("baseline", verdict=start.verdict.model_dump(mode="json"))
    seconds = run.take_seconds()
    return {"folder": state["folder"], **_plan(run, seconds, reason_to_stop(run, seconds))}


def settle(run: Run, state: State) -> Update:
    """Promotes the round's fastest kernel if its gain clears the noise, and plans the next."""
    attempts = run.attempts()
    last = [each for each in attempts if each.round == attempts[-1].round]
    winners = [each for each in last if each.verdict.beats_best]
    if winners and not any(each.promoted for each in last):
        winner = max(winners, key=lambda each: _gain(each.verdict))
        run.record(winner.model_copy(update={"promoted": True}))
        run.events.send("promoted", attempt=winner.id)
    run.publish(run.best())
    seconds = state["seconds"] + run.take_seconds()
    done = "the parameter search is done" if run.cast.is_builtin else None
    return _plan(run, seconds, done or reason_to_stop(run, seconds))


def polish(run: Run, state: State) -> Update:
    """A thorough parameter search on the winner, unless that is how it was found."""
    if run.cast.is_builtin or not run.settings.tune:
        return {"finalist": None}
    best = run.best().source
    tuning = search_parameters(run, best, "thorough")
    gains = tuning.source is not None and run.judge.check(tuning.source, best).beats_best
    return {"finalist": tuning.model_dump(include={"source", "summary"}) if gains else None}


def confirm(run: Run, state: State) -> Update:
    """Reports the best kernel that is still right, and still faster, in a fresh process."""
    promoted = [run.kernel(each.id) for each in reversed(run.attempts()) if each.promoted]
    contenders: list[tuple[int, str, str | None]] = [(e.id, e.source, None) for e in promoted]
    if finalist := state.get("finalist"):
        contenders.insert(0, (run.best().id, finalist["source"], finalist["summary"]))
    winner, tuned, notes = run.kernel(0), None, []
    for number, source, tuning in contenders:
        run.events.working("checking and timing the winner again, in a fresh process")
        verdict = run.judge.confirm(source)
        if verdict.beats_best:
            winner, tuned = Kernel(number, source, verdict), tuning
            break
        why = verdict.failure.message if verdict.failure else "its gain did not clear the noise."
        which = "The tuned winner" if tuning else f"Attempt {number}"
        notes.append(f"{which} was set aside when it was judged again: {why}")
    result = run.publish(winner, tuned, status="done", stopped=state["stopped"], notes=notes)
    speedup = (
        winner.verdict.speed.model_dump(include={"speedup", "basis"})
        if winner.verdict.speed
        else {}
    )
    describe_trace(task=result.task, target=run.device.target, **speedup)
    run.events.send("finished", stopped=result.stopped, best=winner.id, **speedup)
    return {"result": result.model_dump(mode="json")}


def _plan(run: Run, seconds: float, stopped: str | None) -> Update:
    return {
        "seconds": seconds,
        "stopped": stopped,
        "branches": [] if stopped else next_branches(run),
    }


def _gain(verdict: Verdict) -> float:
    assert verdict.speed
    return (verdict.speed.over_best or verdict.speed).speedup
