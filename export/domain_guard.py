"""The test that a call lies in the winner's `Domain`, as one expression of plain comparisons.

An argument of another type fails it without raising, and `torch.compile` traces it.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from flopsmith.protocol.domain import Condition, Domain, Factor, Scalar, SizeLimit

_UNKNOWN = "..."
"""Stands for an argument that cannot be found. It meets no condition."""

Key = int | str
Stars = Literal["", "*", "**"]


@dataclass(frozen=True)
class GuardedParameter:
    name: str
    position: int | None
    """None unless it takes one positional argument."""
    default: str | None = None
    """As code."""
    stars: Stars = ""

    @property
    def is_optional(self) -> bool:
        return self.default == "None"


@dataclass(frozen=True)
class Signature:
    """How code in a function gets at the arguments of a call."""

    parameters: Sequence[GuardedParameter]
    is_forwarded: bool = False
    """They arrive as `*args, **kwargs`, and are passed on to a function with those parameters."""
    receiver: str | None = None
    values_at: str = "values_at"
    """What the helper of that name is called there."""

    def lookup(self, key: Key) -> str:
        """An expression for an argument, given by position or by keyword, or for a weight."""
        if isinstance(key, str) and key.startswith("self."):
            found = self.receiver or "None"
            for step in key.split(".")[1:]:  # A module that is built otherwise may lack it.
                found = f"getattr({found}, {literal(step)}, None)"
            return found
        if isinstance(key, str) and "." in key:  # A part of an object.
            root = self.lookup(key.partition(".")[0])
            return f"[*{self.values_at}({root}, {literal(key)}), None][0]"
        plain = (p for p in self.parameters if not p.stars and key in (p.name, p.position))
        parameter = next(plain, None)
        if self.is_forwarded:
            return _forwarded(key, parameter)
        if parameter:
            return parameter.name
        starred = {p.stars: p.name for p in self.parameters}
        if isinstance(key, str):
            return f"{starred['**']}.get({literal(key)})" if "**" in starred else _UNKNOWN
        at = key - sum(p.position is not None for p in self.parameters)
        return _item(starred["*"], at, "None") if "*" in starred else _UNKNOWN


def domain_tests(domain: Domain, signature: Signature, span_of: str) -> list[str]:
    """Expressions that all hold inside `domain`, which is about one function.

    `span_of` is what the helper of that name is called there.
    """
    keys = [condition.argument for condition in domain.conditions]
    keys += [factor.argument for limit in domain.limits for factor in limit.factors]
    keys += [factor.argument for tie in domain.equal_sizes for factor in (tie.one, tie.other)]
    keys += [key for pair in domain.alike for key in (pair.one, pair.other)]
    found = {key: signature.lookup(key) for key in keys}
    taken = set(found.values())
    # An argument that takes some finding is found once.
    bound = {
        code: _unused(f"argument_{number}", taken)
        for number, code in enumerate(dict.fromkeys(found.values()))
        if not code.isidentifier()
    }
    tests = list(_tests(domain, lambda key: bound.get(found[key], found[key]), span_of))
    if not bound:
        return tests
    return [f"(lambda {', '.join(bound.values())}: {' and '.join(tests)})({', '.join(bound)})"]


def state_tests(domain: Domain, signature: Signature, is_as_checked: str) -> Iterator[str]:
    for state in domain.states:
        root = signature.receiver if state.argument == "self" else signature.lookup(state.argument)
        lines = (
            f"        {literal(path)}: ({', '.join(map(literal, allowed))},),\n"
            for path, allowed in state.facts.items()
        )
        yield f"{is_as_checked}({root}, {{\n{''.join(lines)}    }})"


def literal(value: object) -> str:
    """Like `repr`, and valid code for infinities and NaN too."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {literal(item)}' for key, item in value.items())}}}"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    return repr(value)


def _forwarded(key: Key, parameter: GuardedParameter | None) -> str:
    if parameter is None:
        is_keyword = isinstance(key, str)
        return f"kwargs.get({literal(key)})" if is_keyword else _item("args", int(key), _UNKNOWN)
    # A default is computed once, so only a name or a number may be written a second time.
    is_plain = re.fullmatch(r"[\w.+-]+|'\w*'", parameter.default or "")
    by_name = (
        f"kwargs.get({literal(parameter.name)}, {parameter.default if is_plain else _UNKNOWN})"
    )
    return by_name if parameter.position is None else _item("args", parameter.position, by_name)


