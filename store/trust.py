"""A stored setting that decides where a key goes or what runs applies only if this user chose it.

A flag always counts as a choice, and a receipt remembers it for the next resume.
"""

import os
import re
import shlex
import sys
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from flopsmith.agents.access.providers import OPENAI, Provider
from flopsmith.agents.models import COMMAND, default_model_name
from flopsmith.protocol.errors import UsageError
from flopsmith.store.receipts import Fact, Receipts
from flopsmith.store.run_folder import RESULT, ownership_of, read_plain_run
from flopsmith.store.settings import (
    DEFAULT_URL,
    NEVER_STORED,
    REPLAY,
    Given,
    joined_hints,
    provider_at_base_url,
    provider_of,
    storable_url,
)

_UNISOLATED = "process"
_LONGEST_SHOWN = 1000
_ROLES = ("model", "evaluator")


@dataclass(frozen=True)
class Sensitive:
    """A setting with which a folder could do harm."""

    name: str
    effect: str
    is_safe: Callable[[str], bool] = lambda value: False
    """Whether anyone may store the value."""
    is_used: Callable[[Given, bool], bool] = lambda settings, is_begun: True
    """Whether it makes a difference now. `is_begun`: nothing is left to copy from elsewhere."""


def is_default_url(url: str, provider: Provider) -> bool:
    default = provider.url_from_environment or provider.url
    return url.rstrip("/") in (default.rstrip("/"), storable_url(default).rstrip("/"))


def _redirects_key(settings: Given, _: bool) -> bool:
    # With no stored model, the default one is used, which may be OpenAI's.
    provider = provider_at_base_url(settings) or (None if settings.get("model") else OPENAI)
    return provider is not None and not is_default_url(str(settings["base_url"]), provider)


def _runs_no_program(model: str) -> bool:
    return not model.startswith(COMMAND) or model == default_model_name()


def _uses_no_other_key(model: str) -> bool:
    return provider_of(model) in (None, OPENAI) or model == default_model_name()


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
    *(Sensitive(role, "is run with all your rights", _runs_no_program) for role in _ROLES),
    *(Sensitive(role, "gets your code, on your account", _uses_no_other_key) for role in _ROLES),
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
    before, provider = (provider_at_base_url(some) or OPENAI for some in (stored, settings))
    if provider is before:
        # In a new shell, the run must not stray from a private endpoint to the public one.
        if earlier_url and not (settings.get("base_url") or provider.url_from_environment):
            settings["base_url"] = earlier_url
    elif before not in (provider_of(settings.get(role)) for role in _ROLES):
        settings["base_url"] = given.get("base_url")  # The stored one is another provider's.
    if given.get("sandbox") == "docker":  # An image has its own.
        settings["python"] = given.get("python")
    return settings


def doubts_about(settings: Given, given: Given, receipts: Receipts, is_begun: bool) -> list[Doubt]:
    """The sensitive ones among `updated` settings that neither a flag nor a receipt confirms."""
    return [
        Doubt(row.name, str(value), row.effect, row.is_used(settings, is_begun))
        for row in SENSITIVE
        if (value := settings.get(row.name)) not in (None, "", given.get(row.name))
        and not (row.is_safe(str(value)) or _is_confirmed(row.name, settings, receipts))
    ]


def doubts_about_run(run: Path, given: Given, accepts_code: bool) -> list[Doubt]:
    settings, ownership = updated(read_plain_run(run).settings, given), ownership_of(run)
    doubts = doubts_about(settings, given, ownership.receipts, (run / RESULT).exists())
    return doubts + doubts_about_code(settings, ownership.is_own, accepts_code)


def doubts_about_code(settings: Given, is_own: bool, accepts_code: bool) -> list[Doubt]:
    is_exposed = settings.get("sandbox") == _UNISOLATED
    return [_OTHERS_CODE] if is_exposed and not (is_own or accepts_code) else []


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
    receipts.add(_fact(name, stored) for name in names if stored.get(name) is not None)
    models = (str(stored.get(role)) for role in _ROLES if role not in unchosen)
    receipts.add(_place_of(model) for model in models if model.startswith(COMMAND))


def _fact(name: str, settings: Given) -> Fact:
    """What a receipt confirms. One for a URL holds for one provider's key."""
    provider = provider_at_base_url(settings) or OPENAI
    is_another_key = name == "base_url" and provider is not OPENAI
    return f"{name} of {provider.name}" if is_another_key else name, str(settings[name])


def _is_confirmed(name: str, settings: Given, receipts: Receipts) -> bool:
    """A command that names a file by a relative path is confirmed for one working directory."""
    value = str(settings[name])
    words = re.findall(r"""[^\s'"=]+""", value.removeprefix(COMMAND))
    is_local = value.startswith(COMMAND) and any(
        not word.startswith("/") and os.access(word, os.F_OK) for word in words if "\0" not in word
    )
    return _fact(name, settings) in receipts and (not is_local or _place_of(value) in receipts)


def _place_of(command: str) -> Fact:
    return command, str(Path.cwd())


def needs_receipts(stored: Given) -> bool:
    """Whether a resume with no receipts would have to ask for a flag."""
    return any(
        stored.get(row.name) and row.is_used(stored, True) and not row.is_safe(stored[row.name])
        for row in SENSITIVE
    )
