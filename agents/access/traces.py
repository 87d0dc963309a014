"""Keeps keys out of LangSmith, which is sent a model's address, and all that its server says."""

from collections.abc import Sequence
from copy import copy
from typing import Any, cast

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tracers import LangChainTracer
from langsmith import Client

from flopsmith.agents.access.secrets import redacted


def tracing_without(secrets: Sequence[str]) -> RunnableConfig:
    """The config for one call. The application's own tracer and client stay as they are."""
    callbacks = ensure_config().get("callbacks")
    if not isinstance(callbacks, BaseCallbackManager):
        return {}
    callbacks = callbacks.copy()
    callbacks.inheritable_handlers = [_wary(e, secrets) for e in callbacks.inheritable_handlers]
    callbacks.handlers = [_wary(each, secrets) for each in callbacks.handlers]
    return {"callbacks": callbacks}


def _wary(handler: BaseCallbackHandler, secrets: Sequence[str]) -> BaseCallbackHandler:
    if isinstance(handler, LangChainTracer):
        handler = copy(handler)
        handler.client = cast(Client, _RedactingClient(handler.client, secrets))
    return handler


class _RedactingClient:
    def __init__(self, client: Client, secrets: Sequence[str]) -> None:
        self._client, self._secrets = client, secrets

    def create_run(self, **fields: Any) -> None:
        self._client.create_run(**redacted(fields, self._secrets))

    def update_run(self, **fields: Any) -> None:
        self._client.update_run(**redacted(fields, self._secrets))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)
