"""Sorts the errors of model clients by what to do about them."""

import re
import time
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Literal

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
        "Set OPENAI_API_KEY (or your provider's variable) to a key that may use this model.",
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
        "Check that --base-url names a working OpenAI-compatible server, or try again later.",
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
_NO_MODEL = re.compile(
    r"model_not_found|(unknown|invalid|no such|not a valid) model"
    r"|model\b.{0,100}(not found|does not exist)"
)
_OVERFLOW = re.compile(r"context[ _](length|size|window)|prompt is too long")
_TOOLS = re.compile(r"(?<![a-z])tools?(?![a-z])|function[ _]call|\bfunctions\b")


def cause_of(error: Exception) -> Cause:
    status, text = _status(error), _text(error)
    # By name, since each provider brings its own HTTP library.
    kinds = " ".join(type(link).__name__ for link in _chain(error))
    if status in (401, 403) or isinstance(
        error, exceptions.ModelAuthenticationError | exceptions.ModelPermissionDeniedError
    ):
        return "key"
    if status == 402 or _QUOTA.search(text):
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


def refuses_tools(error: Exception) -> bool:
    # llama.cpp says so with a 500, and OpenRouter with a 404.
    said_no = _status(error) in (400, 404, 422, 500, 501) or cause_of(error) == "request"
    return said_no and cause_of(error) != "context" and bool(_TOOLS.search(_text(error)))


def refuses_parameter(error: Exception, name: str) -> bool:
    return cause_of(error) == "request" and name in _text(error)


def retry_after(error: Exception) -> float | None:
    """The seconds that the server asked us to wait."""
    headers = getattr(getattr(error, "response", None), "headers", None) or {}
    value = headers.get("retry-after", "")
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    try:
        return max(parsedate_to_datetime(str(value)).timestamp() - time.time(), 0.0)
    except ValueError:
        return None


def detail_of(error: Exception, secrets: list[str]) -> str:
    """The server's own words, short, and without the key that some servers echo."""
    body = getattr(error, "body", None)
    text = str(body.get("message") or error) if isinstance(body, dict) else str(error)
    for secret in secrets:
        # A short placeholder such as "x" must not eat letters from other words.
        pattern = re.escape(secret) if len(secret) > 7 else rf"\b{re.escape(secret)}\b"
        text = re.sub(pattern, "[key]", text)
    text = re.sub(r"\bsk-[\w*.-]+", "[key]", text)
    text = " ".join("".join(c if c.isprintable() else " " for c in text[:1000]).split())[:200]
    status = _status(error)
    return f"HTTP {status}: {text}" if status else text or type(error).__name__


def _status(error: Exception) -> int | None:
    for holder in (error, getattr(error, "response", None)):
        status = getattr(holder, "status_code", None)
        if isinstance(status, int) and status >= 300:
            return status
    return None


def _text(error: Exception) -> str:
    labels = (getattr(error, field, None) or "" for field in ("code", "type", "param"))
    return " ".join(map(str, [*labels, error]))[:4000].lower()


def _chain(error: BaseException) -> list[BaseException]:
    links = [error]
    while (cause := links[-1].__cause__) is not None and cause not in links:
        links.append(cause)
    return links
