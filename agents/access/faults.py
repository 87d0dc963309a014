"""Sorts the errors of model clients by what to do about them."""

import json
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, Literal

from langchain_core import exceptions

from flopsmith.protocol.errors import EnvironmentFault

NO_KEY = "no-key-given"
"""Sent to servers that need no key, because the client insists on one."""

Cause = Literal[
    "key", "quota", "model", "context", "request", "rate", "server", "timeout", "unreachable"
]


class CallFailed(EnvironmentFault):
    """This call got no reply, but nothing says that the next one will fail too."""


@dataclass(frozen=True)
class Policy:
    """How often to retry after an error with one cause, and what to tell the user then."""

    what: str
    remedy: str
    retries: int = 0
    fault: type[EnvironmentFault] = CallFailed


POLICIES: dict[Cause, Policy] = {
    "key": Policy(
        "rejected the key",
        "Set {key} to a key that may use this model.",
        fault=EnvironmentFault,
    ),
    "quota": Policy(
        "has no quota left for this key",
        "Add credit to the account, or use --model builtin.",
        fault=EnvironmentFault,
    ),
    "model": Policy(
        "was not found",
        "Check the name given to --model, and that --base-url ends in the API's root, often /v1.",
        fault=EnvironmentFault,
    ),
    "context": Policy(
        "cannot hold the prompt", "Give it a context of 16,000 tokens or more, or use another."
    ),
    "request": Policy("refused the request", "Check --model and --base-url."),
    "rate": Policy("is rate-limited", "Try again later, or raise the account's limit.", retries=7),
    "server": Policy(
        "gave no usable response",
        "Check that --base-url names a working server of this API, or try again later.",
        retries=5,
    ),
    "timeout": Policy(
        "timed out", "Raise FLOPSMITH_MODEL_TIMEOUT (seconds), or try again later.", retries=2
    ),
    "unreachable": Policy(
        "is unreachable",
        "Check --base-url and that the server is running, or use --model builtin.",
        retries=1,
    ),
}

_QUOTA = re.compile(
    r"insufficient_quota|exceeded your current quota|credit[ _]balance|hard_limit"
    r"|(spend|usage)_limit_exceeded"
)
# Gemini calls its limit per minute a quota too, and then names a delay.
_RETRY_DELAY = re.compile(r"(?:retrydelay\W+|retry in )(\d+(?:\.\d+)?)s")
_LASTING_QUOTA = re.compile(r"per_?day|limit: 0\b")
_BAD_KEY = re.compile(r"api_key_invalid|api key (not valid|expired)|valid api key")
_NO_MODEL = re.compile(
    r"model_not_found|(unknown|invalid|no such|not a valid) model"
    r"|model\b.{0,100}(not found|does not exist|not exist)"
)
_OVERFLOW = re.compile(
    r"context[ _]?(length|size|window)|prompt is too long|input token.{0,30} exceed"
)
_TOOLS = re.compile(r"(?<![a-z])tools?(?![a-z])|function[ _]call|\bfunctions\b")
_MAX_DETAIL_CHARS = 500


def cause_of(error: Exception) -> Cause:
    status, text = _status(error), _text(error)
    # By name, since each provider brings its own HTTP library.
    kinds = " ".join(type(link).__name__ for link in _chain(error))
    refused = exceptions.ModelAuthenticationError | exceptions.ModelPermissionDeniedError
    if status in (401, 403) or isinstance(error, refused) or _BAD_KEY.search(text):
        return "key"
    is_passing = _RETRY_DELAY.search(text) and not _LASTING_QUOTA.search(text)
    if status == 402 or (_QUOTA.search(text) and not is_passing):
        return "quota"
    if status == 429 or isinstance(error, exceptions.ModelRateLimitError):
        return "rate"
    if status == 413 or isinstance(error, exceptions.ContextOverflowError):
        return "context"
    if status == 404 or isinstance(error, exceptions.ModelNotFoundError):
        return "model"
    if re.search("ConnectError|ConnectTimeout|ConnectionRefused|ProxyError", kinds):
        return "unreachable"
    if status == 408 or "Timeout" in kinds:
        return "timeout"
    if _OVERFLOW.search(text):
        return "context"
    if status is not None and status < 500 and status != 409:
        return "model" if _NO_MODEL.search(text) else "request"
    return "request" if isinstance(error, exceptions.ModelInvalidRequestError) else "server"


