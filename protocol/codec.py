"""Turns the protocol's dataclasses into JSON, and JSON back into them, checking every field.

The sender may be a candidate's process, so nothing is taken on trust and nothing is unpickled.
"""

import dataclasses
import typing
from collections.abc import Callable
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar

Json = Any
_Value = TypeVar("_Value")
_Decoder = Callable[[Json], Any]

TAG = "@"
"""The key under which an encoded dataclass has its name."""


class Malformed(ValueError):
    """The data is not of the type that was declared for it."""


def encode(value: object) -> Json:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        return {str(key): encode(item) for key, item in value.items()}
    if not dataclasses.is_dataclass(value):
        raise TypeError(f"a {type(value).__name__} is no type of the protocol")
    fields = {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return {TAG: type(value).__name__, **fields}


@typing.overload
def decode(kind: type[_Value], data: Json) -> _Value: ...
@typing.overload
def decode(kind: object, data: Json) -> Any: ...
def decode(kind: Any, data: Json) -> Any:
    """Raises `Malformed`, also for a value that a dataclass's `__post_init__` refuses."""
    try:
        return _decoder(kind)(data)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise Malformed(str(error)[:300]) from error


@cache
def _decoder(kind: Any) -> _Decoder:
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return lambda data: data
    if kind is float:
        return lambda data: float(_require(data, float, int))
    if kind in (str, int, bool, NoneType, None):
        return lambda data: _require(data, kind or NoneType)
    if origin is Literal:
        return lambda data: inner[inner.index(data)]
    if origin in (UnionType, typing.Union):
        return lambda data: _first_that_fits(inner, data)
    if origin is dict:
        key, item = int if inner[0] is int else _decoder(inner[0]), _decoder(inner[1])
        return lambda data: {key(name): item(one) for name, one in _require(data, dict).items()}
    if origin is list or (origin is tuple and inner[-1] is ...):
        item = _decoder(inner[0])
        return lambda data: origin(map(item, _require(data, list)))
    if origin is tuple:
        items = [_decoder(one) for one in inner]
        return lambda data: tuple(
            item(one) for item, one in zip(items, _require(data, list), strict=True)
        )
    return lambda data: _as_dataclass(kind, _require(data, dict))


def _as_dataclass(kind: type, data: dict[str, Json]) -> Any:
    decoders = _field_decoders(kind)
    if data.get(TAG, kind.__name__) != kind.__name__ or not data.keys() <= {TAG, *decoders}:
        raise TypeError(f"{str(data)[:80]} is no {kind.__name__}")
    return kind(**{name: decoders[name](item) for name, item in data.items() if name != TAG})


@cache
def _field_decoders(kind: type) -> dict[str, _Decoder]:
    hints = typing.get_type_hints(kind)
    return {field.name: _decoder(hints[field.name]) for field in dataclasses.fields(kind)}


def _first_that_fits(kinds: tuple[Any, ...], data: Json) -> Any:
    if type(data) in kinds:
        return data
    tag = data.get(TAG) if isinstance(data, dict) else None
    *others, last = [kind for kind in kinds if getattr(kind, "__name__", "") == tag] or kinds
    for kind in others:
        try:
            return _decoder(kind)(data)
        except (TypeError, ValueError):
            continue
    return _decoder(last)(data)


def _require(data: Json, *kinds: type) -> Any:
    if type(data) not in kinds:
        raise TypeError(f"{str(data)[:80]} is no {kinds[0].__name__}")
    return data


def plain(value: object) -> bool | int | float | str | None:
    """A scalar as it is, and anything else as text."""
    return value if isinstance(value, int | float | str | None) else str(value)
