"""Whether the result of a search should take the place of the kernel that it came from."""

from flopsmith.agents.tuner.pinning import has_config_list
from flopsmith.judge.verdict import ESTIMATED_MARGIN, MEASURED_MARGIN, Verdict


def replaces(verdict: Verdict, original: str) -> bool:
    """`verdict` is against `original`. A pinned config only has to be as fast as a list of them."""
    return verdict.beats_best or (_is_no_slower(verdict) and has_config_list(original))


def _is_no_slower(verdict: Verdict) -> bool:
    if not verdict.correct or verdict.speed is None or verdict.speed.depends_on_the_data:
        return False
    ratio = verdict.speed.gain
    margin = MEASURED_MARGIN if verdict.speed.basis == "measured" else ESTIMATED_MARGIN
    return (ratio.high or ratio.speedup) * margin >= 1
