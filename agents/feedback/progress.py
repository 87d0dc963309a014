"""Feedback by rule on an attempt that did not fail."""

from flopsmith.agents.attempt import route_of
from flopsmith.agents.feedback.advice import Advice, advise
from flopsmith.agents.feedback.changes import Change, classify
from flopsmith.agents.feedback.layout import Feedback, Section
from flopsmith.agents.feedback.native_mistakes import is_native
from flopsmith.agents.feedback.native_progress import native_advice, native_change
from flopsmith.agents.feedback.outcome import Outcome
from flopsmith.agents.wording import describe_verdict
from flopsmith.profiler.profile import Profile
from flopsmith.profiler.roofline import Setup
from flopsmith.profiler.units import shortened
from flopsmith.pysource.parsing import line_of

_TOO_SMALL_STEP = 1.1
_PROMISING_STEP = 1.2
_MAX_WARNINGS = 3


def progress_feedback(outcome: Outcome, setup: Setup) -> Feedback:
    route = route_of(outcome.verdict)
    profile = outcome.next_profile
    source, parent = outcome.source or "", outcome.parent_source
    if native := is_native(source):
        change = native_change(parent, source)
    else:
        change = classify(parent, source, outcome.parent_profile, outcome.profile)
    rated = f"{change.description}. Rating: {change.rating}."
    standing = _standing(profile, of_best=outcome.best_profile is not None) if profile else ""
    if profile and profile.at_floor:
        advice = None
        bottleneck, onward = Section(standing), Section("Nothing is left to gain at the floor.")
    else:
        advice = (native_advice if native else advise)(outcome, setup)
        bottleneck = Section(standing, advice.evidence)
        action = advice.action if native else _explained(advice, change)
        onward = Section(_next_step(outcome, advice), action)
    result = _result(outcome, advising=advice is not None)
    if route == "slow":
        sections = (Section(f"{result}\n{rated}"), bottleneck, onward)
    else:
        facts = _lines(bottleneck.facts, bottleneck.explanation, onward.facts)
        sections = (Section(result), Section(rated), Section(facts, onward.explanation))
    advised = advice.bottleneck if advice else None
    return Feedback(route, describe_verdict(outcome.verdict), sections, change.rating, advised)


def _result(outcome: Outcome, advising: bool) -> str:
    verdict = outcome.verdict
    step = None if verdict.speed and verdict.speed.depends_on_the_data else outcome.step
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
    return _lines(text, *warnings)


def _standing(profile: Profile, of_best: bool) -> str:
    if not profile.time_us:
        return ""
    text = (
        f"{'The best' if of_best else 'This'} kernel takes {profile.time_us:.1f} us "
        f"({profile.basis}) against a floor of {profile.floor_us:.1f} us ({profile.floor_basis})"
    )
    return f"{text}: it is at the floor." if profile.at_floor else f"{text}."


def _next_step(outcome: Outcome, advice: Advice) -> str:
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


def _explained(advice: Advice, change: Change) -> str:
    if change.rating != "Poor":
        return advice.action
    return _lines(advice.action, "Change the algorithm next: parameters are the tuner's work.")


def _lines(*parts: str) -> str:
    return "\n".join(filter(None, parts))
