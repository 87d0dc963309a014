"""What a parameter search hands back."""

from pydantic import BaseModel

from flopsmith.judge.verdict import Basis, Trial

MOST_PROPOSED = 16
"""So many configs of each list in a kernel's file are tried, however short the search."""


class TriedConfig(Trial):
    config: dict[str, int]
    basis: Basis


class Tuning(BaseModel):
    source: str | None = None
    """It has passed the full check. None when nothing beat the input by more than noise."""
    summary: str
    """One line: what was changed, or why nothing was."""
    trials: list[TriedConfig] = []
    """The fastest first. Their times are for ranking, and are never a result."""

    def table(self, rows: int = 20) -> str:
        """The first trials as plain text, for a model or a log."""
        lines = [
            ", ".join(f"{name}={value}" for name, value in trial.config.items())
            + ": "
            + (trial.dropped or f"{trial.time_us:.1f} us ({trial.basis})")
            for trial in self.trials[:rows]
        ]
        if len(self.trials) > rows:
            lines.append(f"and {len(self.trials) - rows} more")
        return "\n".join(lines)
