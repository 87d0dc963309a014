"""A run's replies. Each is stored before it is used: to resume from, to replay, and to price."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import genai_prices
from langchain_core.messages import AIMessage
from pydantic import BaseModel

from flopsmith.agents.access.providers import split_name
from flopsmith.agents.access.reply import Reply
from flopsmith.agents.attempt import Agent
from flopsmith.files import decode, expanded, read_text
from flopsmith.protocol.errors import UsageError
from flopsmith.report.result import Spend
from flopsmith.store.run_folder import PROMPTS, REPLIES, RunFolder, load
from flopsmith.store.settings import BUILTIN, MANUAL, REPLAY

Role = Literal["author", "evaluator"]
"""An attempt's author is the optimizer or the translator."""

# Chat windows put these into copied text, and Python refuses them.
_AS_TYPED = str.maketrans({"\N{NO-BREAK SPACE}": " ", "\N{ZERO WIDTH SPACE}": None})
_OLLAMA_TAG = re.compile(r":(latest|[\d.x]+[bm])\b", re.IGNORECASE)


class Assignment(BaseModel):
    """What an author's replies answer. An edit fits only the kernel that it was written for."""

    id: int
    agent: Agent = "optimizer"
    round: int
    parent: int
    repairs: int
    source: str
    """Empty for a first translation, which edits nothing."""
    hints: list[str] = []


class StoredReply(BaseModel):
    model: str
    message: AIMessage

    @property
    def spend(self) -> Spend:
        """What it cost, by the price list that ships with genai-prices. Nothing is fetched."""
        if self.model == MANUAL or self.model.startswith(REPLAY):
            return Spend()
        return Spend(**Reply(self.message).usage.model_dump(), dollars=self._dollars())

    def _dollars(self) -> float | None:
        counts = self.message.usage_metadata
        if counts is None:
            return None
        details: dict[str, Any] = dict(counts.get("input_token_details", {}))

        def cached(kind: str) -> int:
            # A service tier puts its name first, as in `flex_cache_read`.
            return sum(count or 0 for name, count in details.items() if name.endswith(kind))

        usage = genai_prices.Usage(
            input_tokens=counts["input_tokens"],
            output_tokens=Reply(self.message).usage.output_tokens,
            cache_read_tokens=cached("cache_read"),
            # Anthropic counts its writes by their lifetime.
            cache_write_tokens=cached("cache_creation") or cached("5m_input_tokens"),
        )
        provider, model = split_name(self.model)
        if provider.name == "ollama" or _OLLAMA_TAG.search(model):
            return None  # It runs locally, and is not the hosted model of that name.
        for name in (model, model.rpartition("/")[2]):  # A router says `provider/name`.
            with suppress(LookupError, ValueError):
                return float(genai_prices.calc_price(usage, name).total_price)
        return None


class Transcript(BaseModel):
    """One agent's replies for one attempt: a file in `replies/`."""

    assignment: Assignment | None = None
    replies: list[StoredReply] = []

    def add(self, model: str, reply: Reply) -> None:
        plain = AIMessage.model_validate(reply.message.model_dump(mode="json", fallback=str))
        self.replies.append(StoredReply(model=model, message=plain))


def transcript_name(attempt: int, role: Role) -> str:
    return f"{REPLIES}/{attempt:03d}-{role}.json"


def answered(run: Path, attempt: int) -> Assignment | None:
    """The attempt's assignment, if its author has replied to it."""
    transcript = load(run / transcript_name(attempt, "author"), Transcript)
    return transcript.assignment if transcript and transcript.replies else None


def all_answered(run: Path, after: int = 0) -> Iterator[Assignment]:
    """The assignments that have a reply, in order, from the attempt that follows `after`."""
    names = (path.name.partition("-")[0] for path in (run / REPLIES).glob("*-author.json"))
    for number in sorted(int(name) for name in names if name.isdecimal()):
        if number > after and (assignment := answered(run, number)):
            yield assignment


def all_replies(run: Path) -> Iterator[StoredReply]:
    for path in (run / REPLIES).glob("[0-9]*.json"):
        yield from (load(path, Transcript) or Transcript()).replies


def involves_model_code(model: str, run: Path) -> bool:
    """Whether a model writes kernels for the run, or did before it went on as `builtin`."""
    return model != BUILTIN or any(all_answered(run))


def copy_replies(earlier: Path, folder: RunFolder) -> None:
    """Gives a replay the authors' replies, after which it needs the earlier run no more."""
    for assignment in all_answered(earlier):
        name = transcript_name(assignment.id, "author")
        transcript = load(earlier / name, Transcript)
        assert transcript
        for reply in transcript.replies:
            reply.model = REPLAY + reply.model.removeprefix(REPLAY)
        folder.store(name, transcript)


def unanswered_prompts(run: Path) -> list[str]:
    """The files in `prompts/` that wait for a manual reply, in order."""
    prompts = (run / PROMPTS).glob("*.md")
    numbered = sorted((int(path.stem), path.name) for path in prompts if path.stem.isdecimal())
    return [f"{PROMPTS}/{name}" for number, name in numbered if not answered(run, number)]


def typed_reply(text: str) -> Reply:
    return Reply(AIMessage(text.translate(_AS_TYPED)))


def read_manual_reply(file: Path, run: Path) -> str:
    """Raises `UsageError` if the file is empty, or is one of the run's waiting prompts."""
    text = read_text(expanded(file))
    # By words: an editor may have saved either in another encoding, or with other line ends.
    prompts = (decode((run / name).read_bytes()).text.split() for name in unanswered_prompts(run))
    if not text.strip() or text.split() in prompts:
        problem = "is the prompt itself" if text.strip() else "is empty"
        raise UsageError(f"{file} {problem}. Save the model's whole answer in a file, and name it.")
    return text


def store_manual_replies(folder: RunFolder, texts: Sequence[str]) -> None:
    """Stores them as the answers to the waiting prompts, in order."""
    waiting = unanswered_prompts(folder.path)
    if len(texts) > len(waiting):
        raise UsageError(
            f"--reply is given {len(texts)} time{'s' * (len(texts) > 1)}, but {folder.path} waits "
            f"for {len(waiting) or 'none'}. Use --resume alone to see where the run stands."
        )
    for prompt, text in zip(waiting, texts, strict=False):
        name = transcript_name(int(Path(prompt).stem), "author")
        transcript = folder.load(name, Transcript) or Transcript()
        transcript.add(MANUAL, typed_reply(text))
        folder.store(name, transcript)
