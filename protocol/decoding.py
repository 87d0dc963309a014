"""Rebuilds dataclasses from the JSON that `dataclasses.asdict` gives."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache
from types import UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

_Kind = TypeVar("_Kind")
_fields: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def decode(kind: type[_Kind], data: object) -> _Kind:
    """Raises `ValueError`. The dataclasses in a union are told apart by their fields' names."""
    return cast(_Kind, _decoded(kind, data))


def _decoded(kind: Any, data: Any) -> Any:
    origin, inner = get_origin(kind), get_args(kind)
    if type(data) in (kind, *inner) and origin in (None, UnionType):
        return data
    if (kind is float and type(data) is int) or (origin is Literal and data in inner):
        return data
    if origin in (Union, UnionType):
        for member in inner:
            with suppress(ValueError):
                return _decoded(member, data)
    elif origin in (list, tuple) and type(data) is list:
        kinds = inner[:1] * len(data) if origin is list or inner[-1] is ... else inner
        return origin(_decoded(*pair) for pair in zip(kinds, data, strict=True))
    elif origin is dict and type(data) is dict:
        return {key: _decoded(inner[1], value) for key, value in data.items()}
    elif is_dataclass(kind) and type(data) is dict and data.keys() == _fields(kind).keys():
        fields = {key: _decoded(_fields(kind)[key], value) for key, value in data.items()}
        return cast(Any, kind)(**fields)
    raise ValueError(f"a {type(data).__name__} stands where a {kind} belongs")
