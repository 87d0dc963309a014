"""The nodes around the rounds: before the first, after each, and after the last."""

from dataclasses import replace

from flopsmith.agents.attempt import in_rounds
from flopsmith.graph.context import JudgedKernel, Run
from flopsmith.graph.nodes.attempt import judge_again
from flopsmith.graph.peers import has_peers, judge_afresh, saying_if_untimed, start_peers
from flopsmith.graph.planning import OptimizerRounds, TranslatorRounds
from flopsmith.graph.publishing import amend_result, publish
from flopsmith.graph.state import State, Update
from flopsmith.judge.client import WrongStart
from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.report.result import Translation
from flopsmith.store.events import describe_trace
from flopsmith.store.replies import copy_replies
from flopsmith.store.run_folder import RESULT, START, TRANSLATION
from flopsmith.tuner.by_workload import join_fastest
from flopsmith.tuner.tune import replaces


def baseline(run: Run, state: State) -> Update:
    """Judges the starting kernel like any other. A run that is between rounds resumes here too."""
    run.events.working("checking the task and its starting kernel")
    if run.settings.translate and (lack := run.task_judge.missing_compiler()):
        raise EnvironmentFault(lack)
    start = run.start()
    if start.verdict.failure:
        raise WrongStart(run.manifest.task.name, start.verdict.failure)
    # A region's start is the model's own code. Its prompts can be answered here for a GPU's use.
    is_for_later = run.manifest.task.to_beat and not run.models.author
    if start.verdict.correct is None and not is_for_later:
        raise EnvironmentFault(
            f"The starting kernel compiles, but cannot be run without a GPU. "
            f"{start.verdict.unchecked[-1]}\nRun this task on a machine with a GPU."
        )
    if run.models.replayed and not (run.folder.path / RESULT).exists():
        copy_replies(run.models.replayed, run.folder)
    run.folder.write(START, start.source)
    run.events.send("baseline", verdict=start.verdict.model_dump(mode="json"))
    start_peers(run)
    if run.best().id == 0:
        _tune_start(run)
    folder = str(run.folder.path)
    update = {"folder": folder, "translating": False, **_settle_optimizer(run, folder)}
    # A thread that is used again must not pass off its last result as this run's.
    return update | {"result": {}} if state.get("result") else update


def settle(run: Run, state: State) -> Update:
    """Keeps the last round's gain, and plans the next."""
    settle_agent = _settle_translator if state["translating"] else _settle_optimizer
    return settle_agent(run, state["folder"])


def polish(run: Run, state: State) -> Update:
    """A thorough parameter search on the winner, unless that is how it was found.

    It is then joined with any attempt that is faster at some of the shapes.
    """
    best = run.best()
    if run.models.is_builtin or not (run.settings.tune and run.settings.optimize):
        # What an earlier search found still counts, such as a pinned config that is merely as fast.
        tuning = run.earlier_search(best.source, "thorough")
    else:
        tuning = run.search(best.source, "thorough", best.source)
    source, changes = best.source, [best.tuning]
    if tuning and tuning.source and replaces(run.judge.check(tuning.source, source), source):
        source, changes = tuning.source, [*changes, tuning.summary]
    if joined := _with_gains_of_others(run, source):
        source, changes = joined[0], [*changes, f"took other attempts at {'; '.join(joined[1])}"]
    summary = "; then ".join(filter(None, changes))
    return {"finalist": None if source == best.source else {"source": source, "summary": summary}}


def _with_gains_of_others(run: Run, source: str) -> tuple[str, list[str]] | None:
    """The winner, joined with the attempts that are faster at some shapes, if that pays."""
    if len(run.judge.setup.workloads) == 1:
        return None
    own, gains = run.judge.check(source, run.best().source).speed, {}
    for attempt in run.attempts():
        speed = attempt.verdict.speed
        if own and speed and speed.workloads and not speed.is_barred:
            pairs = zip(speed.workloads, own.workloads, strict=False)
            gains[run.kernel(attempt.id).source] = [a.score / b.score for a, b in pairs]
    joined = join_fastest(run.judge.setup, source, gains) if own and own.workloads else None
    return joined if joined and run.judge.check(joined[0], source).beats_best else None


