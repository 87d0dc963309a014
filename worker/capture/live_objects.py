"""Describes the objects of one of an example's calls, as `runtime/call_objects.py` takes them."""

import json
import re
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton.language as tl
from torch import Tensor, nn

from flopsmith.worker.capture.specs import LiveCall
from flopsmith.worker.export.runtime.autograd_guard import kinds_of
from flopsmith.worker.runtime.call_objects import (
    changes,
    is_an_object,
    leaves_in,
    members_of,
    plain_result,
)
from flopsmith.worker.runtime.calls import tensors_held_by
from flopsmith.worker.runtime.objects import (
    MODULE_TABLES,
    Opaque,
    Skeleton,
    Unsupported,
    rebuild,
    take_apart,
)
from flopsmith.worker.tensors import tensors_in

BUILT = "_built_as"
"""The attribute in which a module keeps its `Built`."""
_OURS = (BUILT, "_built_with")
_PLAIN_CONTAINERS = (tuple, list, dict, torch.Size, OrderedDict, defaultdict)
_IMMUTABLE_TYPE = 1 << 8

Reads = set[tuple[str, str]]
"""Each class by its name, with an attribute that was read of it."""


class Built(NamedTuple):
    """A module as its constructor left it."""

    names: list[str]
    """Of the arguments that it got by position."""
    reads: Reads
    attributes: dict[str, object]
    ties: dict[str, str]

    @classmethod
    def of(cls, model: nn.Module, names: list[str], reads: Reads) -> "Built":
        attributes = {name: _outline(value) for name, value in _attributes(model).items()}
        return cls(names, reads, attributes, _ties(model))


def holds_objects(value: Any) -> bool:
    """Whether it is more than tensors and plain values in built-in containers."""
    if type(value) in _PLAIN_CONTAINERS:
        return any(map(holds_objects, members_of(value).values()))
    is_plain = isinstance(value, Tensor | int | float | str | torch.dtype | torch.device | None)
    return not (is_plain or isinstance(value, tl.dtype) or type(value).__module__ == "numpy")


