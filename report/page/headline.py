"""The first words of the page."""

from dataclasses import dataclass

from flopsmith.judge.verdict import Ratio, Verdict
from flopsmith.report.advice import Tone
from flopsmith.report.page.record import PageRecord
from flopsmith.report.result import Translation


@dataclass(frozen=True)
class Headline:
    """The verdict in words. It claims no more than the judge has shown."""

    text: str
    tone: Tone
    sentences: list[str]


def headline_of(record: PageRecord) -> Headline:
    result = record.result
    if result.status != "done":
        return _unfinished(record)
    if not record.optimizes:
        return _translated(result.translation)
    if result.best.is_start:
        count = sum(attempt.agent == "optimizer" for attempt in result.attempts)
        tried = f"In {count:,} attempt{'s' * (count != 1)}, no" if count else "No"
        kept = f"{tried} kernel proved both right and faster than {record.start_name}."
        return Headline("Nothing faster was found", "slow", [kept, *_against_peers(record)])
    tone: Tone = "good" if result.best.verdict.beats_best else "slow"
    proof = _proof(result.best.verdict, result.device.present)
    return Headline(_gain(record), tone, [*_against_peers(record), proof])


def _proof(verdict: Verdict, on_gpu: bool) -> str:
    """What it passed. It says nothing of calls that the judge never made."""
    calls = f"{verdict.accuracy.calls:,} calls" if verdict.accuracy else "its checks"
    where = "on the GPU" if on_gpu else "in Triton's interpreter on a CPU"
    return f"Judged again in a fresh process, it was right in {calls} {where}."


def _unfinished(record: PageRecord) -> Headline:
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
    return Headline(
        f"The translation is correct{gain}", "good", [_proof(translation.verdict, True)]
    )


def _gain(record: PageRecord) -> str:
    if (speed := record.speed) is None:
        return "A correct kernel, with no time"
    basis = ", estimated" if speed.basis == "estimated" else ""
    relation = "faster than" if speed.standing == "faster" else "the speed of"
    return f"{speed.speedup:.2f}x {relation} {record.start_name}{basis}"


def _against_peers(record: PageRecord) -> list[str]:
    """How the winner stands against PyTorch, which may beat a win over a slow start."""
    speed = record.speed
    if speed is None:
        return []
    ratios = {
        "eager PyTorch": None if record.result.starts_from_eager else speed.over_torch,
        "torch.compile": speed.over_compiled,
    }
    standings = [f"{_standing(ratio)} {name}" for name, ratio in ratios.items() if ratio]
    verb = "is" if speed.basis == "measured" else "is estimated to be"
    subject = "That" if record.result.best.is_start else "It"
    return [f"{subject} {verb} {', and '.join(standings)}."] if standings else []


def _standing(ratio: Ratio) -> str:
    return "level with" if ratio.standing == "level" else f"{ratio.standing} than"
