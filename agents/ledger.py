"""What was tried, in a fixed amount of prompt however long the run."""

from collections.abc import Sequence

from flopsmith.agents.attempt import TUNING_MARK, Attempt
from flopsmith.profiler.units import shortened

_RECENT = 8
_EARLIER_WINS = 3


def ledger(attempts: Sequence[Attempt]) -> list[str]:
    earlier, recent = attempts[:-_RECENT], attempts[-_RECENT:]
    wins = [attempt for attempt in earlier if attempt.promoted][-_EARLIER_WINS:]
    omitted = len(earlier) - len(wins)
    note = [f"({omitted} earlier attempts are left out)"] if omitted else []
    return [*note, *map(_entry, [*wins, *recent])]


def _entry(attempt: Attempt) -> str:
    failure, speed = attempt.verdict.failure, attempt.verdict.speed
    if failure is not None:
        result = f"failed ({failure.kind}): {_one_line(failure.message, 100)}"
    else:
        result = f"{speed.speedup:.2f}x over the start ({speed.basis})" if speed else "not timed"
        if speed and speed.stress and speed.depends_on_the_data:
            result += f", not kept: only {speed.stress.speedup:.2f}x {speed.stress.data}"
        else:
            result += ", kept" if attempt.promoted else ", no gain on the best"
    idea = attempt.summary.partition(TUNING_MARK)[0]
    return f"#{attempt.id} {_one_line(idea, 240)} -> {result}"


def _one_line(text: str, limit: int) -> str:
    return shortened(" ".join(text.split()), limit)
