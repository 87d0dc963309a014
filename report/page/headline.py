"""The verdict in words. It claims no more than the judge has shown."""

from dataclasses import dataclass
from typing import Literal

from flopsmith.judge.verdict import Ratio
from flopsmith.report.page.record import Record
from flopsmith.report.result import Translation

_PROOF = "It was right in every check, and was judged again in a fresh process."


@dataclass(frozen=True)
class Headline:
    text: str
    tone: Literal["good", "slow", "failed", "open"]
    sentences: list[str]


def headline_of(record: Record) -> Headline:
    result = record.result
    if result.status != "done":
        return _unfinished(record)
    if not record.optimizes:
        return _translated(result.translation)
    if result.best.is_start:
        kept = f"No kernel proved both right and faster than {record.start_name}, so that stays."
        return Headline("Nothing faster was found", "slow", [kept, *_against_peers(record)])
    tone: Literal["good", "slow"] = "good" if result.best.verdict.beats_best else "slow"
    return Headline(_gain(record), tone, [_PROOF, *_against_peers(record)])


def _unfinished(record: Record) -> Headline:
    result = record.result
    text = "Waiting for a reply" if result.status == "waiting" else "Not finished"
    sentences = []
    if result.status == "running":
        sentences.append("The run was still going when this page was written, or was cut short.")
    if record.optimizes and result.best.is_start:
        sentences.append(f"Nothing has beaten {record.start_name} so far.")
    elif record.optimizes:
        # With a translation to come, the Triton kernel is confirmed before the run is done.
        doubt = "" if result.stopped else " It has not been confirmed in a fresh process."
        sentences.append(f"The best so far: {_gain(record)}.{doubt}")
    return Headline(text, "open", sentences)


def _translated(translation: Translation | None) -> Headline:
    if translation is None:
        return Headline("No translation passed", "failed", [])
    speed = translation.verdict.speed
    if translation.verdict.correct is None:
        doubt = "Only a GPU can show whether it is right, and how fast it is."
        return Headline("The translation compiles, but has not been run", "open", [doubt])
    gain = f", at {speed.gain.speedup:.2f}x over Triton" if speed else ""
    return Headline(f"The translation is correct{gain}", "good", [_PROOF])


def _gain(record: Record) -> str:
    if (speed := record.speed) is None:
        return "A correct kernel, with no time"
    basis = ", estimated" if speed.basis == "estimated" else ""
    return f"{speed.speedup:.2f}x over {record.start_name}{basis}"


def _against_peers(record: Record) -> list[str]:
    """A win over a slow start can still be a loss to what PyTorch gives for nothing."""
    speed, race = record.speed, record.bench_race
    if speed is None:
        return []
    ratios = {
        "eager PyTorch": None if record.result.starts_from_eager else speed.over_torch,
        "torch.compile": race.over_compiled if race else None,
    }
    standings = [f"{_standing(ratio)} {name}" for name, ratio in ratios.items() if ratio]
    verb = "is" if speed.basis == "measured" else "is estimated to be"
    return [f"It {verb} {', and '.join(standings)}."] if standings else []


def _standing(ratio: Ratio) -> str:
    return "level with" if ratio.standing == "level" else f"{ratio.standing} than"
