"""Sees which attributes and items of Python objects a call reads and writes."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from torch import nn

from flopsmith.worker.model.region_call import Unfit
from flopsmith.worker.runtime.objects import MODULE_TABLES

Write = tuple[Any, str, Any, Any]
"""An object, "attribute" or "item", the name or key, and the new value."""
Reads = dict[int, dict[str, None]]
"""By the id of each object whose reads can be seen, the names of its attributes."""
_ABSENT = object()
_WAYS_TO_READ_ALL = (
    "__iter__ __reversed__ __contains__ __eq__ __add__ index count copy get keys values items"
)


class Tracked:
    """A list or dict that notes which of its items are read."""

    def __init__(self) -> None:
        self.subscripts: dict[Any, None] = {}
        self.is_counted = self.is_read_whole = False


def _tracking(base: Any) -> Any:
    def noting(name: str, flag: str) -> Callable[..., Any]:
        def method(self: Any, *args: Any) -> Any:
            setattr(self, flag, True)
            return getattr(base, name)(self, *args)

        return method

    def subscript(self: Any, key: Any) -> Any:
        is_simple = type(key) is str or (type(key) is int and key >= 0)
        was_whole, self.is_read_whole = self.is_read_whole, True
        item = base.__getitem__(self, key)
        if is_simple:
            self.subscripts[key], self.is_read_whole = None, was_whole
        return item

    names = [name for name in _WAYS_TO_READ_ALL.split() if hasattr(base, name)]
    methods = {name: noting(name, "is_read_whole") for name in names}
    methods |= {"__getitem__": subscript, "__len__": noting("__len__", "is_counted")}
    return type(base.__name__, (Tracked, base), methods)


TRACKING = {base: _tracking(base) for base in (list, dict)}


_Contents = tuple[dict[str, Any], dict[Any, Any]]


def contents(thing: Any) -> _Contents:
    """Its attributes and its items."""
    attributes = {} if isinstance(thing, Tracked) else dict(getattr(thing, "__dict__", {}))
    for table in MODULE_TABLES if isinstance(thing, nn.Module) else ():
        attributes |= vars(thing)[table]
    if isinstance(thing, list):
        return attributes, dict(enumerate(list.__iter__(thing)))
    return attributes, dict(dict.items(thing)) if isinstance(thing, dict) else {}


def undo(thing: Any, before: _Contents, assigned: set[str]) -> Iterator[Write]:
    """Puts its earlier contents back, and gives what was written."""
    (attributes, items), (old_attributes, old_items) = contents(thing), before
    lost = (old_attributes.keys() - attributes.keys()) | (old_items.keys() - items.keys())
    if lost or (isinstance(thing, list) and len(items) > len(old_items)):
        raise Unfit(f"it adds to a list, or deletes from a {type(thing).__name__}")
    if assigned - attributes.keys() - set(dir(type(thing))) or (assigned and not attributes):
        raise Unfit(f"it changes a {type(thing).__name__} in a way that cannot be followed")
    for name, value in attributes.items():
        if name in assigned or value is not old_attributes.get(name, _ABSENT):
            yield thing, "attribute", name, value
            tables = [vars(thing).get(table, ()) for table in MODULE_TABLES]
            holder = next((table for table in tables if name in table), vars(thing))
            holder[name] = old_attributes.get(name)
            if name not in old_attributes:
                del holder[name]
    for key, value in items.items():
        if value is not old_items.get(key, _ABSENT):
            yield thing, "item", key, value
            thing[key] = old_items.get(key)
            if key not in old_items:
                del thing[key]


@contextmanager
def noting_attributes(objects: list[Any], reads: Reads) -> Iterator[dict[int, set[str]]]:
    """Gives the attributes that are assigned. What is read after that is no input."""
    assigned: dict[int, set[str]] = defaultdict(set)

    def watch(stack: ExitStack, kind: Any) -> None:
        get, put = kind.__getattribute__, kind.__setattr__

        def getter(self: Any, name: str) -> Any:
            if id(self) in reads and name not in assigned[id(self)]:
                reads[id(self)][name] = None
            return get(self, name)

        def setter(self: Any, name: str, value: Any) -> None:
            put(self, name, value)
            assigned[id(self)].add(name)

        stack.enter_context(patch.object(kind, "__getattribute__", getter))
        stack.enter_context(patch.object(kind, "__setattr__", setter))

    built_in = ("builtins", "types", "collections", __name__)
    watched = [thing for thing in objects if type(thing).__module__ not in built_in]
    with ExitStack() as stack:
        for kind in dict.fromkeys(map(type, watched)):
            watch(stack, kind)
        reads |= {id(thing): {} for thing in watched}
        yield assigned
