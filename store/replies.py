"""Every reply of a model is stored before it is used: to resume from, and to replay."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from langchain_core.messages import AIMessage
from pydantic import BaseModel

from flopsmith.agents.access.reply import Reply
from flopsmith.agents.attempt import Agent
from flopsmith.store.folder import REPLIES, load

Role = Literal["author", "evaluator"]
"""An attempt's author is the optimizer or the translator."""


class Assignment(BaseModel):
    """What an author's replies answer. An edit fits only the kernel that it was written for."""

    id: int
    agent: Agent = "optimizer"
    round: int
    parent: int
    repairs: int
    source: str
    """Empty for a first translation, which edits nothing."""


class StoredReply(BaseModel):
    model: str
    message: AIMessage


class Recording(BaseModel):
    """One agent's replies for one attempt."""

    assignment: Assignment | None = None
    replies: list[StoredReply] = []

    def add(self, model: str, reply: Reply) -> None:
        plain = AIMessage.model_validate(reply.message.model_dump(mode="json", fallback=str))
        self.replies.append(StoredReply(model=model, message=plain))


def recording_name(attempt: int, role: Role) -> str:
    return f"{REPLIES}/{attempt:03d}-{role}.json"


def answered(run: Path, attempt: int) -> Assignment | None:
    """The attempt's assignment, if its author has replied to it."""
    recording = load(run / recording_name(attempt, "author"), Recording)
    return recording.assignment if recording and recording.replies else None


def all_answered(run: Path, after: int = 0) -> Iterator[Assignment]:
    names = (each.name.partition("-")[0] for each in (run / REPLIES).glob("*-author.json"))
    for number in sorted(int(name) for name in names if name.isdecimal()):
        if number > after and (assignment := answered(run, number)):
            yield assignment
