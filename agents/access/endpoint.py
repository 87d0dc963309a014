"""Builds a named model's client from flags and the environment. A key goes to its own provider."""

import os
from typing import Any
from urllib.parse import urlsplit

import httpx2
import openai
from langchain_core.language_models import BaseChatModel
from pydantic import SecretStr, ValidationError

from flopsmith.agents.access import providers
from flopsmith.agents.access.chat import ChatModel
from flopsmith.agents.access.compatible import Endpoint
from flopsmith.agents.access.deadline import reply_seconds, watch_response
from flopsmith.agents.access.fallbacks import ROOMY_OUTPUT_TOKENS, Variant
from flopsmith.agents.access.faults import NO_KEY, detail_of
from flopsmith.agents.access.providers import ANTHROPIC, DEEPSEEK, GOOGLE, OPENAI, Provider
from flopsmith.agents.access.secrets import secrets_in
from flopsmith.agents.models import ModelOptions
from flopsmith.protocol.errors import EnvironmentFault, UsageError

_CONNECT_SECONDS = 3
_OPENAI_HOST = "api.openai.com"
_HOOKS = {"response": [watch_response]}


def connect(model: str, base_url: str | None, options: ModelOptions) -> ChatModel:
    """Checks the settings, and makes no request."""
    provider, name = providers.split_name(model)
    if not name.strip():
        raise UsageError("The model's name is empty. Pass --model NAME, or --model builtin.")
    if not provider.is_installed:
        raise EnvironmentFault(
            f"The model {model} needs the package {provider.module}. "
            f"Run: {provider.install_command}"
        )
    url = base_url or provider.url_from_environment or provider.url
    if url:
        _require_http(url, provider)
    key = _key(model, provider, url) if provider.key_variables else ""
    try:
        chat = _CLIENTS.get(provider, _through_langchain)(provider, name, url, key, options)
    except ValidationError as error:
        raise _bad_settings(model, error, url, options) from None
    variant = Variant(
        chat, marks_cache=provider is ANTHROPIC, may_raise_limit=not options.max_output_tokens
    )
    return ChatModel(model, variant, url, provider)


def _openai(
    provider: Provider, name: str, url: str, key: str, options: ModelOptions
) -> BaseChatModel:
    is_openai = _is_own_address(url, OPENAI)
    proxy = os.environ.get("OPENAI_PROXY") if provider is OPENAI else None
    return Endpoint(
        model=name,
        base_url=url,
        api_key=SecretStr(key),
        timeout=_timeout(),
        http_client=openai.DefaultHttpxClient(event_hooks=_HOOKS, proxy=proxy or None),
        openai_proxy=None,
        http_socket_options=(),  # With its own, LangChain warns that it ignores the system's proxy.
        max_retries=0,  # ChatModel retries, for every kind of model alike.
        # On chat completions, OpenAI's reasoning models refuse tools, and some refuse every call.
        use_responses_api=is_openai,
        # Responses are stored unless told not to be, and we send the whole history anyway.
        store=False if is_openai else None,
        reasoning_effort=options.reasoning_effort,
        max_tokens=options.max_output_tokens,
        streaming=True,
        stream_usage=True,
        require_finish_signal=True,
    )


def _anthropic(_: Provider, name: str, url: str, key: str, options: ModelOptions) -> BaseChatModel:
    from langchain_anthropic import ChatAnthropic

    token = os.environ.get("ANTHROPIC_AUTH_TOKEN", "").strip() if key == NO_KEY else ""
    settings: dict[str, Any] = {
        **({"auth_token": token} if token else {"api_key": key}),
        "reasoning_effort": options.reasoning_effort,
        "max_tokens": options.max_output_tokens,
        # It follows no redirect, which could take a header with the key to another host.
        "http_client": httpx2.Client(
            event_hooks=_HOOKS, proxy=os.environ.get("ANTHROPIC_PROXY") or None
        ),
    }
    chat = ChatAnthropic(
        model=name,
        base_url=url,
        timeout=_timeout(),
        anthropic_proxy=None,
        max_retries=0,
        streaming=True,
        require_finish_signal=True,
        **settings,
    )
    if not (options.max_output_tokens or (chat.profile or {}).get("max_output_tokens")):
        chat.max_tokens = ROOMY_OUTPUT_TOKENS  # For a model that it does not know, it sends 4,096.
    return chat


