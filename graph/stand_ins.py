"""Models that call no endpoint: a person with a chat window, and an earlier run."""

from collections.abc import Sequence
from pathlib import Path

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.tools import BaseTool
from langgraph.types import interrupt

from flopsmith.agents.access.reply import Reply
from flopsmith.graph.settings import MANUAL, REPLAY
from flopsmith.graph.store.folder import PROMPTS, RunFolder
from flopsmith.graph.store.replies import Recording, find_recording, recording_name
from flopsmith.worker.errors import UsageError


class ManualModel:
    """Writes the prompt to a file and interrupts the graph, which is resumed with the reply."""

    name = MANUAL
    takes_tools = False

    def __init__(self, folder: RunFolder, attempt: int) -> None:
        self._folder, self._file = folder, f"{PROMPTS}/{attempt:03}.md"

    def ask(self, messages: Sequence[BaseMessage], tools: Sequence[BaseTool] = ()) -> Reply:
        prompt = "\n\n".join(message.text for message in messages) + "\n"
        self._folder.write(self._file, prompt)
        text = interrupt({"prompt": prompt, "file": str(self._folder.path / self._file)})
        return Reply(AIMessage(str(text)))


def unanswered_prompts(folder: RunFolder) -> list[str]:
    prompts = sorted((folder.path / PROMPTS).glob("[0-9]*.md"))
    return [
        f"{PROMPTS}/{each.name}"
        for each in prompts
        if each.stem.isdecimal() and not find_recording(folder.path, int(each.stem))
    ]


def record_manual_replies(folder: RunFolder, texts: Sequence[str]) -> None:
    """They answer the waiting prompts in order."""
    waiting = unanswered_prompts(folder)
    if len(texts) > len(waiting):
        raise UsageError(
            f"{folder.path} waits for {len(waiting) or 'no'} replies, but --reply gives "
            f"{len(texts)}. Use --resume alone to see where the run stands."
        )
    for prompt, text in zip(waiting, texts, strict=False):
        name = recording_name(int(Path(prompt).stem), "optimizer")
        recording = folder.load(name, Recording) or Recording(model=MANUAL)
        recording.add(Reply(AIMessage(text)))
        folder.store(name, recording)


class ReplayModel:
    takes_tools = True

    def __init__(self, recording: Recording, already_given: int) -> None:
        self.name = f"{REPLAY}{recording.model}"
        self._recording, self._next = recording, already_given

    def ask(self, messages: Sequence[BaseMessage], tools: Sequence[BaseTool] = ()) -> Reply:
        number, self._next = self._next, self._next + 1
        if number < len(self._recording.replies):
            return self._recording.reply(number)
        return Reply(AIMessage(""))  # The earlier run was stopped in the middle of this attempt.
