"""Names and opens models. Quick to import: LangChain loads only when a model is opened."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from flopsmith.agents.access.deadline import UNHURRIED, Caller
from flopsmith.agents.access.providers import BY_PREFERENCE, OPENAI

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import BaseMessage
    from langchain_core.tools import BaseTool

    from flopsmith.agents.access.reply import Reply

COMMAND = "command:"
HOW_TO_GET_A_MODEL = (
    f"set {', '.join(provider.key_variables[0] for provider in BY_PREFERENCE[:-1])} or "
    f"{BY_PREFERENCE[-1].key_variables[0]}, give --model NAME --base-url URL for a local server, "
    "or --model command:CMD for a coding agent"
)


class Model(Protocol):
    """A language model. All calls go through `ask`, so a wrapper can record or budget them."""

    @property
    def name(self) -> str: ...

    @property
    def takes_tools(self) -> bool:
        """False once it is known that tools would be of no use."""

    def ask(self, messages: "Sequence[BaseMessage]", tools: "Sequence[BaseTool]" = ()) -> "Reply":
        """One reply. Whatever goes wrong is raised as an `EnvironmentFault`."""


class SharedModel(Model, Protocol):
    """An opened model. Several runs may share it, so each call says who waits for it."""

    @property
    def whereabouts(self) -> str:
        """Where its prompts go, in words that hold no secret."""

    def ask(
        self,
        messages: "Sequence[BaseMessage]",
        tools: "Sequence[BaseTool]" = (),
        caller: Caller = UNHURRIED,
    ) -> "Reply":
        """Raises `OutOfTime` at the caller's deadline."""


@dataclass(frozen=True)
class ModelOptions:
    """The settings that a named model is sent, each in its provider's form."""

    reasoning_effort: str | None = None
    max_output_tokens: int | None = None


def default_model_name(base_url: str | None = None) -> str:
    """A `base_url` without a model is a compatible endpoint, which only OpenAI's key may reach."""
    if named := os.environ.get("FLOPSMITH_MODEL", "").strip():
        return named
    providers = [OPENAI] if base_url else BY_PREFERENCE
    usable = (provider for provider in providers if provider.key and provider.is_installed)
    return next((provider.default_model for provider in usable), "builtin")


def unusable_key() -> str | None:
    """Says what to install, if a provider's key is set and its package is missing."""
    for provider in BY_PREFERENCE:
        if provider.key and not provider.is_installed:
            return (
                f"{provider.key_variable} is set, but {provider.module} is not installed. To use "
                f"that key, run: {provider.install_command}"
            )
    return None


def open_model(
    model: "str | BaseChatModel", base_url: str | None = None, options: ModelOptions | None = None
) -> SharedModel:
    """Opens a LangChain model, a program, or a named model at its provider. Asks nothing."""
    if not isinstance(model, str):
        from flopsmith.agents.access.chat import ChatModel

        return ChatModel.of_object(model)
    if model.startswith(COMMAND):
        from flopsmith.agents.access.command import CommandModel

        return CommandModel(model, model.removeprefix(COMMAND))

    from flopsmith.agents.access.endpoint import connect

    return connect(model, base_url, options or ModelOptions())
