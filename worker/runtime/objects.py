"""An object graph as a JSON skeleton and named tensors, and the way back. Nothing is pickled.

An object is its class's name and its attributes, so no constructor runs and a config object is no
obstacle. Tasks carry a copy of this file, which therefore imports only torch.
"""

import functools
import importlib
import keyword
import math
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from types import (
    BuiltinFunctionType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

Skeleton = dict[str, Any]
"""`root` is a value, and `nodes` has all that is mutable, which may be shared or form a cycle."""
MAX_NODES = 20_000
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", *MODULE_TABLES}
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "size": torch.Size, "set": set, "frozen": frozenset}
_BASES = (OrderedDict, dict, list, SimpleNamespace, object)
_HEAP_TYPE = 1 << 9


class Unsupported(ValueError):
    """A value that no skeleton can hold. The message says where it is."""


class Opaque:
    """Stands for such a value."""

    def __init__(self, what: str) -> None:
        self.what = what

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported(self.what)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(self.what)


class Parts(NamedTuple):
    skeleton: Skeleton
    tensors: dict[str, Tensor]
    """By the path to each, as `self.proj.weight`. A tensor that is held twice has its first."""


def take_apart(named: Mapping[str, Any], lenient: bool = False) -> Parts:
    """Modules lose their hooks. If `lenient`, what cannot be held becomes `Opaque`."""
    taker = _Taker(lenient)
    root = {name: taker.value(value, name) for name, value in named.items()}
    return Parts({"root": root, "nodes": taker.nodes}, taker.tensors)


def rebuild(
    skeleton: Skeleton,
    tensors: Mapping[str, Tensor],
    convert: Callable[[Any], Any] = lambda value: value,
) -> dict[str, Any]:
    """New objects around these very tensors. `convert` gets each device, dtype and empty object."""
    builder = _Builder(skeleton["nodes"], tensors, convert)
    return {name: builder.value(value) for name, value in skeleton["root"].items()}


def identifier(path: str) -> str:
    """`self.layers[0].weight` as `layers_0_weight`."""
    name = "_".join(re.findall(r"[A-Za-z0-9]+", path.removeprefix("self."))) or "tensor"
    return f"t_{name}" if name[0].isdigit() or keyword.iskeyword(name) else name


def name_of(thing: Any) -> str | None:
    """`module:qualified.name`, if that finds this very class or function."""
    module = sys.modules.get(getattr(thing, "__module__", None) or "")
    for name in (getattr(thing, "__qualname__", ""), getattr(thing, "__name__", "")):
        found = functools.reduce(lambda at, part: getattr(at, part, None), name.split("."), module)
        if module and found is thing:
            return f"{module.__name__}:{name}"
    return None


def find(name: str) -> Any:
    module, _, inside = name.partition(":")
    return functools.reduce(
        getattr, filter(None, inside.split(".")), importlib.import_module(module)
    )


def state_of(thing: Any) -> dict[str, Any]:
    """Its attributes. A module's parameters, buffers and children are in `MODULE_TABLES`."""
    state = dict(getattr(thing, "__dict__", {})) | dict(_slots(thing))
    is_module = isinstance(thing, nn.Module)
    return {k: v for k, v in state.items() if k not in BOOKKEEPING} if is_module else state


def _slots(thing: Any) -> Iterator[tuple[str, Any]]:
    for base in type(thing).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(slot, MemberDescriptorType) and hasattr(thing, name):
                yield name, getattr(thing, name)


