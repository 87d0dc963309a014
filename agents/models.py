"""Names and opens models. Quick to import: LangChain loads only when a model is opened."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import BaseMessage
    from langchain_core.tools import BaseTool

    from flopsmith.agents.access.reply import Reply

_OPENAI_DEFAULT = "gpt-6.2-sol"


class Model(Protocol):
    """A language model. All calls go through `ask`, so a wrapper can record or budget them."""

    @property
    def name(self) -> str: ...

    @property
    def takes_tools(self) -> bool:
        """False once it is known that tools would be of no use."""

    def ask(self, messages: "Sequence[BaseMessage]", tools: "Sequence[BaseTool]" = ()) -> "Reply":
        """One reply. Whatever goes wrong is raised as an `EnvironmentFault`."""


def default_model_name() -> str:
    if named := os.environ.get("FLOPSMITH_MODEL", "").strip():
        return named
    return _OPENAI_DEFAULT if os.environ.get("OPENAI_API_KEY", "").strip() else "builtin"


def default_base_url() -> str | None:
    return os.environ.get("OPENAI_BASE_URL") or os.environ.get("OPENAI_API_BASE") or None


def open_model(model: "str | BaseChatModel", base_url: str | None = None) -> Model:
    """Opens a LangChain model, or a named one at an OpenAI-compatible endpoint. Asks nothing."""
    from flopsmith.agents.access.chat import ChatModel

    if not isinstance(model, str):
        return ChatModel(model)

    from flopsmith.agents.access.endpoint import connect

    return ChatModel(connect(model, base_url))
