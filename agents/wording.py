"""The judge's answers as sentences, the same for tools, ledgers and feedback."""

from flopsmith.judge.verdict import Verdict
from flopsmith.profiler.profile import Profile
from flopsmith.profiler.units import shortened
from flopsmith.protocol.failures import Failure

_MAX_MESSAGE_CHARS = 3000


def describe_verdict(verdict: Verdict) -> str:
    """One line."""
    if verdict.failure is not None:
        return f"Failed ({verdict.failure.kind})."
    state = "Correct" if verdict.correct else "Compiled, but could not be run here"
    speed = verdict.speed
    if speed is None:
        return f"{state}; it has no time."
    basis: str = speed.basis
    if speed.low is not None and speed.high is not None:
        basis += f", 95% interval {speed.low:.2f}x to {speed.high:.2f}x"
    text = (
        f"{state}: {speed.speedup:.2f}x over the starting kernel ({basis}; "
        f"{speed.time_us:.1f} us against {speed.start_us:.1f} us)"
    )
    for name, ratio in (("the best before it", speed.over_best), ("PyTorch", speed.over_torch)):
        if ratio is not None:
            text += f", {ratio.speedup:.2f}x over {name} ({speed.basis})"
    return f"{text}."


def describe_failure(failure: Failure) -> str:
    where = f" at line {failure.line}" if failure.line else ""
    return f"Failed ({failure.kind}){where}: {shortened(failure.message, _MAX_MESSAGE_CHARS)}"


def describe_profile(profile: Profile | Failure) -> str:
    return describe_failure(profile) if isinstance(profile, Failure) else profile.as_text()