def _item(sequence: str, at: int, otherwise: str) -> str:
    return f"{sequence}[{at}] if len({sequence}) > {at} else {otherwise}"


def _unused(name: str, taken: set[str]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


def _tests(domain: Domain, name_of: Callable[[Key], str], span_of: str) -> Iterator[str]:
    of_tensors: dict[str, list[str]] = {}
    for condition in domain.conditions:
        name = name_of(condition.argument)
        if condition.feature == "value":
            yield _among(name, condition.allowed)
        elif condition.feature == "range":
            yield _between(name, condition.allowed)
        else:
            of_tensors.setdefault(name, []).append(_of_a_tensor(name, condition))
    products = []
    for limit in domain.limits:
        first, name = limit.factors[0], name_of(limit.factors[0].argument)
        if first.kind == "span":
            within = f"({name}.is_contiguous() or {span_of}({name}) <= {limit.most:_})"
            of_tensors.setdefault(name, []).append(f"{name}.numel() <= {limit.most:_} and {within}")
        elif first.kind == "sizes" and len({factor.argument for factor in limit.factors}) == 1:
            of_tensors.setdefault(name, []).append(_at_most(limit, name_of))
        else:
            products.append(limit)
    for name, tests in of_tensors.items():
        yield f"({name} is None or isinstance({name}, torch.Tensor) and {' and '.join(tests)})"
    for limit in products:
        types = {f.argument: "int" if f.kind == "value" else "torch.Tensor" for f in limit.factors}
        fit = (f"isinstance({name_of(key)}, {kind})" for key, kind in types.items())
        yield f"(not ({' and '.join(fit)}) or {_at_most(limit, name_of)})"
    equal: dict[tuple[str, str], list[str]] = {}
    for tie in domain.equal_sizes:
        one, other = name_of(tie.one.argument), name_of(tie.other.argument)
        test = f"{_size(one, tie.one)} == {_size(other, tie.other)}"
        equal.setdefault((one, other), []).append(test)
    for pair in domain.alike:
        one, other = name_of(pair.one), name_of(pair.other)
        equal.setdefault((one, other), []).append(f"{one}.{pair.trait} == {other}.{pair.trait}")
    for names, tests in equal.items():
        both = " and ".join(f"isinstance({name}, torch.Tensor)" for name in names)
        yield f"(not ({both}) or {' and '.join(tests)})"


def _of_a_tensor(name: str, condition: Condition) -> str:
    if condition.feature == "contiguous":
        return f"{name}.is_contiguous()"
    if condition.feature == "nonempty":
        return f"{name}.numel() > 0"
    if condition.feature == "rank":
        return _one_of(f"{name}.dim()", list(map(literal, condition.allowed)))
    dtypes = [f"torch.{dtype}" for dtype in condition.allowed if str(dtype).isidentifier()]
    return _one_of(f"{name}.dtype", dtypes)


def _among(name: str, allowed: list[Scalar]) -> str:
    tests = [f"{name} is {value}" for value in allowed if value is None or isinstance(value, bool)]
    for kinds, spelling in (((int, float), "(int, float)"), ((str,), "str")):
        if values := [literal(value) for value in allowed if type(value) in kinds]:
            tests.append(f"isinstance({name}, {spelling}) and {_one_of(name, values)}")
    return f"({' or '.join(tests) or False})"


def _between(name: str, ends: list[Scalar]) -> str:
    low, high = ([] if end is None else [literal(end)] for end in ends)
    within = " <= ".join([*low, name, *high]) if low or high else "True"
    return f"({name} is None or isinstance({name}, (int, float)) and {within})"


def _one_of(code: str, values: list[str]) -> str:
    return f"{code} == {values[0]}" if len(values) == 1 else f"{code} in ({', '.join(values)})"


def _at_most(limit: SizeLimit, name_of: Callable[[Key], str]) -> str:
    sizes = (_size(name_of(factor.argument), factor) for factor in limit.factors)
    return f"{' * '.join(sizes)} <= {limit.most:_}"


def _size(name: str, factor: Factor) -> str:
    if factor.kind == "value":
        return name
    start, stop = ("" if end is None else end for end in (factor.start, factor.stop))
    return f"{name}.shape[{start}:{stop}].numel()" if start or stop else f"{name}.numel()"
