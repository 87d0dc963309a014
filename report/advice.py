"""Whether to ship a run's winner, by rule, for a reader who knows nothing else of the run."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from flopsmith.judge.verdict import Ratio, Speed
from flopsmith.protocol.failures import NoteCode
from flopsmith.report.result import Result
from flopsmith.report.text import compiled_name

Tone = Literal["good", "slow", "failed", "open"]


class Step(NamedTuple):
    purpose: str
    command: str
    """To be run in the run folder."""


_EXPORT = Step("To export it", "flopsmith export .")
_FINISH = Step("To finish it", "flopsmith run --resume .")
_MEASURE = Step("To check and time it, on a machine with that GPU", _FINISH.command)
_OBSTACLES: dict[NoteCode, str] = {
    "example_failed": "The example itself failed, so its later calls were not checked.",
    "example_stopped": "The example ran out of time, so its later calls were not checked.",
    "calls_unchecked": "Some of the example's calls were not checked.",
    "original_reads_out_of_bounds": "The original, which it was held to, reads out of bounds.",
    "constant_result": "The task's result does not depend on its inputs.",
    "not_accepted": "It fails the problem's own check.",
    "too_small_to_time": "The timed shapes are too small to show a gain that carries over.",
    "skipped_work": "It seems to skip work that the original does.",
}
"""The warnings that leave the proof or the gain open. Any other is only to be read."""


@dataclass(frozen=True)
class Advice:
    answer: str
    tone: Tone
    reasons: list[str]
    next_step: Step | None = None


def advice_on(result: Result, is_edited: bool = False) -> Advice:
    """`is_edited`: the winner's file, since it was judged."""
    best, speed = result.best, result.best.verdict.speed
    original = "eager PyTorch" if result.starts_from_eager else "the original"
    peer, over_peer = _faster_peer(result)
    if result.status != "done":
        reason = "The run has not ended, so its result may still change."
        return Advice("Do not ship it yet", "open", [reason], _FINISH)
    if best.is_start:
        reasons = [f"Keep {original}."]
        if over_peer:
            reasons = [f"Keep {original}, or call {peer}, which {_lead(over_peer, result)}."]
        return Advice("Nothing to ship", "slow", reasons)
    if is_edited:
        reason = f"{best.file} was edited after it was judged, so no result here is about it."
        return Advice("Do not ship it yet", "failed", [reason])
    if obstacles := [text for code, text in _OBSTACLES.items() if code in best.verdict.codes]:
        return Advice("Do not ship it yet", "failed", [*obstacles, *_unmeasured(result)])
    if unmeasured := _unmeasured(result):
        beaten = [f"Also, {peer} {_lead(over_peer, result)}."] if over_peer else []
        reasons = [*unmeasured, *beaten, *_against_compiled(speed)]
        return Advice("Do not ship it yet", "open", reasons, _MEASURE)
    if speed is None or speed.standing != "faster":
        reason = f"It is correct, but no faster than {original} beyond the noise."
        return Advice("No need to ship it", "slow", [reason])
    gain = f"It is correct, and measurably faster than {original} at the timed shapes."
    warnings = len(best.verdict.warnings)
    to_read = [f"Read the {'warning' if warnings == 1 else f'{warnings} warnings'} first."]
    to_read *= bool(warnings)
    if over_peer:
        reason = f"But {peer} {_lead(over_peer, result)}. Ship this only where that is no option."
        return Advice(f"Use {peer} instead", "slow", [gain, reason, *to_read], _EXPORT)
    reasons = [gain, *_against_compiled(speed), *to_read]
    if speed.over_compiled and speed.over_compiled.standing == "level":
        return Advice("Use torch.compile instead", "slow", reasons, _EXPORT)
    if warnings:
        return Advice("Ship it with care", "slow", reasons, _EXPORT)
    return Advice("Ship it", "good", reasons, _EXPORT)


def _against_compiled(speed: Speed | None) -> list[str]:
    """For a winner that `torch.compile` is not known to beat."""
    if speed is None or speed.torch_us is None:
        return []
    if speed.over_compiled is None:
        return ["torch.compile was not timed, and may be as fast."]
    if speed.over_compiled.standing == "level":
        return ["But torch.compile is as fast on the GPU. Ship this only where that is no option."]
    return [f"It is {speed.over_compiled.speedup:.2f}x faster than {compiled_name(speed)}."]


def _unmeasured(result: Result) -> list[str]:
    if result.device.present:
        return []
    return [f"It has never run on a GPU: its speed on the {result.device.name} is an estimate."]


def _faster_peer(result: Result) -> tuple[str, Ratio | None]:
    """The peer that beats the winner by most, and the winner's ratio over it. None if none does."""
    speed = result.best.verdict.speed
    ratios = {
        "eager PyTorch": speed.over_torch if speed and not result.starts_from_eager else None,
        "torch.compile": speed.over_compiled if speed else None,
    }
    faster = {name: ratio for name, ratio in ratios.items() if ratio and ratio.standing == "slower"}
    return min(faster.items(), key=lambda peer: peer[1].speedup, default=("", None))


def _lead(over_peer: Ratio, result: Result) -> str:
    verb = "is" if result.device.present else "is estimated to be"
    return f"{verb} {1 / over_peer.speedup:.2f}x faster{'' if result.best.is_start else ' still'}"
