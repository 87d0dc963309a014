"""Feedback by rule on an attempt that did not fail: what it gained, and what to try next."""

from dataclasses import dataclass
from math import inf

from flopsmith.agents.attempt import (
    Attempt,
    AttemptOutcome,
    Feedback,
    Section,
    in_rounds,
    leader_of,
    route_of,
)
from flopsmith.agents.feedback.rating import NATIVE_SIGNS, native_techniques, outline, rate
from flopsmith.agents.wording import describe_verdict
from flopsmith.profiler.bottlenecks.finding import Bottleneck
from flopsmith.profiler.profile import Profile
from flopsmith.profiler.roofline import Limit, Setup
from flopsmith.profiler.techniques import NATIVE_IDEAS, Technique, ideas_for
from flopsmith.profiler.units import shortened
from flopsmith.pysource.parsing import is_native, line_of

_TOO_SMALL_STEP = 1.1
_PROMISING_STEP = 1.2
_MAX_WARNINGS = 3
_FAILURES_BEFORE_GIVING_UP = 3
_EXTRA_TRAFFIC = 1.2
_NEAR_THE_FLOOR = 1.1

_FUSE = "Fuse the launches into one kernel, so that the values between them stay in registers."
_ONE_PASS = (
    "Make it a single pass: load the data once and keep it in registers, or carry running "
    "statistics through one loop."
)


@dataclass(frozen=True)
class _Advice:
    evidence: str
    technique: str
    action: str
    gain: float | None
    """An estimate. For advice that no finding backs, the whole distance to the floor."""
    line: int | None = None
    bottleneck: Bottleneck | None = None


def progress_feedback(outcome: AttemptOutcome, setup: Setup) -> Feedback:
    route, profile, source = route_of(outcome.verdict), outcome.next_profile, outcome.source or ""
    change = rate(outcome.parent_source, source, outcome.parent_profile, outcome.profile)
    rated = f"{change.description}. Rating: {change.rating}."
    standing = _standing(profile, of_best=outcome.best_profile is not None) if profile else ""
    if profile and profile.at_floor:
        advice = None
        bottleneck, onward = Section(standing), Section("Nothing is left to gain at the floor.")
    else:
        advice = (_native_advice if is_native(source) else _triton_advice)(outcome, setup)
        action = advice.action
        if change.rating == "Poor" and not is_native(source):
            action += "\nChange the algorithm next: parameters are the tuner's work."
        bottleneck = Section(standing, advice.evidence)
        onward = Section(_next_step(outcome, advice), action)
    result = _result(outcome, advising=advice is not None)
    if route == "slow":
        sections = (Section(f"{result}\n{rated}"), bottleneck, onward)
    else:
        facts = f"{bottleneck.text}\n{onward.facts}".lstrip()
        sections = (Section(result), Section(rated), Section(facts, onward.explanation))
    advised = advice.bottleneck if advice else None
    return Feedback(route, describe_verdict(outcome.verdict), sections, change.rating, advised)


def _result(outcome: AttemptOutcome, advising: bool) -> str:
    verdict = outcome.verdict
    step = None if verdict.speed and verdict.speed.is_barred else outcome.step
    text = "The output is correct." if verdict.correct else "It compiles, but was never run."
    if step is not None:
        basis = f" ({verdict.speed.basis})" if verdict.speed else ""
        text += f" The step over its parent is {step:.2f}x{basis}"
        if advising and step < _TOO_SMALL_STEP:
            text += f": under {_TOO_SMALL_STEP}x, so try a different approach"
        elif advising and step >= _PROMISING_STEP:
            text += f": {_PROMISING_STEP}x or more, so this direction is worth following"
        text += "."
    if outcome.best_profile is not None:
        text += " It did not become the best kernel, so the next attempt starts from that one."
    warnings = (f"Warning: {shortened(w, 300)}" for w in verdict.warnings[:_MAX_WARNINGS])
    return "\n".join([text, *warnings])


def _standing(profile: Profile, of_best: bool) -> str:
    if not profile.time_us:
        return ""
    text = (
        f"{'The best' if of_best else 'This'} kernel takes {profile.time_us:.1f} us "
        f"({profile.basis}) against a floor of {profile.floor_us:.1f} us ({profile.floor_basis})"
    )
    return f"{text}: it is at the floor." if profile.at_floor else f"{text}."


def _next_step(outcome: AttemptOutcome, advice: _Advice) -> str:
    text = f"Next technique: {advice.technique.rstrip('.')}"
    if advice.line is not None:
        text += f", at line {advice.line}"
        if outcome.best_profile is not None:
            text += " of the best kernel"
        elif not outcome.verdict.beats_best:
            text += " of this attempt"
        if code := line_of(outcome.next_source or "", advice.line):
            text += f" (`{code}`)"
    if advice.gain is None:
        return f"{text}. Expected gain: unknown, with no time to estimate it from."
    if advice.bottleneck is None:
        return f"{text}. Expected gain: at most {advice.gain:.2f}x (an estimate, from the floor)."
    return f"{text}. Expected gain: about {advice.gain:.2f}x (an estimate)."


