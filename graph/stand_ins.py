"""Models that call no endpoint: a person with a chat window, and an earlier run."""

from collections.abc import Sequence
from pathlib import Path

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.tools import BaseTool
from langgraph.types import interrupt

from flopsmith.agents.access.reply import Reply
from flopsmith.files import decode
from flopsmith.protocol.errors import UsageError
from flopsmith.store.folder import PROMPTS, RunFolder, load
from flopsmith.store.replies import Recording, all_answered, answered, recording_name
from flopsmith.store.settings import MANUAL, REPLAY

# Chat windows put these into copied text, and Python refuses them.
_AS_TYPED = str.maketrans({"\N{NO-BREAK SPACE}": " ", "\N{ZERO WIDTH SPACE}": None})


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
        return _as_reply(str(text))


class SilentModel:
    """Ends an attempt whose recorded replies have run out. Its draft stands as it is."""

    name = "nobody"
    takes_tools = True

    def ask(self, messages: Sequence[BaseMessage], tools: Sequence[BaseTool] = ()) -> Reply:
        return _as_reply("")


def unanswered_prompts(run: Path) -> list[str]:
    prompts = (run / PROMPTS).glob("*.md")
    numbered = sorted((int(each.stem), each.name) for each in prompts if each.stem.isdecimal())
    return [f"{PROMPTS}/{name}" for number, name in numbered if not answered(run, number)]


def is_the_prompt(reply: str, prompt: Path) -> bool:
    """An editor may have saved either in another encoding, or with other line ends."""
    try:
        return reply.split() == decode(prompt.read_bytes()).normalized.split()
    except OSError:
        return False


def record_manual_replies(folder: RunFolder, texts: Sequence[str]) -> None:
    """They answer the waiting prompts in order."""
    waiting = unanswered_prompts(folder.path)
    if len(texts) > len(waiting):
        raise UsageError(
            f"--reply is given {len(texts)} time{'s' * (len(texts) > 1)}, but {folder.path} waits "
            f"for {len(waiting) or 'none'}. Use --resume alone to see where the run stands."
        )
    if any(is_the_prompt(text, folder.path / each) for text in texts for each in waiting):
        raise UsageError(
            "--reply names a prompt. Save the model's answer in a file, and name that."
        )
    for prompt, text in zip(waiting, texts, strict=False):
        name = recording_name(int(Path(prompt).stem), "author")
        recording = folder.load(name, Recording) or Recording()
        recording.add(MANUAL, _as_reply(text))
        folder.store(name, recording)


def copy_replies(earlier: Path, folder: RunFolder) -> None:
    """A replay makes the authors' replies its own, and then needs the earlier run no more."""
    for assignment in all_answered(earlier):
        name = recording_name(assignment.id, "author")
        recording = load(earlier / name, Recording)
        assert recording
        for reply in recording.replies:
            reply.model = REPLAY + reply.model.removeprefix(REPLAY)
        folder.store(name, recording)


def _as_reply(text: str) -> Reply:
    return Reply(AIMessage(text.translate(_AS_TYPED)))
