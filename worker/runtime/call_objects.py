"""The objects of a described call: configs, caches and a module's state, made anew for each call.

The call's option `objects` is JSON with a skeleton for its arguments and one for its constructor's.
Their tensors and numbers are keywords such as `cache.keys`, and so are drawn and varied like any
other input. Where an object stood, the call has its class in angle brackets.
"""

import json
import sys
from collections.abc import Iterator
from enum import Enum
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from flopsmith.protocol.failures import Refused
from flopsmith.worker.export.runtime.autograd_guard import values_at
from flopsmith.worker.runtime.objects import MODULE_TABLES, rebuild, state_of

OWN_FILE = "<own file>"
"""In a skeleton, the module that each candidate takes the place of."""
STATE = "changed state"
"""The key, in a call's result, of what it changed in its objects other than in place."""


def is_part_of_an_object(name: object) -> bool:
    return isinstance(name, str) and "." in name


def stands_for_an_object(value: object) -> bool:
    return isinstance(value, str) and value.startswith("<") and value.endswith(" object>")


def is_an_object(value: Any) -> bool:
    """Whether it has attributes that a call's result must be searched for."""
    has_state = hasattr(value, "__dict__") or hasattr(type(value), "__slots__")
    is_simple = isinstance(value, Tensor | Enum | int | float | str | tuple | type)
    is_code = hasattr(value, "__qualname__") or isinstance(value, type(sys))
    return has_state and not (is_simple or is_code)


@lru_cache(maxsize=64)
def objects_of(text: str, own_file: str = OWN_FILE) -> dict[str, Any]:
    found: dict[str, Any] = json.loads(text.replace(f'"{OWN_FILE}:', f'"{own_file}:'))
    return found


class CallObjects:
    """Of one call, on the classes of one version of the user's file."""

    def __init__(self, how: dict[str, Any], module: Any, device: torch.device) -> None:
        sys.modules[own_file := f"_version_{id(module)}"] = module
        self._how, self._device = how, device
        self._described = objects_of(how["objects"], own_file)
        self._roots: dict[str, Any] = {}
        self._holders: dict[str, tuple[nn.Module, str]] = {}

    def constructors(self) -> tuple[list[Any], dict[str, Any]]:
        """The module's args and kwargs."""
        init = self._how["init"]
        parts = {
            name: nn.Parameter(value.detach(), value.is_floating_point())
            if name in self._described["parameters"]
            else value
            for name, value in init["kwargs"].items()
        }
        roots = self._rebuilt("init", parts)
        names = self._described["init_names"]
        args = _with_objects(dict(zip(names, init["args"], strict=True)), roots)
        return list(args.values()), _with_objects(init["kwargs"], roots)

    def prepare(self, model: nn.Module) -> None:
        """Empties its state, which is no place for a weight, and repeats the later ties."""
        for name in filter(is_part_of_an_object, self._described["call"]["root"]):
            table, key = _place(*_owner(model, name.removeprefix("self.")))
            table[key] = None
        for name, first in self._described["tied"].items():
            (table, key), (firsts, first_key) = (_place(*_owner(model, n)) for n in (name, first))
            if key in table and first_key in firsts:
                table[key] = firsts[first_key]

    def arguments(
        self, function: Any, args: dict[str, Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The call's args and kwargs. A module is given its state."""
        self._roots = self._rebuilt("call", kwargs)
        for name in filter(is_part_of_an_object, self._roots):
            model = getattr(function, "_orig_mod", function)
            self._holders[name] = _owner(model, name.removeprefix("self."))
            table, key = _place(*self._holders[name])
            table[key] = self._roots[name]
        self._before = leaves_in(self._roots)
        return [*_with_objects(args, self._roots).values()], _with_objects(kwargs, self._roots)

    def outcome(self, result: Any) -> Any:
        """The result in plain containers, with all that the call rebound in its objects."""
        held = {name: getattr(*holder, None) for name, holder in self._holders.items()}
        changed = changes(self._before, leaves_in(roots := self._roots | held))
        result = plain_result(result, roots)
        return {"a result": result, STATE: changed} if changed else result

    def _rebuilt(self, which: str, parts: dict[str, Any]) -> dict[str, Any]:
        def here(value: Any) -> Any:
            return self._device if isinstance(value, torch.device) else value

        return rebuild(self._described[which], parts, here)


def numbers_in(model: nn.Module, how: dict[str, Any]) -> str:
    """The module's numbers that a guard may test, by their paths, as JSON."""
    facts = objects_of(how["objects"])["facts"].items()
    paths = [path for path, kinds in facts if type(kinds[0]) in (int, float)]
    found = {path: values_at(model, path) for path in paths if path.startswith("self.")}
    return json.dumps({k: [n for n in v if type(n) in (int, float)] for k, v in found.items()})


def _with_objects(given: dict[str, Any], roots: dict[str, Any]) -> dict[str, Any]:
    return {
        name: roots.get(name, value) if stands_for_an_object(value) else value
        for name, value in given.items()
        if not is_part_of_an_object(name)
    }


def _owner(model: nn.Module, path: str) -> tuple[nn.Module, str]:
    inner, _, name = path.rpartition(".")
    try:
        return model.get_submodule(inner), name
    except AttributeError:
        raise Refused("rule", f"`{type(model).__name__}` has no `{inner}`. Keep it") from None


def _place(owner: nn.Module, name: str) -> tuple[dict[str, Any], str]:
    tables = (vars(owner)[table] for table in MODULE_TABLES)
    return next((table for table in tables if name in table), vars(owner)), name


def members_of(value: Any) -> dict[Any, Any]:
    """What a container or an object holds, by key or by attribute."""
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, dict):
        return dict(value)
    state = state_of(value) if is_an_object(value) else {}
    tables = [state.pop(table) for table in MODULE_TABLES] if isinstance(value, nn.Module) else []
    return state | {name: held for table in tables for name, held in table.items()}


def leaves_in(roots: dict[str, Any], known: dict[int, str] | None = None) -> dict[str, Any]:
    """Each tensor and plain value by its path. All else is text: a class, or an earlier path."""
    seen = dict(known or {})

    def below(path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, Tensor | int | float | str | torch.dtype | Enum | None):
            yield path, value
        elif id(value) in seen:
            yield path, seen[id(value)]
        else:
            if not isinstance(value, tuple | torch.device):
                seen[id(value)] = path
            yield path, getattr(value, "__qualname__", type(value).__qualname__)
            for key, member in members_of(value).items():
                yield from below(f"{path}.{key}", member)

    return dict(leaf for root in roots.items() for leaf in below(*root))


def changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    def is_same(one: Any, other: Any) -> bool:
        is_plain = type(one) is type(other) and not isinstance(one, Tensor)
        return one is other or (is_plain and one == other)

    changed = {k: new for k, new in after.items() if k not in before or not is_same(before[k], new)}
    return changed | dict.fromkeys(before.keys() - after.keys(), "gone")


def plain_result(result: Any, roots: dict[str, Any]) -> Any:
    """An object that the call got becomes its name, and any other a dict of its leaves."""
    if is_an_object(result):
        return leaves_in({"object": result}, {id(root): name for name, root in roots.items()})
    if isinstance(result, dict):
        return {key: plain_result(item, roots) for key, item in result.items()}
    if not isinstance(result, tuple | list) or isinstance(result, torch.Size):
        return result
    items = [plain_result(item, roots) for item in result]
    return type(result)(*items) if hasattr(result, "_fields") else type(result)(items)
