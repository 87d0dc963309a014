"""A run's events in the terminal, as they happen."""

from typing import Any, Self

from rich.console import Console
from rich.text import Text

from flopsmith.agents.attempt import Attempt
from flopsmith.judge.verdict import Verdict
from flopsmith.profiler.units import time_text
from flopsmith.report.result import Spend
from flopsmith.report.text import printable, speed_text
from flopsmith.report.verdict import say, show_first_line

_STYLES = {"failed": "red", "slow": "yellow", "good": "green"}
_LONGEST_REASON = 200


class Progress:
    """On a terminal the present step is one line that changes; in a pipe each step is a line."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._status = console.status(Text("starting the sandbox"))
        self._spent = ""

    def __enter__(self) -> Self:
        self._status.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._status.stop()

    def show(self, event: dict[str, Any]) -> None:
        console = self._console
        match event["event"]:
            case "started":
                named = [f"{name}: {event[name]}" for name in ("model", "device", "sandbox")]
                show_first_line([event["task"], *named], event["gaps"], console)
                if done := event["attempts"]:
                    say([f"after {done} attempt{'s' * (done > 1)}."], "Resumed", "bold", console)
            case "working":
                step = Text(printable(event["text"]) + self._spent, style="dim")
                self._status.update(step)
                if not console.is_terminal:
                    console.print(step, soft_wrap=True)
            case "spent":
                spend = Spend.model_validate(event["usage"])
                self._spent = f" [{spend}]" if spend != Spend() else ""
            case "baseline":
                verdict = Verdict.model_validate(event["verdict"])
                speed = verdict.speed
                time = f", {time_text(speed.time_us)}, {speed.basis}" if speed else ""
                say([f"correct{time}"], "Start", "bold", console)
                say(verdict.warnings, "Warning", "yellow", console)
            case "attempt":
                self._show_attempt(Attempt.model_validate(event["attempt"]))
            case "promoted":
                console.print(Text(f"Attempt {event['attempt']} is the best so far.", "green"))
            case "notice":
                say([event["text"]], "Note", "yellow", console)

    def _show_attempt(self, attempt: Attempt) -> None:
        outcome = speed_text(attempt.verdict.speed)
        if failure := attempt.verdict.failure:
            outcome = f"{failure.kind}: {_gist(failure.message)}"
        elif attempt.verdict.correct is None:
            outcome = "compiled, not run"
        label = f"Attempt {attempt.id}, {attempt.route}"
        say([f"{outcome}\n  {attempt.summary}"], label, _STYLES[attempt.route], self._console)


def show_task_event(task: str, event: dict[str, Any], console: Console) -> None:
    """For a benchmark, where several runs may speak at once: only the milestones."""
    match event["event"]:
        case "started":
            news = " | ".join(f"{name}: {event[name]}" for name in ("model", "device", "sandbox"))
        case "attempt":
            attempt = Attempt.model_validate(event["attempt"])
            failure = attempt.verdict.failure
            outcome = failure.kind if failure else speed_text(attempt.verdict.speed)
            news = f"attempt {attempt.id}, {attempt.route}: {outcome}"
        case "finished":
            news = event["stopped"]
        case "notice":
            news = event["text"]
        case _:
            return
    say([news], task, "bold", console)


def _gist(message: str) -> str:
    """The first line, and the second if the first only announces it."""
    first, _, rest = message.partition("\n")
    if first.endswith(":") and ". " not in first:
        first += " " + rest.strip().partition("\n")[0]
    return first[:_LONGEST_REASON]
