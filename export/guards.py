"""When a patched function may run the winner. Every other call gets the user's own code.

A guard is a list of conditions that must all hold. A new one is a class with a `code` method,
added to the lists in `plans_for`.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Protocol

from flopsmith.export.domain_guard import GuardedParameter, Signature, domain_tests, state_tests
from flopsmith.export.linker import runtime_source
from flopsmith.protocol.domain import Domain
from flopsmith.protocol.export import FunctionGradients, GradientReport, PatchGradients
from flopsmith.pysource.renaming import rename_globals, unused_name
from flopsmith.pysource.statements import (
    File,
    Statement,
    end_of_imports,
    indented_like,
    meanings,
    names_bound,
    names_imported,
    names_used,
    reached,
)

_AND = "\n    and "
_LONGEST_LINE = 80


@dataclass(frozen=True)
class GuardSite:
    """The function that a guard stands in, and what its code can name there."""

    parameters: Sequence[GuardedParameter] | None
    """Without `self`. None for one that takes `*args, **kwargs` and passes them on."""
    tensor_holders: Sequence[str]
    """The globals that the original reads, and that may hold tensors."""
    helpers: Mapping[str, str]
    """What the functions of `autograd_guard.py` are called in this file."""
    receiver: str | None = None
    """In a method, the name of `self`."""
    owner: str | None = None
    """Its class."""
    own_methods: Sequence[str] = ()
    """The other methods of that class that the original calls."""
    method: str | None = None
    forwards_to: Sequence[GuardedParameter] = ()
    """With no `parameters`, those of the function that it passes its arguments to, if known."""


class GuardCondition(Protocol):
    def code(self, site: GuardSite) -> str | None:
        """An expression that is true if the winner may run. None if it always may."""


@dataclass(frozen=True)
class InDomain:
    """The call is of a kind, and of a size, for which the winner was checked."""

    function: str
    domain: Domain
    takes_any_device: bool = False
    """The original does, as plain PyTorch."""

    def code(self, site: GuardSite) -> str | None:
        method = self.function.partition(".")[2]
        if site.method and site.method not in ([method] if method else ["forward", "__call__"]):
            return None
        parameters = site.forwards_to if site.parameters is None else site.parameters
        helpers = site.helpers
        signature = Signature(
            parameters, site.parameters is None, site.receiver, helpers["values_at"]
        )
        tests = domain_tests(self.domain, signature, helpers["span_of"])
        tests += state_tests(self.domain, signature, helpers["is_as_checked"])
        tensors = [found.argument for found in self.domain.conditions if found.feature == "dtype"]
        if self.takes_any_device and tensors:
            tests.insert(0, f"{site.helpers['can_launch_on']}({signature.lookup(tensors[0])})")
        return _AND.join(tests)


@dataclass(frozen=True)
class InsideCheckedCall:
    """A submodule is reached from a call that is in the domain, and not from the original code."""

    def code(self, site: GuardSite) -> str:
        return f'getattr({site.helpers["CheckedCall"]}.state, "is_inside", False)'


@dataclass(frozen=True)
class NoGradients:
    """Nothing that the call reads needs a gradient."""

    def code(self, site: GuardSite) -> str:
        parameters = site.parameters
        names = ["args", "kwargs"] if parameters is None else [p.name for p in parameters]
        return _unless_autograd(site, [*names, *filter(None, [site.receiver])])


@dataclass(frozen=True)
class JudgedGradients:
    """Only what the winner's gradients were judged for needs one."""

    gradients: FunctionGradients
    is_pytorch: bool
    """The original is PyTorch, so any argument may be a tensor, and `torch.func` may be on."""

    def code(self, site: GuardSite) -> str | None:
        gradients, values = self.gradients, self._other_arguments(site)
        if site.receiver and (self.is_pytorch or gradients.has_unjudged_weights):
            judged = ", ".join([site.receiver, *map(repr, gradients.judged_weights)])
            values.append(f"{site.helpers['weights_except']}({judged})")
        is_needed = values or site.tensor_holders or self.is_pytorch
        return _unless_autograd(site, values) if is_needed else None

    def _other_arguments(self, site: GuardSite) -> list[str]:
        """Expressions for the arguments that may hold a tensor whose gradient was not judged."""
        judged, unjudged = set(self.gradients.judged), set(self.gradients.unjudged)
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
    """Gradients are off. This needs no list of tensors, and holds alike in all nested calls."""

    def code(self, site: GuardSite) -> str:
        return f"not ({site.helpers['needs_autograd']}() or torch.is_grad_enabled())"


@dataclass(frozen=True)
class NoAutocast:
    """Autocast is off, as it was in the judge."""

    def code(self, site: GuardSite) -> str:
        return f"not {site.helpers['under_autocast']}()"


@dataclass(frozen=True)
class JudgedMode:
    """The module is in the mode that it was judged in."""

    training: bool

    def code(self, site: GuardSite) -> str | None:
        return site.receiver and f"{'not ' * (not self.training)}{site.receiver}.training"


@dataclass(frozen=True)
class NotOverridden:
    """No subclass overrides a method that the original calls, and the winner may not."""

    def code(self, site: GuardSite) -> str:
        return " and ".join(
            f"type({site.receiver}).{name} is {site.owner}.{name}" for name in site.own_methods
        )


