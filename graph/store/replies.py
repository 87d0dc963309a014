"""Every reply of a model is stored before it is used: to resume from, and to replay."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.tools import BaseTool
from pydantic import BaseModel

from flopsmith.agents.access.reply import Reply
from flopsmith.agents.models import Model
from flopsmith.graph.prices import spend_on
from flopsmith.graph.store.folder import REPLIES, RunFolder, load
from flopsmith.report.result import Spend

Role = Literal["optimizer", "evaluator"]


class Recording(BaseModel):
    """One agent's replies for one attempt."""

    model: str
    source: str | None = None
    """The kernel that the replies edit."""
    replies: list[dict[str, Any]] = []
    spend: Spend = Spend()

    def reply(self, number: int) -> Reply:
        return Reply.of(AIMessage.model_validate(self.replies[number]))

    def add(self, reply: Reply) -> Spend:
        self.replies.append(reply.message.model_dump(mode="json", fallback=str))
        spend = spend_on(self.model, reply)
        self.spend = self.spend.plus(spend)
        return spend


def recording_name(attempt: int, role: Role) -> str:
    return f"{REPLIES}/{attempt:03}-{role}.json"


def find_recording(run: Path, attempt: int) -> Recording | None:
    recording = load(run / recording_name(attempt, "optimizer"), Recording)
    return recording if recording and recording.replies else None


class RecordedModel:
    """Gives the stored replies first, and only then asks `model`."""

    def __init__(
        self, model: Model, folder: RunFolder, name: str, on_spend: Callable[[Spend], None]
    ) -> None:
        self.name, self.takes_tools = model.name, model.takes_tools
        self._model, self._folder, self._name, self._on_spend = model, folder, name, on_spend
        self._recording = folder.load(name, Recording) or Recording(model=model.name)
        self._asked = 0

    def note_subject(self, source: str) -> None:
        self._recording.source = source
        self._folder.store(self._name, self._recording)

    def ask(self, messages: Sequence[BaseMessage], tools: Sequence[BaseTool] = ()) -> Reply:
        number, self._asked = self._asked, self._asked + 1
        if number < len(self._recording.replies):
            return self._recording.reply(number)
        reply = self._model.ask(messages, tools)
        self._recording.model = self._model.name
        spend = self._recording.add(reply)
        self._folder.store(self._name, self._recording)
        self._on_spend(spend)
        return reply
