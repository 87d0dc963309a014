"""When a patched function may run the winner. Every other call gets the user's own code.

A guard is a list of conditions that must all hold. A new one is a class with a `code` method,
added to the lists in `plans_for`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

from flopsmith.export.facts import Autograd, Entry

Whose = Literal["original", "winner", "none"]


@dataclass(frozen=True)
class Parameter:
    name: str
    position: int | None
    """None unless it takes one positional argument."""
    is_optional: bool = False
    """Its default is None."""


@dataclass(frozen=True)
class Site:
    """The function that a guard stands in, and what its code can name there."""

    parameters: Sequence[Parameter] | None
    """Without `self`. None for one that takes `*args, **kwargs` and passes them on."""
    tensor_holders: Sequence[str]
    """The globals that the original reads, and that may hold tensors."""
    helpers: Mapping[str, str]
    """What the functions of `autograd_guard.py` are called in this file."""
    receiver: str | None = None
    """In a method, the name of `self`."""
    owner: str = ""
    """Its class."""
    own_methods: Sequence[str] = ()
    """The other methods of that class that the original calls."""


class Condition(Protocol):
    def code(self, site: Site) -> str | None:
        """An expression that is true if the winner may run. None if it always may."""


@dataclass(frozen=True)
class NoGradients:
    """Nothing that the call reads needs a gradient."""

    def code(self, site: Site) -> str:
        parameters = site.parameters
        names = ["args", "kwargs"] if parameters is None else [p.name for p in parameters]
        return _unless_autograd(site, [*names, *filter(None, [site.receiver])])


@dataclass(frozen=True)
class JudgedGradients:
    """Only what the winner's gradients were judged for needs one."""

    entry: Entry
    is_pytorch: bool
    """Then any argument may be a tensor, and the original may run under `torch.func`."""

    def code(self, site: Site) -> str | None:
        entry, values = self.entry, self._other_arguments(site)
        if site.receiver and (self.is_pytorch or entry.has_unjudged_weights):
            judged = ", ".join([site.receiver, *map(repr, entry.judged_weights)])
            values.append(f"{site.helpers['weights_except']}({judged})")
        is_needed = values or site.tensor_holders or self.is_pytorch
        return _unless_autograd(site, values) if is_needed else None

    def _other_arguments(self, site: Site) -> list[str]:
        judged, unjudged = set(self.entry.judged), set(self.entry.unjudged)
        if site.parameters is not None:
            return [
                parameter.name
                for parameter in site.parameters
                if not (keys := {parameter.name, parameter.position}) & judged
                if self.is_pytorch or parameter.is_optional or keys & unjudged
            ]
        if not (self.is_pytorch or unjudged):
            return []
        end = max((key + 1 for key in judged if isinstance(key, int)), default=0)
        between = [f"args[{at}:{at + 1}]" for at in range(end) if at not in judged]
        return [*between, f"args[{end}:]", "kwargs"]


@dataclass(frozen=True)
class GradModeOff:
    """For code whose tensors cannot be listed. It also holds alike in all nested calls."""

    def code(self, site: Site) -> str:
        return f"not ({site.helpers['needs_autograd']}() or torch.is_grad_enabled())"


@dataclass(frozen=True)
class JudgedMode:
    training: bool

    def code(self, site: Site) -> str | None:
        return site.receiver and f"{'not ' * (not self.training)}{site.receiver}.training"


@dataclass(frozen=True)
class NotOverridden:
    """The winner does not call a subclass's version of a method, as the original does."""

    def code(self, site: Site) -> str:
        return " and ".join(
            f"type({site.receiver}).{name} is {site.owner}.{name}" for name in site.own_methods
        )


@dataclass(frozen=True)
class Plan:
    """One way to patch a file."""

    guards: Mapping[str, Sequence[Condition]] = field(default_factory=dict)
    """By judged function, such as `rms_norm`, `Norm` or `Norm.apply`."""
    inner: Sequence[Condition] = (NoGradients(), NotOverridden())
    """For the modules that those call."""
    gradients: Mapping[str, Whose] = field(default_factory=dict)
    refuses_double_backward: bool = False
    """The winner's backward raises under `create_graph=True`."""
    tensor_holders: frozenset[str] = frozenset()
    renamed_weights: Mapping[str, Mapping[str, str]] = field(default_factory=dict)


def plans_for(functions: Sequence[str], autograd: Autograd | None) -> Iterator[Plan]:
    """From the one that runs the winner most often to the safest. The first that passes is used."""
    if autograd is None:
        safest = (GradModeOff(), NotOverridden())
        unknown: dict[str, Whose] = dict.fromkeys(functions, "original")
        yield Plan(dict.fromkeys(functions, safest), safest, unknown)
        return
    if any(entry.was_judged_with_gradients for entry in autograd.entries.values()):
        yield (trained := _plan(autograd, NoGradients(), winner_trains=True))
        yield replace(trained, refuses_double_backward=True)
    yield _plan(autograd, NoGradients(), winner_trains=False)
    yield _plan(autograd, GradModeOff(), winner_trains=False)


def guard_code(conditions: Sequence[Condition], site: Site) -> str:
    """Empty if the winner may always run."""
    return " and ".join(filter(None, (condition.code(site) for condition in conditions)))


def _plan(autograd: Autograd, without_gradients: Condition, winner_trains: bool) -> Plan:
    guards: dict[str, list[Condition]] = {}
    gradients: dict[str, Whose] = dict.fromkeys(autograd.entries, "none")
    for function, entry in autograd.entries.items():
        if not entry.is_differentiable:
            continue
        trains = winner_trains and entry.was_judged_with_gradients
        gradients[function] = "winner" if trains else "original"
        guards[function] = [
            JudgedGradients(entry, autograd.is_pytorch) if trains else without_gradients,
            *([] if entry.only_mode is None else [JudgedMode(entry.only_mode)]),
            *([NotOverridden()] if autograd.is_pytorch or not trains else []),
        ]
    return Plan(
        guards,
        (without_gradients, NotOverridden()),
        gradients,
        tensor_holders=frozenset(autograd.tensor_holders),
        renamed_weights={name: entry.renamed_weights for name, entry in autograd.entries.items()},
    )


def _unless_autograd(site: Site, values: list[str]) -> str:
    return f"not {site.helpers['needs_autograd']}({', '.join([*values, *site.tensor_holders])})"