@dataclass(frozen=True)
class PatchPlan:
    """One way to patch a file."""

    guards: Mapping[str, Sequence[GuardCondition]] = field(default_factory=dict)
    """By judged function, such as `rms_norm`, `Norm` or `Norm.apply`."""
    inner: Sequence[GuardCondition] = (NoGradients(), NotOverridden())
    """For the modules that those call."""
    gradients: dict[str, PatchGradients] = field(default_factory=dict)
    refuses_double_backward: bool = False
    """The winner's backward raises under `create_graph=True`."""
    trains_by_kernels: bool = False
    tensor_holders: frozenset[str] = frozenset()
    renamed_weights: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    @property
    def has_domain(self) -> bool:
        return InsideCheckedCall() in self.inner


def plans_for(
    functions: Sequence[str], report: GradientReport | None, domain: Domain | None = None
) -> Iterator[PatchPlan]:
    """The plans to try, from the one that runs the winner most often to the safest."""
    is_pytorch = report is None or report.is_pytorch
    for plan in _plans_for_gradients(functions, report):
        yield _confined(plan, domain, is_pytorch) if domain and domain.functions else plan


def _confined(plan: PatchPlan, domain: Domain, is_pytorch: bool) -> PatchPlan:
    guards = {
        name: [*plan.guards.get(name, ()), InDomain(name, domain.of(name), is_pytorch)]
        for name in domain.functions
    }
    return replace(plan, guards={**plan.guards, **guards}, inner=(*plan.inner, InsideCheckedCall()))


def _plans_for_gradients(
    functions: Sequence[str], report: GradientReport | None
) -> Iterator[PatchPlan]:
    if report is None:
        safest = (GradModeOff(), NotOverridden())
        unknown: dict[str, PatchGradients] = dict.fromkeys(functions, "original")
        yield PatchPlan(dict.fromkeys(functions, safest), safest, unknown)
        return
    if any(gradients.were_judged for gradients in report.functions.values()):
        trained = _plan(report, NoGradients(), winner_trains=True)
        if not report.trains_by_kernels:  # Autograd would take their results for constants.
            yield trained
        yield replace(trained, refuses_double_backward=True)
    yield _plan(report, NoGradients(), winner_trains=False)
    yield _plan(report, GradModeOff(), winner_trains=False)


def guard_code(conditions: Sequence[GuardCondition], site: GuardSite) -> str:
    """The expression that all conditions hold. Empty if the winner may always run."""
    code = _AND.join(filter(None, (condition.code(site) for condition in conditions)))
    is_long = len(code) > _LONGEST_LINE and any(isinstance(c, InDomain) for c in conditions)
    return f"(\n    {code}\n)" if is_long else code.replace(_AND, " and ")


def _plan(
    report: GradientReport, without_gradients: GuardCondition, winner_trains: bool
) -> PatchPlan:
    guards: dict[str, list[GuardCondition]] = {}
    whose: dict[str, PatchGradients] = dict.fromkeys(report.functions, "none")
    for name, gradients in report.functions.items():
        if not gradients.is_differentiable:
            continue
        trains = winner_trains and gradients.were_judged
        whose[name] = "winner" if trains else "original"
        guards[name] = [
            JudgedGradients(gradients, report.is_pytorch) if trains else without_gradients,
            *([] if gradients.only_mode is None else [JudgedMode(gradients.only_mode)]),
            *([NoAutocast()] if gradients.heeds_autocast else []),
            *([NotOverridden()] if report.is_pytorch or not trains else []),
        ]
    return PatchPlan(
        guards,
        (without_gradients, NotOverridden()),
        whose,
        trains_by_kernels=winner_trains and report.trains_by_kernels,
        tensor_holders=frozenset(report.tensor_holders),
        renamed_weights={name: found.renamed_weights for name, found in report.functions.items()},
    )


def _unless_autograd(site: GuardSite, values: list[str]) -> str:
    return f"not {site.helpers['needs_autograd']}({', '.join([*values, *site.tensor_holders])})"


class GuardHelpers:
    """The functions of `autograd_guard.py`, under the names that they get in one patched file."""

    def __init__(self, model: str, body: list[Statement], taken: Set[str]) -> None:
        """They are indented like `model`. An earlier patch may have put them into `body`."""
        helpers = File.of(runtime_source("autograd_guard")).body
        self.names = {helper.name: f"_{helper.name}" for helper in helpers if helper.name}
        self._model, known = model, meanings(body)
        if any(s.name in taken and s.meaning not in known for s in self._definitions()):
            self.names = {name: unused_name(f"_{name}", taken) for name in self.names}

    def added_to(self, body: list[Statement]) -> list[Statement]:
        """`body`, with those that it lacks below its imports."""
        bound, top = names_bound(body), end_of_imports(body)
        lacking = names_used(body) - bound
        added = [s for s in reached(self._definitions(), lacking) if s.name not in bound]
        imported, used = names_imported(body[:top]), lacking | names_used(added)
        for module in ("torch", "threading"):
            if imported.get(module) != module and module in used:
                added.insert(0, Statement(f"import {module}\n"))
        if not added:
            return body
        first = Statement("\n\n" + body[top].text.lstrip("\n"))
        return [*body[:top], *added, first, *body[top + 1 :]]

    def _definitions(self) -> list[Statement]:
        source = indented_like(self._model, _helpers_called(**self.names))
        return [statement for statement in File.of(source).body if statement.name]


@lru_cache(maxsize=4)
def _helpers_called(**names: str) -> str:
    return rename_globals(runtime_source("autograd_guard"), names)
