"""Words and figures that several views share."""

import re
import unicodedata

from flopsmith.agents.attempt import Attempt, Route
from flopsmith.judge.verdict import Ratio, Speed, Wall
from flopsmith.profiler.units import time_text

ALLOWED_UNITS = 3
"""Of error, as in the referee, which cannot be imported without torch."""
_UNUSUAL = re.compile(r"[^\t\n -~]")
_UNSEEN = ("Cc", "Cf", "Cs", "Zl", "Zp")
"""Unicode's controls, marks that hide or reorder text, surrogates and separators of lines."""


def printable(text: str) -> str:
    """Spells out the characters that steer a terminal, or make code read as other code."""

    def shown(found: re.Match[str]) -> str:
        is_unseen = unicodedata.category(found[0]) in _UNSEEN
        return f"\\u{ord(found[0]):04x}" if is_unseen else found[0]

    return _UNUSUAL.sub(shown, text)


def outcome_of(attempt: Attempt) -> tuple[str, Route]:
    """A word for how it did against the kernel to beat, and the route whose colour that has.

    The route itself only chooses the feedback: a gain of 1.2x takes the route `slow`.
    """
    verdict = attempt.verdict
    if verdict.failure:
        return "failed", "failed"
    if verdict.speed is None:
        return "untimed", "slow"
    if verdict.beats_best:
        return "faster", "good"
    standing = verdict.speed.gain.standing
    return {"faster": "uneven", "level": "no gain", "slower": "slower"}[standing], "slow"


def ratio_text(ratio: Ratio | Wall | None) -> str:
    if ratio is None:
        return "-"
    interval = "" if ratio.low is None else f" ({ratio.low:.2f} to {ratio.high:.2f})"
    return f"{ratio.speedup:.2f}x{interval}"


def compiled_name(speed: Speed) -> str:
    return f"torch.compile ({speed.compiled_with})" if speed.compiled_with else "torch.compile"


def speed_text(speed: Speed | None) -> str:
    if speed is None:
        return "no time"
    text = f"{ratio_text(speed)}, {time_text(speed.time_us)}, {speed.basis}"
    if speed.stress and speed.depends_on_the_data:
        text += f", but only {speed.stress.speedup:.2f}x {speed.stress.data}"
    elif speed.needs_too_much_memory:
        text += f", but with {speed.memory_ratio:.2f}x the peak memory"
    elif losses := [at for at in speed.losses if at.standing == "slower"]:
        worst = min(losses, key=lambda at: at.speedup)
        text += f", but {worst.speedup:.2f}x at {worst.label}"
    return text