def confirm(run: Run, state: State) -> Update:
    """Reports the best kernel that is still right, and still faster, in a fresh process."""
    rounds = OptimizerRounds(run)
    confirmed, notes = rounds.confirm(rounds.finalists(state["finalist"]))
    winner = confirmed or _start_against_peers(run)
    winner = replace(winner, verdict=saying_if_untimed(run, winner.verdict))
    status = "running" if run.settings.translate else "done"
    result = publish(run, winner, status=status, stopped=state["stopped"], notes=notes)
    speed = winner.verdict.speed
    speedup = speed.model_dump(include={"speedup", "basis"}) if speed else {}
    describe_trace(task=result.task, target=run.device.target, **speedup)
    if run.settings.translate:
        return {"translating": True, **_settle_translator(run, state["folder"])}
    run.events.send("finished", stopped=result.stopped, best=winner.id, **speedup)
    return {"result": result.model_dump(mode="json")}


def _start_against_peers(run: Run) -> JudgedKernel:
    """Where nothing beat the start, `torch.compile` still may."""
    start = run.start()
    if has_peers(run):
        run.events.working("timing the start against torch.compile")
        if (verdict := judge_afresh(run, start.source)).speed:
            return replace(start, verdict=verdict)
    return start


def deliver(run: Run, state: State) -> Update:
    """Reports the fastest translation that passes again in a fresh process."""
    earlier_notes, rounds = amend_result(run).notes, TranslatorRounds(run)
    winner, notes = rounds.confirm(rounds.finalists())
    fields: Update = {} if run.settings.optimize else {"stopped": state["stopped"]}
    translation = winner and Translation(
        file=TRANSLATION, verdict=winner.verdict, attempt=winner.id
    )
    if winner:
        run.folder.write(TRANSLATION, winner.source)
    else:
        notes.append(f"No translation passed: {state['stopped']}.")
    notes = earlier_notes + notes
    result = amend_result(run, status="done", translation=translation, notes=notes, **fields)
    run.events.send("finished", stopped=result.stopped, best=result.best.attempt)
    return {"result": result.model_dump(mode="json")}


def take_up(run: Run) -> None:
    """What comes before the first node of any call of the graph."""
    describe_trace(task=run.manifest.task.name, target=run.device.target, model=run.models.name)
    _retime_if_moved(run)


def _retime_if_moved(run: Run) -> None:
    """Judges the optimizer's kernels again, since times from one card say nothing about another."""
    if run.attempts() and run.manifest.device != run.device:
        run.events.notice("The card, torch or Triton has changed, so the kernels are timed again.")
        run.folder.amend(device=None)  # Stopped half-way, the times are of neither card.
        _tune_start(run)
        for siblings in in_rounds(run.attempts()):
            for attempt in siblings:
                if attempt.file and (attempt.verdict.failure is None or attempt.rating):
                    run.events.working(f"timing attempt {attempt.id} again")
                    judge_again(run, attempt)
            run.promote(siblings[0].round)
        publish(run, run.best())
    run.folder.amend(device=run.device)


def _tune_start(run: Run) -> None:
    """Gives new kernels a tuned one to beat, so that they get no credit for parameters."""
    has_rivals = not run.models.is_builtin or run.given_kernel is not None
    if run.settings.tune and run.settings.optimize and has_rivals:
        start = run.start()
        if start.verdict.correct:
            run.search(start.source, "brief", start.source)


def _settle_optimizer(run: Run, folder: str) -> Update:
    attempts = run.attempts()
    if attempts and (winner := run.promote(attempts[-1].round)):
        run.events.send("promoted", attempt=winner.id)
    publish(run, run.best())
    return OptimizerRounds(run).plan(folder)


def _settle_translator(run: Run, folder: str) -> Update:
    # Only now is the Triton kernel known that they are held to. So one that was only compiled on a
    # laptop is run once its folder reaches a GPU.
    judge = run.judge_for("translator")
    for attempt in run.attempts("translator"):
        verdict = attempt.verdict
        if not verdict.failure and judge.check(run.kernel(attempt.id).source) != verdict:
            stored = judge_again(run, attempt).model_dump(mode="json")
            run.events.send("attempt", attempt=stored, evaluator_fallback=None)
    amend_result(run)
    return TranslatorRounds(run).plan(folder)
