"""Keeps keys out of the traces of model calls."""

from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import Any, cast

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tracers import LangChainTracer
from langsmith import Client

from flopsmith.agents.access.secrets import redacted


def tracing_without(secrets: Sequence[str]) -> RunnableConfig:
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
