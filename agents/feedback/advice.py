"""Chooses the next thing to try, from evidence and from what has been tried."""

from dataclasses import dataclass
from math import inf

from flopsmith.agents.attempt import Attempt, in_rounds, leader_of
from flopsmith.agents.feedback.outcome import Outcome
from flopsmith.agents.feedback.outline import outline
from flopsmith.agents.ideas import ideas_for
from flopsmith.profiler.profile import Bottleneck, Profile
from flopsmith.profiler.roofline import Setup

_FAILURES_BEFORE_GIVING_UP = 3
_EXTRA_TRAFFIC = 1.2
_NEAR_THE_FLOOR = 1.1

_FUSE = "Fuse the launches into one kernel, so that the values between them stay in registers."
_ONE_PASS = (
    "Make it a single pass: load the data once and keep it in registers, or carry running "
    "statistics through one loop."
)


@dataclass(frozen=True)
class Advice:
    evidence: str
    technique: str
    action: str
    gain: float | None
    """An estimate. For advice that no finding backs, the whole distance to the floor."""
    line: int | None = None
    bottleneck: Bottleneck | None = None


def advise(outcome: Outcome, setup: Setup) -> Advice:
    profile = outcome.next_profile
    findings = sorted(profile.findings, key=lambda f: -f.gain) if profile else []
    options = [
        Advice(f.evidence, f.technique, f.advice, f.gain, f.line, f.bottleneck) for f in findings
    ]
    options = options or _from_code(outcome.next_source or "", profile)
    spent = _spent(outcome)
    fresh = (advice for advice in options if advice.bottleneck not in spent)
    return next(fresh, None) or _general(outcome, setup, exhausted=bool(options))


def _spent(outcome: Outcome) -> set[Bottleneck]:
    """Bottlenecks that an attempt was told to work on, and gained nothing from."""
    history = [(a.route == "failed", a.promoted, a.advised) for a in _leaders(outcome)]
    spent: set[Bottleneck] = set()
    pending: Bottleneck | None = None
    failures = 0
    for failed, gained, advised in [*history, (False, _gained(outcome), None)]:
        failures = failures + 1 if failed else 0
        if failed and failures < _FAILURES_BEFORE_GIVING_UP:
            continue
        if pending is not None and not gained:
            spent.add(pending)
        pending = advised
    return spent


def _leaders(outcome: Outcome) -> list[Attempt]:
    """Attempts side by side try different things, so a loser says nothing about the advice."""
    return [leader_of(each) for each in in_rounds(outcome.attempts)]


def _gained(outcome: Outcome) -> bool:
    return outcome.best_profile is None and outcome.verdict.beats_best


def _from_code(source: str, profile: Profile | None) -> list[Advice]:
    """What syntax alone suggests, unless a profile shows that no traffic is wasted."""
    code = outline(source)
    if code is None or (profile and not _wastes_traffic(profile)):
        return []
    launches = profile.launches if profile else len(code.launch_lines)
    passes = len(code.pass_lines)
    options = []
    if launches > 1 and code.launch_lines:
        evidence = f"The work is spread over {launches} launches."
        gain = _capped(launches, profile)
        options.append(Advice(evidence, "fusion", _FUSE, gain, code.launch_lines[-1], "unfused"))
    if passes > 1:
        evidence = f"The kernel makes {passes} passes over the same data."
        gain = _capped((passes + 1) / 2, profile)  # Each pass reads once, and one also writes.
        line = code.pass_lines[1]
        options.append(Advice(evidence, "an online algorithm", _ONE_PASS, gain, line, "passes"))
    return options


def _wastes_traffic(profile: Profile) -> bool:
    """Near the floor, the extra bytes are evidently hits in the cache."""
    has_room = _capped(inf, profile) >= _NEAR_THE_FLOOR
    return has_room and profile.bytes_moved >= _EXTRA_TRAFFIC * profile.bytes_needed


def _general(outcome: Outcome, setup: Setup, exhausted: bool) -> Advice:
    profile, speed, work, ceilings = (
        outcome.next_profile,
        outcome.verdict.speed,
        setup.work,
        setup.ceilings,
    )
    memory_us = 1e6 * (work.input_bytes + work.output_bytes) / ceilings.bytes_per_s
    compute_us = 1e6 * work.matrix_flops / ceilings.matrix_flops
    bound = profile.bound if profile else "compute" if compute_us > memory_us else "memory"
    floor_us = profile.floor_us if profile else max(memory_us, compute_us)
    time_us = profile.time_us if profile else speed.time_us if speed else None
    ideas = ideas_for(bound, setup)
    given = sum(a.route != "failed" and a.advised is None for a in _leaders(outcome))
    technique, action = ideas[given % len(ideas)]
    if exhausted:
        evidence = f"The kernel is {bound}-bound, and the causes found were tried without gain."
    elif profile:
        evidence = f"The kernel is {bound}-bound, and its profile shows no single cause."
    else:
        evidence = f"There is no profile. By its bytes and FLOPs, the task is {bound}-bound."
    gain = max(time_us / floor_us, 1.0) if time_us and floor_us else None
    return Advice(evidence, technique, action, gain)


def _capped(gain: float, profile: Profile | None) -> float:
    if profile is None or not (profile.time_us and profile.floor_us):
        return gain
    return max(min(gain, profile.time_us / profile.floor_us), 1.0)
