"""Builds the client for an OpenAI-compatible endpoint from flags and the environment."""

import math
import os
from urllib.parse import urlsplit

import openai
from langchain_openai import ChatOpenAI
from pydantic import SecretStr

from flopsmith.agents.access.faults import NO_KEY
from flopsmith.agents.models import default_base_url
from flopsmith.protocol.errors import EnvironmentFault, UsageError

_REPLY_SECONDS = 600
_CONNECT_SECONDS = 3
_OPENAI_HOST = "api.openai.com"


def connect(name: str, base_url: str | None) -> ChatOpenAI:
    """A client for the named model. Checks the settings, and makes no request."""
    if not name.strip():
        raise UsageError("The model's name is empty. Pass --model NAME, or --model builtin.")
    url = base_url or default_base_url()
    # Regions have subdomains, such as `eu.`.
    compatible = url is not None and not f".{_host(url)}".endswith(f".{_OPENAI_HOST}")
    return ChatOpenAI(
        model=name,
        base_url=url,
        api_key=SecretStr(_key(name, required=not compatible)),
        timeout=openai.Timeout(_reply_seconds(), connect=_CONNECT_SECONDS),
        max_retries=0,  # ChatModel retries, for every kind of model alike.
        # On chat completions, OpenAI's reasoning models refuse tools, and some refuse every call.
        use_responses_api=not compatible,
        # Responses are stored unless told not to be, and we send the whole history anyway.
        store=None if compatible else False,
        # A parent graph may turn our calls into streams, which must be counted and whole.
        stream_usage=True,
        require_finish_signal=True,
    )


def _host(url: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.hostname
    except ValueError:
        pass
    raise UsageError(
        "The base URL (--base-url or OPENAI_BASE_URL) is not an HTTP address. "
        "Write it like http://localhost:8000/v1."
    )


def _key(name: str, required: bool) -> str:
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise EnvironmentFault("OPENAI_API_KEY holds characters that no key has. Copy it again.")
    if required and not key:
        raise EnvironmentFault(
            f"The model {name} needs a key. Set OPENAI_API_KEY, give --base-url for a local "
            "server, or use --model builtin, which needs no model."
        )
    return key or NO_KEY


def _reply_seconds() -> float:
    try:
        seconds = float(os.environ.get("FLOPSMITH_MODEL_TIMEOUT") or _REPLY_SECONDS)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86_400:
        raise UsageError("FLOPSMITH_MODEL_TIMEOUT must be a number of seconds, up to 86400.")
    return seconds
