"""A call's interface: the tensors that go in and out, and every other fact that it depends on."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from flopsmith.worker.model.region_accesses import Tracked
from flopsmith.worker.model.region_call import TARGET, RegionCall, Unfit
from flopsmith.worker.model.region_probe import Probe, overlap
from flopsmith.worker.runtime.objects import BOOKKEEPING, Opaque, name_of, state_of

RESULT = "result"
_MACHINERY = BOOKKEEPING | {"_call_impl", "_compiled_call_impl", "_wrapped_call_impl"}
_ABSENT = object()


class Item(NamedTuple):
    """A subscript, as a step of a `Place`."""

    key: Any


Place = tuple[Any, ...]
"""An argument's name, then names of attributes and `Item`s."""
Kind = Literal[
    "class", "module", "equal", "named", "absent", "inherited", "same", "length", "has", "keys",
    "device", "input", "unused", "counter",
]  # fmt: skip


class Fact(NamedTuple):
    """What a guard has to find at a place."""

    place: Place
    kind: Kind
    value: Any = None


class Input(NamedTuple):
    place: Place
    path: str
    """Its name among the call's tensors."""
    is_mutated: bool


class Built(NamedTuple):
    """How a binding makes a value: a template with a `{}` for each part."""

    template: str
    parts: tuple["Built | Fact | int", ...] = ()
    """A number is one of `run`'s outputs. A fact names a class, or a place to take it from."""


@dataclass
class Interface:
    facts: list[Fact] = field(default_factory=list)
    inputs: list[Input] = field(default_factory=list)
    outputs: list[Place] = field(default_factory=list)
    """Where each is after the call. `RESULT` is what the call returned."""
    output_tensors: list[Tensor] = field(default_factory=list)
    """Without their values."""
    result: Built = field(default=Built("None"))
    writes: list[tuple[Place, Built]] = field(default_factory=list)
    counters: dict[Place, int] = field(default_factory=dict)
    """The Python integers that it reads and changes, with their values before."""


def text_of(place: Place, subscript: Callable[[Place], str] = lambda p: repr(p[-1].key)) -> str:
    """As Python source."""
    if len(place) == 1:
        return str(place[0])
    owner, step = text_of(place[:-1], subscript), place[-1]
    if isinstance(step, Item):
        return f"{owner}[{subscript(place)}]"
    return f"{owner}.{step}" if step.isidentifier() else f"getattr({owner}, {step!r})"


def literal(value: Any) -> str | None:
    """Source for a plain value, or None."""
    kind = type(value)
    if kind is float and not math.isfinite(value):
        return None if math.isnan(value) else f'float("{value}")'
    if value is None or kind in (bool, int, float, str, torch.dtype, torch.memory_format):
        return repr(value)
    is_own = isinstance(value, Tracked)
    if kind is dict or (is_own and isinstance(value, dict)):
        pairs = [(literal(key), literal(item)) for key, item in dict.items(value)]
        is_plain = all(key and item for key, item in pairs)
        return f"{{{', '.join(f'{key}: {item}' for key, item in pairs)}}}" if is_plain else None
    if kind not in (tuple, list, torch.Size) and not is_own:
        return None
    items = [*map(literal, list.__iter__(value) if is_own else value)]
    joined = ", ".join(map(str, items))
    if None in items:
        return None
    return f"[{joined}]" if isinstance(value, list) else f"({joined}{',' * (len(items) == 1)})"


def interface_of(call: RegionCall, found: Probe) -> Interface:
    """Raises `Unfit`."""
    walk = _Walk(call, found)
    for name, value in found.named.items():
        if name != TARGET or call.is_module:
            walk.visit((name,), value)
    walk.finish()
    return walk.interface