@contextmanager
def noting_reads(values: Any, modules: Iterable[nn.Module] = ()) -> Iterator[Reads]:
    """Of the objects in `values`, where a module counts as wholly read, and of `modules`."""
    reads: Reads = set()

    def noting(real: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
        def read(thing: Any, name: str) -> Any:
            reads.add((type(thing).__qualname__, name))
            return real(thing, name)

        return read

    with ExitStack() as patches:
        for kind in {type(thing) for thing in _objects_in(values, set())}:
            if kind is SimpleNamespace or issubclass(kind, nn.Module | dict | list):
                reads.add((kind.__qualname__, "__dict__"))
            elif not kind.__flags__ & _IMMUTABLE_TYPE:
                read = noting(kind.__getattribute__)  # type: ignore[arg-type]
                patches.enter_context(patch.object(kind, "__getattribute__", read))
        for kind in set(map(type, modules)):
            read = noting(kind.__getattribute__)  # type: ignore[arg-type]
            patches.enter_context(patch.object(kind, "__getattribute__", read))
        yield reads


class LiveObjects:
    """Made before a call, of which it keeps the objects as they were. Raises `TypeError`."""

    def __init__(self, call: LiveCall, model: nn.Module | None) -> None:
        self._call, self._model = call, model
        self._built = vars(model)[BUILT] if model is not None else Built([], set(), {}, {})
        init = call.get("init", {"args": [], "kwargs": {}})
        self._settings = dict(zip(self._built.names, init["args"], strict=True))
        self._init = _with_objects(self._settings | init["kwargs"])
        self._arguments = _with_objects(call["args"] | call["kwargs"])
        self.live = self._arguments | _attributes(model)
        self.added = {
            name: model.get_submodule(name.rpartition(".")[0][len("self.") :])
            for name in self.live.keys() - self._arguments.keys() - self._built.attributes.keys()
            if model is not None
        }
        """The attributes that the module got after it was built, each with its holder."""
        self._before = leaves_in(self.live)
        try:
            parts = take_apart(self.live, lenient=True)
        except Unsupported as error:
            raise TypeError(str(error)) from None
        self._earlier = rebuild(parts.skeleton, parts.tensors)
        self.tensors = [*parts.tensors.values(), *tensors_in(leaves_in(self._init))]

    def without_objects(self) -> LiveCall:
        """The call, with each object's class in its place."""

        def emptied(given: dict[str, Any]) -> dict[str, Any]:
            return given | {
                k: f"<{type(v).__name__} object>" for k, v in _with_objects(given).items()
            }

        call = self._call | {group: emptied(self._call[group]) for group in ("args", "kwargs")}
        if init := call.get("init"):
            args = list(emptied(self._settings).values())
            call["init"] = {"args": args, "kwargs": emptied(init["kwargs"])}
        return call

    def described(self, result: Any, reads: Reads, places: dict[str, str]) -> tuple[LiveCall, Any]:
        """The call and its result, once it has returned. `places` renames Python modules."""
        # A library may mark every module, as initialised for example.
        self._unread = {
            name
            for name, holder in self.added.items()
            if (type(holder).__qualname__, name.rpartition(".")[2]) not in reads
        }
        call, state = self.without_objects(), self._state()
        roots = {name: self._earlier.get(name) for name in (*self._arguments, *state)}
        ties = _ties(self._model).items() - self._built.ties.items()
        plain = plain_result(result, self._arguments)
        if not (roots or self._init or ties or _has_objects(result)):
            return call, result
        skeleton, parts = _taken_apart(roots, reads)
        init, init_parts = _taken_apart(self._init, reads | self._built.reads)
        call["kwargs"] = call["kwargs"] | parts
        if "init" in call:
            call["init"]["kwargs"] |= init_parts
            call["weights"] = {k: v for k, v in call["weights"].items() if f"self.{k}" not in state}
        described = {
            "call": skeleton,
            "init": init,
            "init_names": self._built.names,
            "parameters": [k for k, part in init_parts.items() if isinstance(part, nn.Parameter)],
            "tied": dict(sorted(ties)),
            "facts": self._facts(roots, reads),
        }
        text = json.dumps(described)
        for module, place in places.items():
            text = text.replace(f'"{module}:', f'"{place}:')
        return call | {"objects": text}, plain

    def _state(self) -> list[str]:
        """The module's attributes that building it again, with its weights, would not give."""
        now = _attributes(self._model)
        changed = changes(self._before, leaves_in(self._arguments | now))
        weights = set(map(id, self._call.get("weights", {}).values()))

        def is_state(name: str) -> bool:
            if any(f"{path}.".startswith(f"{name}.") for path in changed):
                return not isinstance(now.get(name), nn.Parameter)
            if name in self._unread:
                return False
            earlier = self._earlier.get(name)
            hidden = set(map(id, tensors_in(leaves_in({name: earlier})))) - weights
            is_new = _outline(self.live[name]) != self._built.attributes.get(name)
            return bool(hidden or is_new) and not isinstance(earlier, nn.Parameter | Opaque)

        return [name for name in dict.fromkeys([*self.live, *now]) if "." in name if is_state(name)]

    def _facts(self, roots: dict[str, Any], reads: Reads) -> dict[str, list[Any]]:
        """What else the original may go by, and no check varies: classes, flags and strings."""
        facts: dict[str, list[Any]] = {}

        def note(path: str, value: Any, is_setting: bool, above: tuple[int, ...] = ()) -> None:
            exact, general = kinds_of(value)
            is_drawn = isinstance(value, Tensor) if is_setting else type(value) in (int, float)
            if (kind := general if is_drawn else exact) not in facts.setdefault(path, []):
                facts[path].append(kind)
            is_collection = isinstance(value, dict | list | tuple) and not hasattr(value, "_fields")
            for key, member in members_of(value).items() if id(value) not in above else ():
                step, name = "*" if is_collection else key, type(value).__qualname__
                if is_collection or isinstance(value, tuple) or _was_read(name, key, reads):
                    note(f"{path}.{step}", member, is_setting, (*above, id(value)))

        for name, value in roots.items():
            note(name, value, is_setting=False)
        if self._model is not None and self._init:
            sizes = {size for weight in self._call["weights"].values() for size in weight.shape}
            for prefix, module in self._model.named_modules():
                path, is_torchs = f"self.{prefix}".rstrip("."), _is_torchs(module)
                facts |= {path: [kinds_of(module)[0]]} if prefix else {}
                for name, value in _own_attributes(module).items():
                    is_a_size = is_torchs and type(value) is int and value in sizes
                    is_own = f"{path}.{name}" in self.live.keys() - self._unread - roots.keys()
                    if is_own and not is_a_size:
                        note(f"{path}.{name}", value, is_setting=True)
        ties = _ties(self._model).items()
        return facts | {f"self.{name} is self.{first}": [True] for name, first in ties}


def _is_torchs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.")


def _with_objects(given: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if holds_objects(value)}


def _has_objects(result: Any) -> bool:
    return any(True for _ in _objects_in(result, set()))


def _objects_in(value: Any, seen: set[int]) -> Iterator[Any]:
    if id(value) not in seen and not isinstance(value, Tensor | Enum):
        seen.add(id(value))
        yield from [value] * is_an_object(value)
        for member in members_of(value).values():
            yield from _objects_in(member, seen)


def _was_read(kind: str, attribute: str, reads: Reads) -> bool:
    is_read = not reads.isdisjoint([(kind, attribute), (kind, "__dict__")])
    return is_read and attribute not in ("training", *_OURS)


def _own_attributes(module: nn.Module) -> dict[str, Any]:
    skipped = {"training", *_OURS, *module._modules}
    return {name: held for name, held in members_of(module).items() if name not in skipped}


def _attributes(model: nn.Module | None) -> dict[str, Any]:
    """Of the module and of those in it, but for what a recurrent layer keeps of its weights."""
    return {
        f"self.{prefix}.{name}".replace("..", "."): held
        for prefix, module in (model.named_modules() if model is not None else ())
        for name, held in _own_attributes(module).items()
        if not (_is_torchs(module) and name.startswith("_"))
    }


def _outline(value: Any) -> object:
    leaves = leaves_in({"": value}).items()
    return [(path, leaf.shape if isinstance(leaf, Tensor) else repr(leaf)) for path, leaf in leaves]


def _ties(model: nn.Module | None) -> dict[str, str]:
    """Each weight that is an earlier one over again, with the name of that one."""
    first: dict[int, str] = {}
    held = tensors_held_by(model) if model is not None else ()
    names = {name: first.setdefault(id(tensor), name) for name, tensor, _ in held}
    return {name: other for name, other in names.items() if name != other}


def _taken_apart(roots: dict[str, Any], reads: Reads) -> tuple[Skeleton, dict[str, Any]]:
    """The skeleton, and by their paths its tensors and the numbers that were read."""
    skeleton, tensors = take_apart(roots, lenient=True)
    parts: dict[str, Any] = {}
    visited: set[int] = set()

    def expose(held: Any, path: str, is_read: bool) -> Any:
        match held:
            case int() | float() if is_read and not isinstance(held, bool):
                parts[path] = held
                return {"tensor": path}
            case {"tensor": old}:
                parts[name := re.sub(r"[.\[\]']+", ".", old).rstrip(".")] = tensors[old]
                return {"tensor": name}
            case {"node": index}:
                if index not in visited:
                    visited.add(index)
                    expose_node(skeleton["nodes"][index], path, is_read)
            case dict():
                return {key: expose(item, path, is_read) for key, item in held.items()}
            case list():
                return [expose(item, f"{path}.{at}", is_read) for at, item in enumerate(held)]
        return held

    def expose_node(node: dict[str, Any], path: str, is_read: bool) -> None:
        kind = node["class"].rpartition(":")[2]
        node["state"] = {k: v for k, v in node.get("state", {}).items() if k not in _OURS}
        for table in ("state", *MODULE_TABLES):
            for name, item in node.get(table, {}).items():
                is_used = is_read and _was_read(kind, name, reads)
                node[table][name] = expose(item, f"{path}.{name}", is_used)
        for entry in node.get("entries", ()):
            entry[1] = expose(entry[1], f"{path}.{entry[0]}", is_read)
        if "items" in node:
            node["items"] = expose(node["items"], path, is_read)

    for name, held in skeleton["root"].items():
        if isinstance(roots[name], Opaque):
            raise TypeError(roots[name].what)
        if isinstance(held, dict) and "opaque" in held:
            raise TypeError(held["opaque"])
        skeleton["root"][name] = expose(held, name, is_read=True)
    return skeleton, parts
