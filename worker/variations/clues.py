"""What a function's source says about the calls that are worth trying."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

REQUIRED = object()
"""In place of a default that is missing, or is no plain value."""
_LIMITERS = re.compile(r"(min|max)(imum)?|clamp\w*|clip")
_SELECTIONS = {
    "topk": r"topk\(",
    "(arg)?sort": r"sort\((?![^\n]*stable=True)",
    "kthvalue": "kthvalue",
    "(nan)?median": r"median\(",
    "mode": r"\.mode\(",
}
"""PyTorch's selections: a pattern for each one's name, and one for the text of an unstable use."""
_QUOTED = re.compile(r"""["'`]([\w.+-]{1,24})["'`]""")
_PYTORCH_CHOICES = [{"none", "mean", "sum"}, {"none", "tanh"}]


@dataclass(frozen=True)
class Parameter:
    name: str
    default: Any
    annotation: str
    is_keyword_only: bool


class Clues:
    """Of the statements that one function or class needs, such as `rms_norm` or `Norm.apply`."""

    def __init__(self, source: str, function: str) -> None:
        self._function = function
        self._defined: dict[str, ast.stmt] = {}
        for statement in _top_level(parsed(source).body):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement]
            for target in targets:
                name = getattr(target, "name", None) or getattr(target, "id", None)
                self._defined[name or ""] = statement
        roots = self._reached(function.partition(".")[0])
        self._nodes = [node for root in roots for node in ast.walk(root)]
        self._text = "\n".join(map(ast.unparse, roots))
        self.compared: dict[str, set[Any]] = defaultdict(set)
        """By a variable's name in lower case, the constants that it is compared with."""
        self.limits: set[Any] = set()
        """The constants in comparisons, minima, maxima and clamps."""
        self._assigned = {
            _last_name(node.targets[0]): self._constant(node.value)
            for node in self._nodes
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
        }
        self._read_tests()

    @property
    def is_defined(self) -> bool:
        return bool(self._nodes)

    def mentions(self, pattern: str) -> bool:
        return re.search(pattern, self._text, re.IGNORECASE) is not None

    @property
    def tests_for_nan(self) -> bool:
        with_itself = (
            ast.dump(node.left) == ast.dump(node.comparators[0])
            for node in self._nodes
            if isinstance(node, ast.Compare)
        )
        return any(with_itself) or self.mentions(r"is_?nan|isfinite|nan_to_num|nan(sum|mean)\(")

    @property
    def mentions_an_unstable_selection(self) -> bool:
        """Whether its text has a selection other than a stable sort."""
        return self.mentions("|".join(_SELECTIONS.values()))

    @property
    def uses_an_open_order(self) -> bool:
        """Whether it takes more than the values from a selection, whose ties go either way."""
        of_values = []
        for node in self._nodes:
            match node:
                case ast.Attribute(call, "values") | ast.Subscript(call, ast.Constant(0)):
                    of_values.append(call)
                case ast.Assign([ast.Tuple([_, ast.Name("_")])], call):
                    of_values.append(call)
        return any(
            re.fullmatch("|".join(_SELECTIONS), name := _last_name(node.func))
            and (node not in of_values or name.startswith("arg"))
            for node in self._nodes
            if isinstance(node, ast.Call)
        )

    @property
    def integers(self) -> set[int]:
        return {value for node in self._nodes if type(value := self._constant(node)) is int}

    @property
    def bounds(self) -> set[int]:
        """The integers that are compared with something, or are the most that something may be."""
        return {limit for limit in self.limits if type(limit) is int}

    def parameters(self, method: str = "forward") -> list[Parameter]:
        """Of the function, or of this method of the class. Without `self` or `ctx`."""
        head, _, member = self._function.partition(".")
        found = self._defined.get(head)
        if isinstance(found, ast.Assign):  # As in `rms_norm = RMSNorm.apply`.
            head, _, member = ast.unparse(found.value).partition(".")
            found = self._defined.get(head)
        skipped = 0
        if isinstance(found, ast.ClassDef):
            wanted = member if member not in ("", "apply") else method
            found = next((s for s in found.body if getattr(s, "name", "") == wanted), None)
            skipped = 1
        if not isinstance(found, ast.FunctionDef):
            return []
        given = found.args
        positional = [*given.posonlyargs, *given.args]
        defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
        pairs = zip([*positional, *given.kwonlyargs], [*defaults, *given.kw_defaults], strict=True)
        return [
            Parameter(
                arg.arg,
                self._constant(default) if default else REQUIRED,
                ast.unparse(arg.annotation) if arg.annotation else "",
                arg in given.kwonlyargs,
            )
            for arg, default in pairs
        ][skipped:]

    def strings_beside(self, name: str, value: object) -> set[str]:
        """The other choices of a parameter: those that the source lists with its name or value."""
        families = [*self.compared.values(), *_PYTORCH_CHOICES]
        for node in self._nodes:
            items = getattr(node, "elts", None) or getattr(node, "keys", None) or []
            families.append({item.value for item in items if isinstance(item, ast.Constant)})
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                families += [set(_QUOTED.findall(line)) for line in node.value.splitlines()]
        related = [family for family in families if isinstance(value, str) and value in family]
        found = set(self.compared[name.lower()]).union(*related)
        return {choice for choice in found if isinstance(choice, str)}

    def _reached(self, name: str) -> list[ast.stmt]:
        names, found = [name], list[ast.stmt]()
        for wanted in names:
            if (statement := self._defined.get(wanted)) and statement not in found:
                found.append(statement)
                names += [node.id for node in ast.walk(statement) if isinstance(node, ast.Name)]
        return found

    def _read_tests(self) -> None:
        for node in self._nodes:
            match node:
                case ast.Compare(left, _, others):
                    operands = [left, *others]
                case ast.Call(func, args) if _LIMITERS.fullmatch(_last_name(func)):
                    operands = args
                case ast.Match(subject):
                    values = [v.value for v in ast.walk(node) if isinstance(v, ast.MatchValue)]
                    operands = [subject, *values]
                case _:
                    continue
            items = [item for operand in operands for item in getattr(operand, "elts", [operand])]
            constants = set(map(self._constant, items)) - {REQUIRED}
            self.limits |= constants
            local = (self._assigned.get(_last_name(item), REQUIRED) for item in items)
            self.limits |= set(local) - {REQUIRED}
            for name in filter(None, map(_last_name, operands)):
                self.compared[name.lower()] |= constants

    def _constant(self, node: ast.AST) -> Any:
        """The value of a literal, of arithmetic on literals, or of a global that is either."""
        match node:
            case ast.Name(name) if isinstance(known := self._defined.get(name), ast.Assign):
                return (
                    REQUIRED if isinstance(known.value, ast.Name) else self._constant(known.value)
                )
            case ast.Call(func, [only]) if _last_name(func) == "constexpr":
                return self._constant(only)
            case ast.Constant(None | bool() | int() | float() | str() as value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)):
                return -value
            case ast.BinOp(ast.Constant(int(left)), operator, ast.Constant(int(right))):
                with suppress(ValueError):
                    return _folded(left, operator, right)
        return REQUIRED


def parsed(source: str) -> ast.Module:
    """From bytes, as a runner imports it: text may not begin with a byte order mark."""
    return ast.parse(source.encode())


def _folded(left: int, operator: ast.operator, right: int) -> Any:
    match operator:
        case ast.Mult():
            return left * right
        case ast.Pow() if 0 <= right < 64:
            return left**right
        case ast.LShift() if right < 64:
            return left << right
    return REQUIRED


def _top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        if isinstance(statement, ast.If | ast.Try):
            yield from _top_level([*statement.orelse, *statement.body])
        else:
            yield statement


def _last_name(node: ast.AST) -> str:
    return str(getattr(node, "id", None) or getattr(node, "attr", ""))