def _triton_advice(outcome: AttemptOutcome, setup: Setup) -> _Advice:
    """The largest finding that has not been tried in vain, else a general idea."""
    profile, speed = outcome.next_profile, outcome.verdict.speed
    findings = sorted(profile.findings, key=lambda finding: -finding.gain) if profile else []
    options = [
        _Advice(f.evidence, f.technique, f.advice, f.gain, f.line, f.bottleneck) for f in findings
    ]
    options = options or _from_code(outcome.next_source or "", profile, setup)
    # Attempts side by side try different things, so a loser says nothing about the advice.
    leaders = [leader_of(siblings) for siblings in in_rounds(outcome.attempts)]
    spent = _tried_in_vain(leaders, outcome.best_profile is None and outcome.verdict.beats_best)
    if fresh := [advice for advice in options if advice.bottleneck not in spent]:
        return fresh[0]
    bound, floor_us = (profile.bound, profile.floor_us) if profile else _roofline(setup)
    ideas = ideas_for(bound, setup)
    given = sum(leader.route != "failed" and leader.advised is None for leader in leaders)
    technique, action = ideas[given % len(ideas)]
    if options:
        evidence = f"The kernel is {bound}-bound, and the causes found were tried without gain."
    elif profile:
        evidence = f"The kernel is {bound}-bound, and its profile shows no single cause."
    else:
        evidence = f"There is no profile. By its bytes and FLOPs, the task is {bound}-bound."
    time_us = profile.time_us if profile else speed.time_us if speed else None
    return _Advice(evidence, technique, action, _headroom(time_us, floor_us))


def _tried_in_vain(earlier: list[Attempt], this_one_gained: bool) -> set[Bottleneck]:
    """Bottlenecks that an attempt was told to work on, and gained nothing from."""
    history = [(leader.route == "failed", leader.promoted, leader.advised) for leader in earlier]
    spent: set[Bottleneck] = set()
    pending: Bottleneck | None = None
    failures = 0
    for failed, gained, advised in [*history, (False, this_one_gained, None)]:
        failures = failures + 1 if failed else 0
        if failed and failures < _FAILURES_BEFORE_GIVING_UP:
            continue
        if pending is not None and not gained:
            spent.add(pending)
        pending = advised
    return spent


def _from_code(source: str, profile: Profile | None, setup: Setup) -> list[_Advice]:
    """What syntax alone suggests, unless a profile shows that no traffic is wasted."""
    code = outline(source)
    headroom = (_headroom(profile.time_us, profile.floor_us) if profile else None) or inf
    is_lean = profile and profile.bytes_moved < _EXTRA_TRAFFIC * profile.bytes_needed
    # Near the floor, any extra bytes are evidently hits in the cache.
    if code is None or is_lean or headroom < _NEAR_THE_FLOOR:
        return []
    launches = profile.launches_a_call if profile else len(code.launch_lines)
    passes, options = len(code.pass_lines), []
    if launches > (2 if setup.mode == "training" else 1) and code.launch_lines:
        evidence = f"The work is spread over {launches} launches."
        gain, line = min(launches, headroom), code.launch_lines[-1]
        options.append(_Advice(evidence, Technique.FUSION, _FUSE, gain, line, "unfused"))
    if passes > 1:
        evidence = f"The kernel makes {passes} passes over the same data."
        gain = min((passes + 1) / 2, headroom)  # Each pass reads once, and one also writes.
        technique, line = Technique.ONLINE_ALGORITHM, code.pass_lines[1]
        options.append(_Advice(evidence, technique, _ONE_PASS, gain, line, "passes"))
    return options


def _native_advice(outcome: AttemptOutcome, setup: Setup) -> _Advice:
    """Advice from the code's text and the task's work, since CUDA code has no findings."""
    speed, used = outcome.verdict.speed, native_techniques(outcome.source or "")
    bound, floor_us = _roofline(setup)
    ideas = [technique for technique in NATIVE_IDEAS[bound] if technique not in used]
    evidence = f"By its bytes and FLOPs, the task is {bound}-bound."
    # What the code plainly lacks comes first. Guesses take turns.
    if (technique := ideas[0]) in NATIVE_SIGNS:
        evidence += f" The code shows no sign of {technique}."
    else:
        given = sum(attempt.route != "failed" for attempt in outcome.attempts)
        technique = ideas[given % len(ideas)]
    if speed and len(speed.kernels) > 1:
        slowest = max(speed.kernels, key=lambda kernel: kernel.time_us)
        evidence += f" Its slowest kernel is `{slowest.name[:120]}`, at {slowest.time_us:.1f} us."
    gain = _headroom(speed.time_us if speed else None, floor_us)
    return _Advice(evidence, technique, NATIVE_IDEAS[bound][technique], gain)


def _roofline(setup: Setup) -> tuple[Limit, float]:
    """The task's bound and its floor in microseconds, from its bytes and FLOPs alone."""
    work, ceilings = setup.work, setup.ceilings
    memory_us = 1e6 * (work.input_bytes + work.output_bytes) / ceilings.bytes_per_s
    compute_us = 1e6 * work.matrix_flops / ceilings.matrix_flops
    return ("compute", compute_us) if compute_us > memory_us else ("memory", memory_us)


def _headroom(time_us: float | None, floor_us: float) -> float | None:
    """The speedup that would reach the floor, where both times are known."""
    return max(time_us / floor_us, 1.0) if time_us and floor_us else None