class _Taker:
    def __init__(self, lenient: bool) -> None:
        self.nodes: list[dict[str, Any]] = []
        self.tensors: dict[str, Tensor] = {}
        self._lenient = lenient
        self._seen: dict[int, tuple[Any, Any]] = {}
        """Holding an object keeps its id from being used again."""

    def value(self, value: Any, path: str) -> Any:
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        try:
            return self._new(value, path)
        except Unsupported as error:
            if not self._lenient or len(self.nodes) > MAX_NODES:
                raise
            return {"opaque": str(error)}

    def _new(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind is float and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or kind in (bool, int, float, str):
            return value
        if kind.__module__ == "numpy" and getattr(value, "shape", None) == ():
            return self._new(value.item(), path)
        match value:
            case Tensor():
                self.tensors[path] = value
                self._seen[id(value)] = {"tensor": path}, value
                return {"tensor": path}
            case torch.device():
                return {"device": str(value)}
            case torch.dtype() | torch.layout() | torch.memory_format():
                return {"name": str(value).replace(".", ":")}
            case Enum():
                return {"name": f"{self._name(kind, path)}.{value.name}"}
            case ModuleType():
                return {"name": f"{value.__name__}:"}
            case type() | FunctionType() | BuiltinFunctionType():
                return {"name": self._name(value, path)}
            case MethodType():
                return {"method": value.__name__, "of": self.value(value.__self__, path)}
            case functools.partial():
                parts = (value.func, value.args, value.keywords)
                return {"partial": [self.value(part, path) for part in parts]}
            case slice():
                return {"slice": self._items((value.start, value.stop, value.step), path)}
            case tuple() if hasattr(kind, "_fields"):
                fields = zip(kind._fields, value, strict=True)
                items = [self.value(item, f"{path}.{field}") for field, item in fields]
                return {"fields": items, "class": self._name(kind, path)}
        for word, sequence in _SEQUENCES.items():
            if kind is sequence:
                return {word: self._items(value, path)}
        return self._node(value, path)

    def _node(self, value: Any, path: str) -> Any:
        kind = type(value)
        is_python = all(base in _BASES or base.__flags__ & _HEAP_TYPE for base in kind.__mro__)
        has_state = isinstance(value, list | dict) or hasattr(value, "__dict__")
        if not (is_python and (has_state or hasattr(kind, "__slots__"))):
            raise Unsupported(f"`{path}` is a {kind.__name__}, which cannot be copied")
        if len(self.nodes) > MAX_NODES:
            raise Unsupported(f"`{path}` is among more than {MAX_NODES:,} objects")
        node: dict[str, Any] = {"class": self._name(kind, path)}
        self._seen[id(value)] = (reference := {"node": len(self.nodes)}), value
        self.nodes.append(node)
        for name, held in state_of(value).items():
            if name in MODULE_TABLES and isinstance(value, nn.Module):
                node[name] = {k: self.value(item, f"{path}.{k}") for k, item in held.items()}
            else:
                node.setdefault("state", {})[name] = self.value(held, f"{path}.{name}")
        if isinstance(value, list):
            node["items"] = self._items(value, path)
        if isinstance(value, dict):
            node["entries"] = [
                [self.value(key, path), self.value(item, f"{path}[{key!r}]")]
                for key, item in value.items()
            ]
        for empty in [key for key, held in node.items() if not held]:
            del node[empty]
        return reference

    def _items(self, values: Any, path: str) -> list[Any]:
        return [self.value(item, f"{path}[{at}]") for at, item in enumerate(values)]

    def _name(self, thing: Any, path: str) -> str:
        if name := name_of(thing):
            return name
        raise Unsupported(
            f"`{path}` needs `{thing.__qualname__}`, which is not defined at the top of a file"
        )


class _Builder:
    def __init__(
        self, nodes: list[Any], tensors: Mapping[str, Tensor], convert: Callable[[Any], Any]
    ) -> None:
        self._nodes, self._tensors, self._convert = nodes, tensors, convert
        self._built: dict[int, Any] = {}

    def value(self, held: Any) -> Any:
        match held:
            case {"node": index}:
                return self._built[index] if index in self._built else self._node(index)
            case {"tensor": path}:
                return self._tensors[path]
            case {"float": text}:
                return float(text)
            case {"device": text}:
                return self._convert(torch.device(text))
            case {"name": name}:
                found = find(name)
                return self._convert(found) if isinstance(found, torch.dtype) else found
            case {"opaque": what}:
                return Opaque(what)
            case {"method": name, "of": owner}:
                return getattr(self.value(owner), name)
            case {"partial": parts}:
                function, args, keywords = map(self.value, parts)
                return functools.partial(function, *args, **keywords)
            case {"slice": ends}:
                return slice(*map(self.value, ends))
            case {"fields": items, "class": name}:
                return find(name)(*map(self.value, items))
            case dict():
                ((word, items),) = held.items()
                return _SEQUENCES[word]([*map(self.value, items)])
        return held

    def _node(self, index: int) -> Any:
        node = self._nodes[index]
        kind = find(node["class"])
        base: Any = next(base for base in _BASES if issubclass(kind, base))
        thing = self._convert(base.__new__(kind))
        self._built[index] = thing
        if isinstance(thing, nn.Module):
            nn.Module.__init__(thing)
            for table in MODULE_TABLES:
                held = node.get(table, {}).items()
                vars(thing)[table].update({name: self.value(item) for name, item in held})
        for name, item in node.get("state", {}).items():
            if isinstance(getattr(kind, name, None), MemberDescriptorType):
                object.__setattr__(thing, name, self.value(item))
            else:
                vars(thing)[name] = self.value(item)
        for item in node.get("items", ()):
            list.append(thing, self.value(item))
        for key, item in node.get("entries", ()):
            base.__setitem__(thing, self.value(key), self.value(item))
        return thing
