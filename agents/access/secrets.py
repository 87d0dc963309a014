"""Keeps keys out of whatever is shown or stored. Some servers echo them, and some URLs hold one."""

import re
from base64 import b64encode
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

_SHORTEST_KEY = 8
"""A placeholder such as "x" is no secret, and replacing it would garble code."""
_USER = re.compile(r"(?<=//)([^/?#]*)@")


def secrets_in(url: str) -> list[str]:
    """What stands before the `@`, also as HTTP would send it, and the values after the `?`."""
    found = re.findall(r"=([^&#]+)", url.partition("?")[2])
    if user := _USER.search(url):
        found += [*user[1].split(":"), b64encode(unquote(user[1]).encode()).decode()]
    return [form for secret in found if secret for form in (secret, unquote(secret))]


def without_credentials(url: str, secrets: Sequence[str]) -> str:
    """The address as it may be shown: with no user, query or secret."""
    return str(redacted(re.split("[?#]", _USER.sub("", url, count=1))[0], secrets))


def redacted(value: Any, secrets: Sequence[str]) -> Any:
    """A copy of text or JSON-like data, with no secret and nothing that UTF-8 cannot hold."""
    if isinstance(value, dict):
        return {redacted(key, secrets): redacted(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [redacted(item, secrets) for item in value]
    if not isinstance(value, str):
        return value
    for secret in secrets:
        if len(secret) >= _SHORTEST_KEY:
            value = value.replace(secret, "[key]")
    return value.encode(errors="replace").decode()
