"""Verdicts, profiles and earlier attempts as sentences, for prompts, tools and feedback."""

from collections.abc import Sequence

from flopsmith.agents.attempt import TUNING_MARK, Attempt
from flopsmith.judge.verdict import Speed, Verdict, WorkloadSpeed
from flopsmith.profiler.profile import Profile
from flopsmith.profiler.units import shortened, size_text, time_text
from flopsmith.profiler.wording import listed_kernels, profile_text
from flopsmith.protocol.failures import Failure

_MAX_MESSAGE_CHARS = 3000
_RECENT = 8
_EARLIER_WINS = 3


def describe_verdict(verdict: Verdict) -> str:
    """The outcome and the speedups, in one line, and a line for each of several workloads."""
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
    if len(speed.workloads) < 2:
        return f"{text}.{''.join(map(_describe_step, speed.workloads))}"
    head = f"{text}. Speedups are weighted geomeans, and times are sums, over these shapes:"
    return "\n".join([head, *map(_describe_workload, speed.workloads)])


def _describe_workload(at: WorkloadSpeed) -> str:
    text = f"- {at.label}: {at.speedup:.2f}x ({at.time_us:.1f} us against {at.start_us:.1f} us)"
    if at.over_best:
        text += f", {at.over_best.speedup:.2f}x over the best before it"
    return text + ", a loss" * at.is_a_loss + (f".{step}" if (step := _describe_step(at)) else "")


def _describe_step(at: WorkloadSpeed) -> str:
    mine, start = at.step, at.start_step
    if not (mine and start):
        return ""
    passes = {
        "forward": (mine.forward_us, start.forward_us),
        "backward": (mine.backward_us, start.backward_us),
    }
    parts = [
        f"{name} {own:.1f} us against {other:.1f} us"
        for name, (own, other) in passes.items()
        if own is not None and other is not None
    ]
    parts.append(f"peak memory {size_text(mine.peak_bytes)} against {size_text(start.peak_bytes)}")
    return f" In the step: {', '.join(parts)}."


def describe_compiled(speed: Speed | None) -> str:
    """What `torch.compile` made of the task. `speed` is the start's."""
    if speed is None or speed.over_compiled is None:
        return ""
    gain = speed.speedup / speed.over_compiled.speedup
    lines = [
        f"torch.compile ({speed.compiled_with}) is {gain:.2f}x over the starting kernel "
        "(measured). A kernel that does not beat it is of no use."
    ]
    for at in speed.workloads:
        where, count = f"At {at.label} it" if at.label else "It", len(at.compiled_kernels)
        launches = f" in {count} launch{'es' * (count > 1)}: {listed_kernels(at.compiled_kernels)}"
        lines.append(f"{where} takes {time_text(at.compiled_us or 0)}{launches * bool(count)}.")
    return "\n".join(lines)


def describe_failure(failure: Failure) -> str:
    where = f" at line {failure.line}" if failure.line else ""
    return f"Failed ({failure.kind}){where}: {shortened(failure.message, _MAX_MESSAGE_CHARS)}"


def describe_profile(profile: Profile | Failure) -> str:
    return describe_failure(profile) if isinstance(profile, Failure) else profile_text(profile)


def describe_attempts(attempts: Sequence[Attempt]) -> list[str]:
    """A line for each recent attempt and earlier win, so that a long run's prompt does not grow."""
    earlier, recent = attempts[:-_RECENT], attempts[-_RECENT:]
    wins = [attempt for attempt in earlier if attempt.promoted][-_EARLIER_WINS:]
    omitted = len(earlier) - len(wins)
    note = [f"({omitted} earlier attempts are left out)"] if omitted else []
    return [*note, *map(_describe_attempt, [*wins, *recent])]


def _describe_attempt(attempt: Attempt) -> str:
    failure, speed = attempt.verdict.failure, attempt.verdict.speed
    if failure is not None:
        result = f"failed ({failure.kind}): {_one_line(failure.message, 100)}"
    else:
        result = f"{speed.speedup:.2f}x over the start ({speed.basis})" if speed else "not timed"
        if speed and speed.stress and speed.depends_on_the_data:
            result += f", not kept: only {speed.stress.speedup:.2f}x {speed.stress.data}"
        elif speed and speed.needs_too_much_memory:
            result += f", not kept: {speed.memory_ratio:.2f}x the start's peak memory"
        elif speed and speed.losses and speed.gain.standing == "faster":
            result += f", not kept: slower at {speed.losses[0].label}"
        else:
            result += ", kept" if attempt.promoted else ", no gain on the best"
    idea = attempt.summary.partition(TUNING_MARK)[0]
    return f"#{attempt.id} {_one_line(idea, 240)} -> {result}"


def _one_line(text: str, limit: int) -> str:
    return shortened(" ".join(text.split()), limit)
