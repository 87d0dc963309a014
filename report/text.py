"""Words and figures that several views share."""

import re

from flopsmith.judge.verdict import Ratio, Speed
from flopsmith.profiler.units import time_text

ALLOWED_UNITS = 3
"""Of error, as in the referee, which cannot be imported without torch."""
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Replaces control characters, with which a model or a candidate could steer the terminal."""
    return _CONTROL.sub("?", text)


def ratio_text(ratio: Ratio | None) -> str:
    if ratio is None:
        return "-"
    interval = "" if ratio.low is None else f" ({ratio.low:.2f} to {ratio.high:.2f})"
    return f"{ratio.speedup:.2f}x{interval}"


def speed_text(speed: Speed | None) -> str:
    if speed is None:
        return "no time"
    text = f"{ratio_text(speed)}, {time_text(speed.time_us)}, {speed.basis}"
    if speed.stress and speed.depends_on_the_data:
        text += f", but only {speed.stress.speedup:.2f}x {speed.stress.data}"
    elif losses := [at for at in speed.losses if at.standing == "slower"]:
        worst = min(losses, key=lambda at: at.speedup)
        text += f", but {worst.speedup:.2f}x at {worst.label}"
    return text
