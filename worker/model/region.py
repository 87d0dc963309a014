"""What a region's calls show about it. Its task and its binding are written from this."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any

from flopsmith.worker.model import binding_checks
from flopsmith.worker.model.region_axes import AxisSearch
from flopsmith.worker.model.region_call import TARGET, RegionCall, Unfit
from flopsmith.worker.model.region_interface import (
    Fact,
    Interface,
    Item,
    Place,
    interface_of,
    literal,
    text_of,
)
from flopsmith.worker.model.region_listing import Listing
from flopsmith.worker.model.region_probe import Probe, probe
from flopsmith.worker.model.region_source import globals_named
from flopsmith.worker.runtime.objects import identifier

_MOST_PROBED = 256
_RESERVED = {
    "torch",
    "triton",
    "tl",
    "run",
    "original",
    "reference",
    "varied",
    "prepared",
    "result",
}


class Region:
    def __init__(self, calls: Sequence[RegionCall], app_name: str, own: set[str]) -> None:
        """`own` names the user's Python modules, the app among them. Raises `Unfit`."""
        self.call, self.app_name, self.own = calls[0], app_name, own
        held = self.call.parts.skeleton["root"][TARGET]
        if "opaque" in held:
            raise Unfit(f"it cannot be imported: {held['opaque']}")
        self.target: str = held.get("name") or self.call.parts.skeleton["nodes"][0]["class"]
        self.name = self.target.partition(":")[2]
        self.listing = Listing()
        self.probe = probe(self.call, {}, self.listing)
        self.interface = interface_of(self.call, self.probe)
        self.probe.result = None
        self.choices = [self.probe.choices[at] + (at,) for at in sorted(self.probe.steering)]
        """The indices of each `topk` that steers it, its count of candidates, and its place."""
        self.varying: dict[Place, tuple[int, ...]] = {}
        """The integers that tell the served calls apart, such as a layer's index."""
        self.subscripts: dict[Place, Place] = {}
        """The subscripts that are one of those."""
        self.served = self._share(calls)
        self.callers = list(dict.fromkeys(filter(None, (calls[at].callers for at in self.served))))
        search = AxisSearch(self.call, self.interface, self.listing)
        self.layouts, self.at_usual, self.facts = (
            search.layouts,
            search.at_usual,
            self.interface.facts,
        )
        self.counters, inputs = search.counters, self.interface.inputs
        if len({self.probe.tensors[one.path].device for one in inputs}) > 1:
            raise Unfit("its tensors are on several devices")
        self.is_training = any(one.path in self.call.need_gradients for one in inputs)
        self.weights = [
            one.path
            for one in inputs
            if one.place[0] == TARGET and one.path in self.call.parameters and not one.is_mutated
        ]
        inputs.sort(key=lambda one: (one.path in self.weights, one.place[0] == TARGET))
        self.names = self._names()
        """Of the inputs, by path, in `run`'s order."""

    def pair(self, name: str) -> tuple[str, str]:
        """A module and a name in it. The app's own file may be imported under any name."""
        module, _, inside = name.partition(":")
        return "" if module == self.app_name else module, inside

    def is_indexed(self, place: Place) -> bool:
        return any(place[:length] in self.subscripts for length in range(2, len(place) + 1))

    def digests(self) -> dict[tuple[str, str], str]:
        """Of each function that ran, and of the user's global objects that those name."""
        found: dict[tuple[str, str], str | None] = {}
        for function in self.listing.functions.values():
            module, space = function.space["__name__"], function.space
            names = [] if module.startswith("torch.") else [function.code.co_qualname]
            for name in globals_named(function.code) if module in self.own else ():
                value = space.get(name)
                is_code = callable(value) or isinstance(value, ModuleType)
                is_stable = " at 0x" not in repr(getattr(value, "__dict__", value))
                names += [name] * (is_stable and not (is_code or literal(value)))
            found |= {self.pair(f"{module}:{n}"): binding_checks._digest(space, n) for n in names}
        return {pair: digest for pair, digest in found.items() if digest}

    def constants(self) -> dict[tuple[str, str], str]:
        """The user's plain globals that it reads, as source."""
        return {
            self.pair(f"{function.space['__name__']}:{name}"): source
            for function in self.listing.functions.values()
            if function.space["__name__"] in self.own
            for name in globals_named(function.code)
            if name in function.space and (source := literal(function.space[name]))
        }

    def _share(self, calls: Sequence[RegionCall]) -> list[int]:
        """The calls that compute the same, but for integers that choose among their objects."""
        mine = self.interface.facts
        read = {fact.place[-1] for fact in mine}
        outcomes = {_key(self.call, read): mine}
        served: dict[int, list[Fact]] = {}
        for at, call in enumerate(calls):
            if (key := _key(call, read)) not in outcomes and len(outcomes) < _MOST_PROBED:
                outcomes[key] = []
                with suppress(Unfit):
                    found = probe(call, {})
                    other = interface_of(call, found)
                    if self._is_alike(call, found, other):
                        outcomes[key] = other.facts
            if (facts := outcomes.get(key)) and self._explain([*served.values(), facts]):
                served[at] = facts
        self._explain([mine, *served.values()])
        return list(served)

    def _is_alike(self, call: RegionCall, found: Probe, other: Interface) -> bool:
        def layouts(of: RegionCall, interface: Interface) -> object:
            tensors = [(one, of.parts.tensors[one.path]) for one in interface.inputs]
            return [
                (t.dtype, t.shape, t.is_contiguous() or t.stride(), one.path in of.need_gradients)
                for one, t in tensors
            ]

        return (
            (call.autocast, layouts(call, other))
            == (self.call.autocast, layouts(self.call, self.interface))
            and found.computation == self.probe.computation
            and [*map(_erased, other.facts)] == [*map(_erased, self.interface.facts)]
            and [*map(_steps, other.outputs)] == [*map(_steps, self.interface.outputs)]
            and [(_steps(p), b.template) for p, b in other.writes]
            == [(_steps(p), b.template) for p, b in self.interface.writes]
        )

    def _explain(self, calls: list[list[Fact]]) -> bool:
        """Finds `varying` and `subscripts`. False if a subscript differs and no integer does so."""
        columns = list(zip(*calls, strict=True))
        varying = {
            facts[0].place: tuple(int(fact.value) for fact in facts)
            for facts in columns
            if facts[0].kind == "equal" and len({fact.value for fact in facts}) > 1
        }
        self.subscripts = {}
        for places in ([fact.place for fact in facts] for facts in columns):
            steps = tuple(getattr(place[-1], "key", None) for place in places)
            if len(set(steps)) > 1:
                index = next((place for place, values in varying.items() if values == steps), None)
                if index is None:
                    return False
                self.subscripts[places[0]] = index
        rows = list(dict.fromkeys(zip(*varying.values(), strict=True)))
        self.varying = dict(zip(varying, zip(*rows, strict=True), strict=True))
        stray = (
            p
            for p, _ in self.interface.writes
            if isinstance(p[-1], Item) and p not in self.subscripts
        )
        is_tied = any(place[-1].key in rows[0] for place in stray) if rows else False
        return len({row[0] for row in rows}) == len(rows) and not is_tied

    def _names(self) -> dict[str, str]:
        """The end of each place: as much as tells it from the others, and says what it is."""
        hints = self.listing.names

        def name_at(one: Any, depth: int) -> str:
            if one.path in hints and isinstance(one.place[-1], Item):
                return identifier(hints[one.path]) if depth == 1 else identifier(text_of(one.place))
            steps = [
                str(getattr(step, "key", step))
                for at, step in enumerate(one.place, 1)
                if step not in (TARGET, "_modules") and one.place[:at] not in self.subscripts
            ]
            first = max(len(steps) - depth - (steps[-1] in ("weight", "bias")), 0)
            while first and steps[first].isdigit():
                first -= 1
            return identifier("_".join(steps[first:]))

        depths = dict.fromkeys(self.interface.inputs, 1)
        for _ in range(max(len(one.place) for one in depths)):
            counts = Counter(name_at(one, depth) for one, depth in depths.items())
            depths = {one: d + (counts[name_at(one, d)] > 1) for one, d in depths.items()}
        names: dict[str, str] = {}
        taken = {*_RESERVED, *self.layouts.values("real")}
        for one, depth in depths.items():
            name = name_at(one, depth)
            while name in taken:
                name += "_"
            taken.add(names.setdefault(one.path, name))
        return names


def _key(call: RegionCall, read: set[Any]) -> str:
    """The same for calls that differ only in values, and in attributes that are not `read`."""
    skeleton, tensors = call.parts
    nodes = [
        node | {"state": [item for item in node.get("state", {}).items() if item[0] in read]}
        for node in skeleton["nodes"]
    ]
    layouts = [(t.dtype, t.shape, t.stride()) for t in tensors.values()]
    flags = sorted(call.need_gradients), sorted(call.hooked), call.autocast
    return repr([skeleton["root"], nodes, layouts, flags])


def _steps(place: Place) -> Place:
    return tuple(Item(0) if isinstance(s, Item) and type(s.key) is int else s for s in place)


def _erased(fact: Fact) -> Fact:
    """Without the integers in which two layers may differ."""
    place, kind, value = fact
    if kind == "input" or (kind == "equal" and value.isdigit()):
        value = None
    return Fact(_steps(place), kind, _steps(value) if kind == "same" else value)
