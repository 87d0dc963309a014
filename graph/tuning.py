"""Parameter searches, each made once."""

from flopsmith.agents.tuner.tune import Effort, tune
from flopsmith.agents.tuner.tuning import Tuning
from flopsmith.graph.context import Run
from flopsmith.graph.tracing import traced


def search_parameters(run: Run, source: str, effort: Effort, best: str) -> Tuning:
    def search() -> Tuning:
        judge = run.judge.against(best)
        tuning = tune(judge, source, effort, lambda text: run.events.working(f"tuner: {text}"))
        found = tuning.model_dump(mode="json", exclude={"source"})
        run.events.send("tuned", effort=effort, **found)
        return tuning

    if spent := run.budget.out_of_time():
        return earlier_search(run, source, effort) or Tuning(summary=spent)
    inputs = {"kernel": source, "effort": effort}
    return run.judge.once("tune", [source, effort], Tuning, lambda: traced("tuner", inputs, search))


def earlier_search(run: Run, source: str, effort: Effort) -> Tuning | None:
    return run.judge.recall("tune", [source, effort], Tuning)
