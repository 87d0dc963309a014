"""A stored setting that decides where a key goes or what runs applies only if this user chose it.

A flag always counts as a choice, and a receipt remembers it for the next resume.
"""

import shlex
import sys
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from flopsmith.agents.models import default_base_url, default_model_name
from flopsmith.protocol.errors import UsageError
from flopsmith.store.receipts import Receipts
from flopsmith.store.run_folder import RESULT, ownership_of, read_plain_run
from flopsmith.store.settings import (
    BUILTIN,
    DEFAULT_URL,
    NEVER_STORED,
    REPLAY,
    Given,
    joined_hints,
    needs_no_endpoint,
    storable_url,
)

_UNISOLATED = "process"
_OPENAI_URL = "https://api.openai.com/v1"
_LONGEST_SHOWN = 1000


@dataclass(frozen=True)
class Sensitive:
    """A setting with which a folder could do harm."""

    name: str
    effect: str
    is_safe: Callable[[str], bool] = lambda value: False
    """Whether anyone may store the value."""
    is_used: Callable[[Given, bool], bool] = lambda settings, is_begun: True
    """Whether it makes a difference now. `is_begun`: nothing is left to copy from elsewhere."""


def is_default_url(url: str) -> bool:
    default = default_base_url() or _OPENAI_URL
    return url.rstrip("/") in (default.rstrip("/"), storable_url(default).rstrip("/"))


def _redirects_key(settings: Given, _: bool) -> bool:
    models = (settings.get("model"), settings.get("evaluator") or BUILTIN)
    return not (all(map(needs_no_endpoint, models)) or is_default_url(str(settings["base_url"])))


SENSITIVE = (
    Sensitive("base_url", "gets your key and your code", is_used=_redirects_key),
    Sensitive("python", "is run with all your rights", lambda python: python == sys.executable),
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
    """One that is not used may stay in the folder, unconfirmed."""

    @property
    def flag(self) -> str:
        """As it can be pasted into a shell, with no character that a terminal would act on."""
        shown = self.value[:_LONGEST_SHOWN]
        value = "".join(char if char.isprintable() else repr(char)[1:-1] for char in shown)
        if shown != self.value:
            value += f"... ({len(self.value):,} characters)"
        return f"--{self.name.replace('_', '-')} {shlex.quote(value)}"


_OTHERS_CODE = Doubt("sandbox", _UNISOLATED, "gives all your rights to code that may not be yours")


def accepts_any_code(flags: Given) -> bool:
    """Whether this very command has `--sandbox process`."""
    return flags.get("sandbox") == _UNISOLATED


def updated(stored: Given, given: Given) -> Given:
    """Stored settings, with those that are given anew in their place. Hints add up."""
    settings = {name: value for name, value in stored.items() if name not in NEVER_STORED}
    settings |= {name: value for name, value in given.items() if value is not None}
    if given.get("hint") is not None:
        settings["hint"] = joined_hints(stored.get("hint"), given["hint"])
    earlier_url = settings.pop(DEFAULT_URL, None)
    # In a new shell, the run must not stray from a private endpoint to OpenAI.
    if earlier_url and not (settings.get("base_url") or default_base_url()):
        settings["base_url"] = earlier_url
    if given.get("sandbox") == "docker":  # An image has its own.
        settings["python"] = given.get("python")
    return settings


def doubts_about(settings: Given, given: Given, receipts: Receipts, is_begun: bool) -> list[Doubt]:
    """The sensitive ones among `updated` settings that neither a flag nor a receipt confirms."""
    return [
        Doubt(row.name, str(value), row.effect, row.is_used(settings, is_begun))
        for row in SENSITIVE
        if (value := settings.get(row.name)) not in (None, "", given.get(row.name))
        and not (row.is_safe(str(value)) or (row.name, str(value)) in receipts)
    ]


def doubts_about_run(run: Path, given: Given, accepts_code: bool) -> list[Doubt]:
    settings, ownership = updated(read_plain_run(run).settings, given), ownership_of(run)
    doubts = doubts_about(settings, given, ownership.receipts, (run / RESULT).exists())
    if settings.get("sandbox") == _UNISOLATED and not (ownership.is_own or accepts_code):
        doubts.append(_OTHERS_CODE)
    return doubts


def require_no_doubt(folder: Path, doubts: Iterable[Doubt]) -> None:
    """Raises `UsageError`, naming all flags that would confirm the doubted values."""
    effects = {doubt.flag: doubt.effect for doubt in doubts if doubt.is_used}
    if effects:
        lines = "".join(f"\n  {flag}: {effect}." for flag, effect in effects.items())
        raise UsageError(
            f"{folder} stores settings that you have not chosen for it on this machine:{lines}\n"
            "Nothing was sent, run or changed. Give those flags with values of your own or, if "
            f"you trust the folder, confirm them once by adding: {' '.join(effects)}"
        )


def trusted_settings(run: Path, flags: Given) -> Given:
    """The settings with which a run would go on. Raises `UsageError` if any is in doubt."""
    settings = updated(read_plain_run(run).settings, flags)
    require_no_doubt(run, doubts_about_run(run, flags, accepts_any_code(flags)))
    return settings


def note_choices(receipts: Receipts, stored: Given, unchosen: Collection[str] = ()) -> None:
    """Keeps receipts for settings that are about to be written to a folder."""
    stored = {**stored, "base_url": stored.get("base_url") or stored.get(DEFAULT_URL)}
    names = (row.name for row in SENSITIVE if row.name not in unchosen)
    receipts.add((name, str(stored[name])) for name in names if stored.get(name) is not None)


def needs_receipts(stored: Given) -> bool:
    """Whether a resume with no receipts would have to ask for a flag."""
    return any(
        stored.get(row.name) and row.is_used(stored, True) and not row.is_safe(stored[row.name])
        for row in SENSITIVE
    )