def refuses(error: Exception, pattern: str) -> bool:
    """Whether the error is a refusal of the request whose text has `pattern`."""
    return cause_of(error) == "request" and bool(re.search(pattern, _text(error), re.IGNORECASE))


def refuses_feature(error: Exception, pattern: str) -> bool:
    """As `refuses`, for what llama.cpp refuses with a 500, and OpenRouter with a 404."""
    cause = cause_of(error)
    said_no = cause == "request" or (
        cause in ("model", "server") and _status(error) in (400, 404, 422, 500, 501)
    )
    return said_no and bool(re.search(pattern, _text(error)))


def refuses_tools(error: Exception) -> bool:
    return refuses_feature(error, _TOOLS.pattern)


def retry_after(error: Exception) -> float | None:
    """The seconds that the server asked us to wait."""
    responses = (getattr(link, "response", None) for link in _chain(error))
    headers: Any = next(filter(None, (getattr(sent, "headers", None) for sent in responses)), {})
    value = headers.get("retry-after", "")
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    try:
        return max(parsedate_to_datetime(str(value)).timestamp() - time.time(), 0.0)
    except ValueError:
        return float(delay[1]) if (delay := _RETRY_DELAY.search(_text(error))) else None


def detail_of(error: Exception, secrets: Sequence[str]) -> str:
    """The server's own words, short, and without the key that some servers echo."""
    text, status = one_line(_message_in(_body(error)) or str(error), secrets), _status(error)
    return f"HTTP {status}: {text}" if status else text or type(error).__name__


def one_line(text: str, secrets: Sequence[str]) -> str:
    """Another program's text as it may be shown: short, printable, and with no key."""
    for secret in secrets:
        # A short placeholder such as "x" must not eat letters from other words.
        pattern = re.escape(secret) if len(secret) > 7 else rf"\b{re.escape(secret)}\b"
        text = re.sub(pattern, "[key]", text)
    text = re.sub(r"\bsk-[\w*.-]+", "[key]", text)[: 4 * _MAX_DETAIL_CHARS]
    words = "".join(char if char.isprintable() else " " for char in text).split()
    return " ".join(words)[:_MAX_DETAIL_CHARS]


def _body(error: Exception) -> Any:
    """What the server sent, as its client has parsed it."""
    bodies = (getattr(link, field, None) for link in _chain(error) for field in ("body", "details"))
    return next((body for body in bodies if body and isinstance(body, dict | list | str)), None)


def _message_in(body: Any) -> str:
    """The message of an error body. Gemini wraps it in a list, and a router quotes its provider."""
    if isinstance(body, list):
        return " ".join(map(_message_in, body))
    if not isinstance(body, dict):
        return str(body or "")
    quoted = body["metadata"].get("raw") if isinstance(body.get("metadata"), dict) else None
    own = next(filter(None, map(body.get, ("message", "error", "detail"))), None)
    return ": ".join(filter(None, map(_message_in, [own, quoted]))) or json.dumps(body)


def _status(error: Exception) -> int | None:
    for link in _chain(error):
        response = getattr(link, "response", None)
        # Google's errors have `code`, as have those that come within a stream.
        for holder, field in ((link, "status_code"), (response, "status_code"), (link, "code")):
            if re.fullmatch(r"[345]\d\d", status := str(getattr(holder, field, None))):
                return int(status)
    return None


def _text(error: Exception) -> str:
    labels = (getattr(error, field, None) or "" for field in ("code", "type", "param"))
    return " ".join(map(str, [*labels, _body(error) or error]))[:4000].lower()


def _chain(error: BaseException) -> list[BaseException]:
    links = [error]
    while (cause := links[-1].__cause__) is not None and cause not in links:
        links.append(cause)
    return links