def _google(_: Provider, name: str, url: str, key: str, options: ModelOptions) -> BaseChatModel:
    from langchain_google_genai import ChatGoogleGenerativeAI

    return ChatGoogleGenerativeAI(
        model=name,
        base_url=url,
        api_key=key,
        vertexai=False,
        use_interactions_api=False,  # That one keeps the conversation on the server.
        timeout=reply_seconds(),
        client_args={"event_hooks": _HOOKS, "follow_redirects": False},
        max_retries=1,  # Google counts the first try.
        reasoning_effort=options.reasoning_effort,
        max_output_tokens=options.max_output_tokens,
        streaming=True,
        require_finish_signal=True,
    )


def _through_langchain(
    provider: Provider, name: str, url: str, _: str, options: ModelOptions
) -> BaseChatModel:
    """Any other integration, which finds its own key and address."""
    from langchain.chat_models import init_chat_model

    flags = {
        "base_url": ("--base-url", url or None),
        "reasoning_effort": ("--reasoning-effort", options.reasoning_effort),
        "max_tokens": ("--max-output-tokens", options.max_output_tokens),
    }
    given: dict[str, Any] = {field: value for field, (_, value) in flags.items() if value}
    try:
        chat: BaseChatModel = init_chat_model(name, model_provider=provider.name, **given)
    except ValidationError:
        raise
    except Exception as error:  # A missing package or key, in each integration's own words.
        raise _not_opened(f"{provider.name}:{name}", error, url) from None
    for flag, value in flags.values():
        # Integrations ignore what they do not know, and would then call the public address.
        if value and value not in vars(chat).values():
            raise UsageError(f"LangChain's {provider.name} client takes no {flag}. Leave it out.")
    streaming = {"streaming", "stream_usage"} & type(chat).model_fields.keys()
    return chat.model_copy(update=dict.fromkeys(streaming, True))


_CLIENTS = {OPENAI: _openai, DEEPSEEK: _openai, ANTHROPIC: _anthropic, GOOGLE: _google}


def _timeout() -> httpx2.Timeout:
    return httpx2.Timeout(reply_seconds(), connect=_CONNECT_SECONDS)


def _require_http(url: str, provider: Provider) -> None:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return
    except ValueError:
        pass
    sources = " or ".join(["--base-url", *provider.url_variables[:1]])
    raise UsageError(
        f"The base URL ({sources}) is not an HTTP address. Write it like http://localhost:8000/v1."
    )


def _is_own_address(url: str, provider: Provider) -> bool:
    own = _OPENAI_HOST if provider is OPENAI else urlsplit(provider.url).hostname
    return f".{urlsplit(url).hostname}".endswith(f".{own}")  # Regions have subdomains, as `eu.`.


def _key(model: str, provider: Provider, url: str) -> str:
    key = provider.key
    if not (key.isascii() and key.isprintable()):
        raise EnvironmentFault(
            f"{provider.key_variable} holds characters that no key has. Copy it again."
        )
    if not key and _is_own_address(url, provider):
        raise EnvironmentFault(
            f"The model {model} needs a key. Set {' or '.join(provider.key_variables)}, give "
            "--base-url for a local server, or use --model builtin, which needs no model."
            + _other_providers(model)
            * (provider is OPENAI)
        )
    return key or NO_KEY


def _other_providers(model: str) -> str:
    examples = ", ".join(f"{provider.name}:NAME" for provider in providers.BY_PREFERENCE[1:])
    return f" If {model} is another provider's, name that too: {examples}."


def _bad_settings(model: str, error: ValidationError, url: str, options: ModelOptions) -> Exception:
    problem = error.errors()[0]
    if options.reasoning_effort and problem["input"] == options.reasoning_effort:
        return UsageError(
            f"{model} has no --reasoning-effort {options.reasoning_effort}. {problem['msg']}."
        )
    # Not the whole error, which quotes all settings.
    return _not_opened(model, ValueError(problem["msg"]), url)


def _not_opened(model: str, error: Exception, url: str) -> EnvironmentFault:
    detail = detail_of(error, [*providers.keys_in_environment(), *secrets_in(url)])
    return EnvironmentFault(f"The model {model} cannot be opened: {detail}")
