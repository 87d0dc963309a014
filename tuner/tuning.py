"""What a parameter search hands back."""

from pydantic import BaseModel, Field

from flopsmith.profiler.units import shortened
from flopsmith.protocol.objective import Basis

MOST_PROPOSED = 16
"""So many configs of each list in a kernel's file are tried, however short the search."""

_LONGEST_REASON = 120


class TriedConfig(BaseModel):
    time_us: float | None = None
    dropped: str | None = None
    """Why it has no time."""
    config: dict[str, int]
    basis: Basis
    footprint: str = ""
    """What its largest launch takes of a unit, which often explains its time."""


class Tuning(BaseModel):
    source: str | None = None
    """It has passed the full check. None when there was nothing to pin, and no gain."""
    summary: str
    """One line: what was changed, or why nothing was."""
    trials: list[TriedConfig] = []
    """The fastest first. Their times are for ranking, and are never a result."""
    failed_a_check: bool = Field(default=False, exclude_if=lambda value: not value)
    """A faster config failed the full check, which the kernel itself may not have had."""
    cut_short: bool = False
    """Its time ran out before its count of configs did."""

    def table(self, rows: int = 20) -> str:
        """The first trials as plain text, for a model or a log."""
        lines = [_row(trial) for trial in self.trials[:rows]]
        if len(self.trials) > rows:
            lines.append(f"and {len(self.trials) - rows} more")
        return "\n".join(lines)


def _row(trial: TriedConfig) -> str:
    values = ", ".join(f"{name}={value}" for name, value in trial.config.items())
    if trial.dropped:
        return f"{values}: {shortened(trial.dropped, _LONGEST_REASON)}"
    footprint = f"; {trial.footprint}" if trial.footprint else ""
    return f"{values}: {trial.time_us:.1f} us ({trial.basis}){footprint}"
