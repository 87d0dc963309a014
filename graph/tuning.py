"""Parameter searches, each made once."""

from flopsmith.graph.context import Run
from flopsmith.store.events import traced
from flopsmith.tuner.tune import Effort, Tuning, tune

_SCALE = {"quick": 0.5, "normal": 1, "thorough": 3}


def tune_start(run: Run) -> None:
    """Gives the model a tuned kernel to beat, so that it gets no credit for parameters."""
    if run.settings.tune and run.settings.optimize and not run.cast.is_builtin:
        start = run.start()
        if start.verdict.correct:
            search_parameters(run, start.source, "brief", start.source)


def search_parameters(run: Run, source: str, effort: Effort, best: str) -> Tuning:
    def search() -> Tuning:
        earlier = run.last_search(source)
        tuning = tune(
            run.judge.against(best),
            source,
            effort,
            lambda text: run.events.working(f"tuner: {text}"),
            scale=_SCALE[run.settings.effort],
            known=earlier.trials if earlier else (),
        )
        if tuning.source:
            run.judge.once("origin", [tuning.source], Tuning, lambda: tuning)
        found = tuning.model_dump(mode="json", exclude={"source"})
        run.events.send("tuned", search=effort, **found)
        if tuning.cut_short and effort == "thorough":
            run.events.send("notice", text=_cut_short(run, tuning))
        return tuning

    if spent := run.budget.out_of_time():
        return run.earlier_search(source, effort) or Tuning(summary=spent)
    inputs, key = {"kernel": source, "effort": effort}, run.search_key(source, effort)
    return run.judge.once("tune", key, Tuning, lambda: traced("tuner", inputs, search))


def _cut_short(run: Run, tuning: Tuning) -> str:
    remedy = "" if run.settings.effort == "thorough" else " --effort thorough gives it longer."
    return f"The parameter search ran out of time after {len(tuning.trials)} configs.{remedy}"
