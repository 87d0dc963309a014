"""Any LangChain chat model as a `Model`: retried, asked only for what it accepts, keys hidden."""

import random
from collections.abc import Sequence
from copy import copy
from functools import partial
from time import sleep
from typing import Any, cast

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tools import BaseTool
from langchain_core.tracers import LangChainTracer
from langgraph.errors import GraphBubbleUp
from langsmith import Client
from pydantic import SecretStr

from flopsmith.agents.access import faults
from flopsmith.agents.access.reply import Reply
from flopsmith.agents.access.secrets import redacted, secrets_in, without_credentials
from flopsmith.protocol.errors import EnvironmentFault, FlopsmithError, UsageError

_FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 120
_SAMPLING = ("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty", "seed")
# Parameters as servers name them, and the chat model's field that sends each.
_OPTIONAL = {name: name for name in (*_SAMPLING, "reasoning_effort", "max_tokens")} | {
    "max_completion_tokens": "max_tokens",
    "stream_options": "stream_usage",
}


class ChatModel:
    """Implements `Model` on a LangChain chat model."""

    def __init__(self, chat: BaseChatModel) -> None:
        if not isinstance(chat, BaseChatModel):
            raise UsageError(
                f"A model is a name or a LangChain chat model, not a {type(chat).__name__}."
            )
        self._chat = chat
        self.takes_tools = True
        self._has_answered = False
        names = (getattr(chat, field, None) for field in ("model_name", "model", "model_id"))
        self.name = next((name for name in names if isinstance(name, str)), type(chat).__name__)
        self._url = str(getattr(chat, "openai_api_base", None) or "")
        keys = (value for value in vars(chat).values() if isinstance(value, SecretStr) and value)
        self._secrets = [*(key.get_secret_value() for key in keys), *secrets_in(self._url)]

    def ask(self, messages: Sequence[BaseMessage], tools: Sequence[BaseTool] = ()) -> Reply:
        failures = 0
        while True:
            # Read once: calls in other threads may learn of a refusal meanwhile.
            chat, offered = self._chat, tools if self.takes_tools else ()
            try:
                message = self._invoke(chat, messages, offered)
            except (FlopsmithError, GraphBubbleUp):
                raise
            except Exception as error:
                if self._do_without(error, chat, bool(offered)):
                    continue
                wait = self._wait_after(error, failures)
                if wait is None:
                    # Not chained: the client's error may quote the key.
                    raise self._fault(error) from None
                sleep(wait)
                failures += 1
            else:
                self._has_answered = True
                return Reply.of(message.model_copy(update=redacted(dict(message), self._secrets)))

    def _invoke(
        self, chat: BaseChatModel, messages: Sequence[BaseMessage], tools: Sequence[BaseTool]
    ) -> BaseMessage:
        config = _tracing_without(self._secrets)
        if tools:
            return chat.bind_tools(tools).invoke(list(messages), config)
        return chat.invoke([_without_tools(message) for message in messages], config)

    def _do_without(self, error: Exception, chat: BaseChatModel, sent_tools: bool) -> bool:
        """Drops, for good, whatever the error refuses."""
        for parameter, field in _OPTIONAL.items():
            is_set = getattr(chat, field, None) is not None
            if is_set and faults.refuses_parameter(error, parameter):
                self._chat = chat.model_copy(update={field: None})
                return True
        if sent_tools and (isinstance(error, NotImplementedError) or faults.refuses_tools(error)):
            self.takes_tools = False
            return True
        return False

    def _wait_after(self, error: Exception, failures: int) -> float | None:
        """The seconds until the next try, or None to give up."""
        cause = faults.cause_of(error)
        if cause == "unreachable" and self._has_answered:
            cause = "server"  # The address is right, so the server may be restarting.
        if failures >= faults.POLICIES[cause].retries:
            return None
        wait = faults.retry_after(error)
        if wait is None:
            wait = _FIRST_WAIT_SECONDS * 2**failures * random.uniform(1, 1.25)
        return wait if wait <= _LONGEST_WAIT_SECONDS else None

    def _fault(self, error: Exception) -> EnvironmentFault:
        cause = faults.cause_of(error)
        policy = faults.POLICIES[cause]
        detail = faults.detail_of(error, self._secrets)
        where = f" at {without_credentials(self._url, self._secrets)}" if self._url else ""
        what = "needs a key" if cause == "key" and faults.NO_KEY in self._secrets else policy.what
        return policy.fault(f"The model {self.name}{where} {what} ({detail}). {policy.remedy}")


def _without_tools(message: BaseMessage) -> BaseMessage:
    """The message as plain text, since a server that refuses tools refuses their history too."""
    if isinstance(message, ToolMessage):
        return HumanMessage(f"The result of {message.name}:\n{message.text}")
    if isinstance(message, AIMessage) and message.tool_calls:
        calls = (f"I called {call['name']} with {call['args']}" for call in message.tool_calls)
        return AIMessage("\n".join([message.text, *calls]))
    return message


def _tracing_without(secrets: Sequence[str]) -> RunnableConfig:
    """One call's config, which keeps keys out of LangSmith and leaves the caller's tracer alone.

    LangSmith is sent a model's address, and all that its server says.
    """
    callbacks = ensure_config().get("callbacks")
    if not isinstance(callbacks, BaseCallbackManager):
        return {}
    callbacks = callbacks.copy()
    redacting = partial(_redacting, secrets=secrets)
    callbacks.inheritable_handlers = list(map(redacting, callbacks.inheritable_handlers))
    callbacks.handlers = list(map(redacting, callbacks.handlers))
    return {"callbacks": callbacks}


def _redacting(handler: BaseCallbackHandler, secrets: Sequence[str]) -> BaseCallbackHandler:
    if isinstance(handler, LangChainTracer):
        handler = copy(handler)
        handler.client = cast(Client, _RedactingClient(handler.client, secrets))
    return handler


class _RedactingClient:
    """A LangSmith client that removes secrets from the runs that it sends."""

    def __init__(self, client: Client, secrets: Sequence[str]) -> None:
        self._client, self._secrets = client, secrets

    def create_run(self, **fields: Any) -> None:
        self._client.create_run(**redacted(fields, self._secrets))

    def update_run(self, **fields: Any) -> None:
        self._client.update_run(**redacted(fields, self._secrets))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)