class _Walk:
    """Follows the reads that a call made, from its arguments on."""

    def __init__(self, call: RegionCall, found: Probe) -> None:
        self._call, self._found, self.interface = call, found, Interface()
        self._paths = {id(tensor): path for path, tensor in found.tensors.items()}
        self._places: dict[int, Place] = {}
        self._outputs: dict[int, int] = {}

    def visit(self, place: Place, value: Any) -> None:
        note = partial(self._note, place)
        is_written = any(thing is value for thing, *_ in self._found.writes)
        is_indexed = isinstance(value, Tracked) and value.subscripts and not value.is_read_whole
        if id(value) in self._places:
            note("same", self._places[id(value)])
        elif not (is_indexed or is_written) and (source := literal(value)):
            note("equal", source)
        elif isinstance(value, Opaque):
            raise Unfit(f"it reads what cannot be put into a task: {value.what}")
        elif isinstance(value, Tensor):
            self._tensor(place, value)
        elif isinstance(value, torch.device):
            note("device")
        elif isinstance(value, Enum):
            note("class", name_of(type(value)))
            self.visit((*place, "name"), value.name)
        elif isinstance(value, MethodType):
            self.visit((*place, "__func__"), value.__func__)
            self.visit((*place, "__self__"), value.__self__)
        elif isinstance(value, partial | slice):
            is_slice = isinstance(value, slice)
            for name in ("start", "stop", "step") if is_slice else ("func", "args", "keywords"):
                self.visit((*place, name), getattr(value, name))
        elif isinstance(value, set | frozenset):
            note("equal", f"frozenset({sorted(value, key=repr)!r})")
        elif isinstance(value, ModuleType):
            self.visit((*place, "__name__"), value.__name__)
        elif isinstance(value, type) or inspect.isroutine(value):
            note("named", name_of(value) or f"{value.__module__}:{value.__qualname__}")
        else:
            self._places.update({} if type(value) is tuple else {id(value): place})
            self._object(place, value, bool(is_indexed))

    def _note(self, place: Place, kind: Kind, value: Any = None) -> None:
        self.interface.facts.append(Fact(place, kind, value))

    def _tensor(self, place: Place, tensor: Tensor) -> None:
        self._places[id(tensor)], path = place, self._paths.get(id(tensor))
        if path is None or path not in self._found.used:
            self._note(place, "unused")
        elif type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_complex():
            raise Unfit(f"its tensor `{text_of(place)}` is complex, sparse or of a subclass")
        else:
            self._note(place, "input", path)
            self.interface.inputs.append(Input(place, path, path in self._found.mutated))

    def _object(self, place: Place, thing: Any, is_indexed: bool) -> None:
        kind = type(thing).__bases__[-1] if isinstance(thing, Tracked) else type(thing)
        reads = self._found.reads.get(id(thing))
        is_module = isinstance(thing, nn.Module)
        is_called = is_module and "forward" in (reads or ())
        if is_module and (is_called or len(place) == 1) and "forward" in vars(thing):
            raise Unfit(f"its `{text_of(place)}` has a `forward` that is not its class's")
        if is_called and text_of(place) in self._call.hooked:
            raise Unfit(f"its `{text_of(place)}` has hooks, which a kernel would not call")
        self._note(place, "module" if is_called else "class", name_of(kind))
        if isinstance(thing, list | tuple | dict):
            self._items(place, thing, is_indexed)
        if reads is None or ("__dict__" in reads and not is_module):
            reads = {} if isinstance(thing, Tracked) else dict.fromkeys(state_of(thing))
        for name in reads:
            if not name.startswith("__") and not (is_module and name in (*_MACHINERY, "forward")):
                self._attribute((*place, name), thing)

    def _items(self, place: Place, thing: Any, is_indexed: bool) -> None:
        if is_indexed and not thing.is_counted:
            keys = [key for key in thing.subscripts if key in _keys(thing)]
            self.interface.facts += [Fact((*place, Item(key)), "has") for key in keys]
        else:
            keys = _keys(thing)
            if isinstance(thing, dict) and not literal(keys):
                raise Unfit(f"its `{text_of(place)}` has keys that are no plain values")
            self._note(
                place, *(("keys", keys) if isinstance(thing, dict) else ("length", len(keys)))
            )
            keys = [key for key in thing.subscripts if key in keys] if is_indexed else keys
        for key in keys:
            self.visit((*place, Item(key)), thing[key])

    def _attribute(self, place: Place, thing: Any) -> None:
        of_class = inspect.getattr_static(type(thing), place[-1], _ABSENT)
        is_own = place[-1] in getattr(thing, "__dict__", ())
        if isinstance(of_class, FunctionType) and not is_own:
            self._note(place, "inherited")
            return
        is_stored = is_own or of_class is _ABSENT or isinstance(of_class, MemberDescriptorType)
        if not (is_stored or literal(of_class)):  # A property's own reads have been noted.
            return
        if (value := getattr(thing, place[-1], _ABSENT)) is _ABSENT:
            self._note(place, "absent")
        else:
            self.visit(place, value)

    def finish(self) -> None:
        found, interface = self._found, self.interface
        paths = [one.path for one in interface.inputs]
        if unreached := found.used - set(paths):
            raise Unfit(f"it reaches `{min(unreached)}` in a way that cannot be followed")
        idle = self._call.parameters - found.used
        if found.needs_values and (own := [p for p in idle if p.startswith(f"{TARGET}.")]):
            raise Unfit(f"its data decides what runs, and this call did not use `{min(own)}`")
        for path in found.mutated & found.used:
            for other in set(paths) - {path}:
                if overlap(found.tensors[path], found.tensors[other]):
                    raise Unfit(f"it writes to `{path}`, which shares its memory with `{other}`")
        interface.result = self._built((RESULT,), found.result)
        for thing, how, key, value in found.writes:
            owner = self._places.get(id(thing))
            if owner is None or (len(owner) == 1 and self._is_the_keywords(owner[0])):
                continue
            place = (*owner, key if how == "attribute" else Item(key))
            interface.writes.append((place, self._written(place, value)))
        if not (interface.outputs or found.mutated) or not interface.inputs:
            raise Unfit("it computes no tensor from another")

    def _written(self, place: Place, value: Any) -> Built:
        facts = self.interface.facts
        was = next((fact for fact in facts if fact[:2] == (place, "equal")), None)
        if not (was and type(value) in (int, float)) or was.value in ("None", repr(value)):
            return self._built(place, value)
        if not (was.value.isdigit() and type(value) is int):
            raise Unfit(f"it changes the number in `{text_of(place)}`, so no two calls are alike")
        facts[facts.index(was)] = Fact(place, "counter")
        self.interface.counters[place] = int(was.value)
        return Built(f"{{}} + {value - int(was.value)}", (Fact(place, "same"),))

    def _is_the_keywords(self, name: str) -> bool:
        parameter = self._call.signature.parameters.get(name)
        return parameter is not None and parameter.kind is parameter.VAR_KEYWORD

    def _built(self, place: Place, value: Any) -> Built:
        if id(value) in self._places:
            return Built("{}", (Fact(self._places[id(value)], "same"),))
        if source := literal(value):
            return Built(source.replace("{", "{{").replace("}", "}}"))
        if isinstance(value, torch.device):
            return Built("device")
        if isinstance(value, Tensor):
            if id(value) not in self._outputs:
                self._outputs[id(value)] = len(self.interface.outputs)
                self.interface.outputs.append(place)
                self.interface.output_tensors.append(
                    value.new_empty_strided(value.shape, value.stride(), device="meta")
                )
            return Built("{}", (self._outputs[id(value)],))
        steps, labels, ends = self._form(place, value)
        parts = [self._built((*place, step), held) for step, held in steps]
        template = ends[0] + "".join(f"{label}{{}}, " for label in labels) + ends[1]
        is_class = ends[0] == "{}("
        return Built(template, (*[Fact((), "class", name_of(type(value)))] * is_class, *parts))

    def _form(self, place: Place, value: Any) -> tuple[list[Any], list[str], tuple[str, str]]:
        """A container's steps with what they lead to, their labels in source, and its brackets."""
        if type(value) in (tuple, list):
            steps = [(Item(at), item) for at, item in enumerate(value)]
            return steps, [""] * len(steps), ("(", ")") if type(value) is tuple else ("[", "]")
        if type(value) is dict and all(type(key) is str and key.isidentifier() for key in value):
            return (
                [(Item(k), v) for k, v in value.items()],
                [f"{k}=" for k in value],
                ("dict(", ")"),
            )
        if name_of(type(value)) and (names := list(_fields(value))):
            return [(n, getattr(value, n)) for n in names], [f"{n}=" for n in names], ("{}(", ")")
        raise Unfit(
            f"its `{text_of(place)}` is a {type(value).__name__}, which no binding can make"
        )


def _keys(thing: Any) -> list[Any]:
    return list(dict.keys(thing)) if isinstance(thing, dict) else list(range(len(thing)))


def _fields(value: Any) -> Iterator[str]:
    if isinstance(value, tuple):
        yield from getattr(value, "_fields", ())
    elif dataclasses.is_dataclass(value):
        yield from (one.name for one in dataclasses.fields(value) if one.init)
