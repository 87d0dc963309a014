"""A stored setting that decides where a key goes or what runs applies only if this user chose it.

A flag always counts as a choice, and a receipt remembers it for the next resume.
"""

import shlex
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flopsmith.agents.models import default_base_url, default_model_name
from flopsmith.protocol.errors import UsageError
from flopsmith.store.receipts import Receipts
from flopsmith.store.settings import BUILTIN, DEFAULT_URL, REPLAY, is_stand_in, storable_url

UNISOLATED = "process"

_OPENAI_URL = "https://api.openai.com/v1"
_LONGEST_SHOWN = 1000

_Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Sensitive:
    name: str
    effect: str
    is_safe: Callable[[str], bool] = lambda value: False
    """Whether anyone may store the value."""
    is_used: Callable[[_Settings, bool], bool] = lambda settings, is_begun: True
    """Whether it makes a difference now. `is_begun`: nothing is left to copy from elsewhere."""


def is_default_url(url: str) -> bool:
    default = default_base_url() or _OPENAI_URL
    return url.rstrip("/") in (default.rstrip("/"), storable_url(default).rstrip("/"))


def _redirects_key(settings: _Settings) -> bool:
    models = (settings.get("model"), settings.get("evaluator") or BUILTIN)
    return not (all(map(is_stand_in, models)) or is_default_url(str(settings["base_url"])))


SENSITIVE = (
    Sensitive(
        "base_url",
        "gets your key and your code",
        is_used=lambda settings, is_begun: _redirects_key(settings),
    ),
    Sensitive(
        "python",
        "is run with all your rights",
        is_safe=lambda python: python == sys.executable,
    ),
    Sensitive(
        "sandbox",
        "decides where the folder's code runs, and how it is isolated",
        is_safe=lambda kind: kind in ("auto", "local"),
    ),
    Sensitive(
        "model",
        "is a folder that replies are copied from",
        is_safe=lambda model: not model.startswith(REPLAY) or model == default_model_name(),
        is_used=lambda settings, is_begun: not is_begun,
    ),
)


@dataclass(frozen=True)
class Doubt:
    """A stored value that this user is not known to have chosen."""

    name: str
    value: str
    effect: str
    is_used: bool = True

    @property
    def flag(self) -> str:
        """As it can be pasted into a shell, with no character that a terminal would act on."""
        value = "".join(char if char.isprintable() else repr(char)[1:-1] for char in self.value)
        if len(value) > _LONGEST_SHOWN:
            value = f"{value[:_LONGEST_SHOWN]}... ({len(self.value):,} characters)"
        return f"--{self.name.replace('_', '-')} {shlex.quote(value)}"


def doubts_about(
    settings: _Settings, given: _Settings, receipts: Receipts, is_begun: bool
) -> list[Doubt]:
    """`settings` are the stored ones, with those that are `given` in their place."""
    return [
        Doubt(row.name, str(value), row.effect, row.is_used(settings, is_begun))
        for row in SENSITIVE
        if (value := settings.get(row.name)) not in (None, "", given.get(row.name))
        and not (row.is_safe(str(value)) or (row.name, str(value)) in receipts)
    ]


def require_no_doubt(folder: Path, doubts: Iterable[Doubt]) -> None:
    """One that is not used may stay in the folder, unconfirmed."""
    effects = {doubt.flag: doubt.effect for doubt in doubts if doubt.is_used}
    if effects:
        lines = "".join(f"\n  {flag}: {effect}." for flag, effect in effects.items())
        raise UsageError(
            f"{folder} stores settings that you have not chosen for it on this machine:{lines}\n"
            "Nothing was sent, run or changed. Give those flags with values of your own or, if "
            f"you trust the folder, confirm them once by adding: {' '.join(effects)}"
        )


def note_choices(receipts: Receipts, stored: _Settings, unchosen: Collection[str] = ()) -> None:
    """`stored` are settings as a folder keeps them. Comes before they are written."""
    stored = {**stored, "base_url": stored.get("base_url") or stored.get(DEFAULT_URL)}
    names = (row.name for row in SENSITIVE if row.name not in unchosen)
    receipts.add((name, str(stored[name])) for name in names if stored.get(name) is not None)


def needs_receipts(stored: _Settings) -> bool:
    return any(
        stored.get(row.name) and row.is_used(stored, True) and not row.is_safe(stored[row.name])
        for row in SENSITIVE
    )
