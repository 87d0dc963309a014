"""Any LangChain chat model as a `Model`: retried, asked only for what it accepts, keys hidden."""

import random
from collections.abc import Sequence
from functools import partial
from time import sleep
from typing import Any, Self

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.runnables import ensure_config
from langchain_core.runnables.config import merge_configs
from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp
from pydantic import SecretStr

from flopsmith.agents.access import deadline, faults, history
from flopsmith.agents.access.deadline import UNHURRIED, Caller
from flopsmith.agents.access.fallbacks import ROOMY_OUTPUT_TOKENS, Variant
from flopsmith.agents.access.providers import Provider, keys_in_environment
from flopsmith.agents.access.reply import Reply
from flopsmith.agents.access.secrets import redacted, secrets_in, without_credentials
from flopsmith.agents.access.tracing import tracing_without
from flopsmith.profiler.units import shortened
from flopsmith.protocol.errors import EnvironmentFault, FlopsmithError, UsageError

_FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 120
_LONGEST_DETAIL = 160


class ChatModel:
    """Implements `SharedModel` on a LangChain chat model."""

    def __init__(self, name: str, variant: Variant, url: str, provider: Provider | None) -> None:
        """`provider` is None for a model that was given as an object."""
        self.name, self._variant, self._provider = name, variant, provider
        self._seconds = deadline.reply_seconds()
        self._has_answered = False
        held = (value for value in vars(variant.chat).values() if isinstance(value, SecretStr))
        self._keys = [key.get_secret_value() for key in held if key]
        self._secrets = [*self._keys, *keys_in_environment(), *secrets_in(url)]
        self._where = f" at {without_credentials(url, self._secrets)}" if url else ""

    @classmethod
    def of_object(cls, chat: BaseChatModel) -> Self:
        if not isinstance(chat, BaseChatModel):
            raise UsageError(
                f"A model is a name or a LangChain chat model, not a {type(chat).__name__}."
            )
        name = _first_text(chat, "model_name", "model", "model_id") or type(chat).__name__
        url = _first_text(chat, "openai_api_base", "anthropic_api_url", "api_base", "base_url")
        return cls(name, Variant(chat), url, None)

    @property
    def takes_tools(self) -> bool:
        return self._variant.takes_tools

    @property
    def whereabouts(self) -> str:
        has_key = self._keys and faults.NO_KEY not in self._keys
        host = self._where and f" at {self._where.split('/')[2]}"
        # Other integrations may hold their credentials in any form.
        is_known = has_key or faults.NO_KEY in self._keys
        return self.name + host + f", {'with' if has_key else 'without'} a key" * bool(is_known)

    def ask(
        self,
        messages: Sequence[BaseMessage],
        tools: Sequence[BaseTool] = (),
        caller: Caller = UNHURRIED,
    ) -> Reply:
        variant = first = self._variant
        failures = 0
        while True:
            offered = tools if variant.takes_tools else ()
            seconds = min(self._seconds, caller.seconds_left())
            try:
                message = deadline.within(seconds, partial(self._send, variant, messages, offered))
                break
            except (FlopsmithError, GraphBubbleUp):
                raise
            except Exception as error:
                detail = faults.detail_of(error, self._secrets)
                if changed := variant.after_refusal(error, detail, messages, bool(offered)):
                    variant = changed
                    continue
                cause, wait = faults.cause_of(error), self._wait_after(error, failures)
                variant = variant.after_failures(error, failures := failures + 1)
            # Outside the handler, so that no fault is chained to an error that quotes the key.
            if cause == "timeout":
                caller.seconds_left()
            if wait is None:
                raise self._fault(cause, detail)
            policy, wait = faults.POLICIES[cause], min(wait, caller.seconds_left())
            caller.retrying(
                f"The model {self.name} {policy.what} ({shortened(detail, _LONGEST_DETAIL)}). "
                f"Retry {failures} follows in {wait:.1f} s."
            )
            sleep(wait)
        self._has_answered = True
        reply = Reply.of(message.model_copy(update=redacted(dict(message), self._secrets)))
        # Only a change is written: calls in other threads may have learnt something meanwhile.
        if (following := variant.after_reply(reply)) is not first:
            self._variant = following
        is_raised = following.has_raised_limit and not variant.has_raised_limit
        for caveat in (*variant.caveats, *self._caveats_of(reply, messages, is_raised)):
            caller.notice(f"The model {self.name} {caveat}")
        return reply

    def _send(
        self, variant: Variant, messages: Sequence[BaseMessage], tools: Sequence[BaseTool]
    ) -> BaseMessage:
        tracing = tracing_without(self._secrets) or {"callbacks": ensure_config().get("callbacks")}
        config = merge_configs(tracing, {"callbacks": [_StreamStopper()]})
        sent = list(messages if tools else map(history.without_tools, messages))
        if variant.retells_history:
            sent = history.as_one_request(messages)
        if variant.marks_cache:
            sent = history.with_cache_marks(sent, goes_on=bool(tools))
        return (variant.chat.bind_tools(tools) if tools else variant.chat).invoke(sent, config)

    def _caveats_of(
        self, reply: Reply, messages: Sequence[BaseMessage], is_limit_raised: bool
    ) -> list[str]:
        caveats, usage = [], reply.usage
        if history.seems_cut(messages, usage.input_tokens):
            caveats.append(
                f"seems to get a cut prompt: its server counted only {usage.input_tokens:,} "
                "tokens. Give it a context of 16,000 tokens or more (in Ollama, with "
                "OLLAMA_CONTEXT_LENGTH)."
            )
        if reply.hit_output_limit:
            count = f" of {usage.output_tokens:,} tokens" * bool(usage.output_tokens)
            remedy = "Raise --max-output-tokens, or lower --reasoning-effort."
            if is_limit_raised:
                remedy = f"Later calls ask for up to {ROOMY_OUTPUT_TOKENS:,} (--max-output-tokens)."
            elif self._provider is None:
                remedy = "Raise the limit of the model object."
            caveats.append(f"was cut off at its output limit{count}. {remedy}")
        return caveats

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

    def _fault(self, cause: faults.Cause, detail: str) -> EnvironmentFault:
        policy = faults.POLICIES[cause]
        what = "needs a key" if cause == "key" and faults.NO_KEY in self._keys else policy.what
        provider = self._provider
        variables = provider and (provider.key_variable or " or ".join(provider.key_variables))
        remedy = policy.remedy.format(key=variables or "your provider's variable")
        return policy.fault(f"The model {self.name}{self._where} {what} ({detail}). {remedy}")


class _StreamStopper(BaseCallbackHandler):
    """Ends an abandoned stream at its next token, for clients whose connection we cannot reach."""

    raise_error = True

    def on_llm_new_token(self, *_: Any, **__: Any) -> None:
        deadline.stop_if_abandoned()


def _first_text(chat: BaseChatModel, *fields: str) -> str:
    values = (getattr(chat, field, None) for field in fields)
    return next((value for value in values if isinstance(value, str)), "")
