"""Writes a function's parameters, and the calls that pass them on, as code."""

import inspect
import keyword

from flopsmith.export.facts import Function, Operator, Parameter
from flopsmith.export.statements import unused_name


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def declaration(function: Function) -> str:
    """As the user wrote it, without the parentheses."""
    parameters = [
        inspect.Parameter(
            each.name,
            getattr(inspect.Parameter, each.kind),
            default=_Code(each.default.code) if each.default else inspect.Parameter.empty,
        )
        for each in function.parameters
    ]
    return str(inspect.Signature(parameters))[1:-1]


def passing_all(function: Function) -> str:
    return ", ".join(_passed(each, each.kind == "KEYWORD_ONLY") for each in function.parameters)


def passing_as_judged(function: Function, by_position: bool) -> str:
    """What no judged call passes is left to the winner's own default."""
    parameters = function.parameters
    first = [e for e in parameters if "POSITIONAL" in e.kind][: function.positional]
    rest = [each for each in parameters if each not in first]
    named = [each for name in function.keywords for each in rest if each.name == name]
    others = [each for each in rest if each.kind == "VAR_KEYWORD"]
    return ", ".join(
        [
            *(_passed(each, by_name=False) for each in first),
            *(_passed(each, by_name=not by_position) for each in named),
            *(f"*{each.name}.values()" if by_position else f"**{each.name}" for each in others),
        ]
    )


def input_names(operator: Operator) -> list[str]:
    names: list[str] = []
    for name, _ in operator.inputs:
        name = name.replace("weights__", "", 1)
        is_fit = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        names.append(unused_name(name if is_fit else f"input_{len(names)}", {*names, "self"}))
    return names


def _passed(parameter: Parameter, by_name: bool) -> str:
    stars = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}.get(parameter.kind, "")
    return f"{parameter.name}={parameter.name}" if by_name else stars + parameter.name
