"""Keeps what passed and what did not, and makes the `Domain` of it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from flopsmith.protocol.domain import Alike, Condition, Domain, EqualSizes, Factor, SizeLimit
from flopsmith.worker.runtime.call_objects import is_part_of_an_object, stands_for_an_object
from flopsmith.worker.variations.call import Input, Layout, Path, Size, VariedCall
from flopsmith.worker.variations.clues import REQUIRED, Clues
from flopsmith.worker.variations.variation import Pin, Variation

_LONGEST_BLOCK = 2**16
"""Past this, a kernel that holds a whole axis in one block takes minutes to compile, or fails."""


@dataclass
class Coverage:
    """Of one function. Its guards always admit the example's own calls."""

    function: str
    clues: Clues
    recorded: list[VariedCall]
    passed: list[Variation] = field(default_factory=list)
    _pinned: list[tuple[Pin, VariedCall | None]] = field(default_factory=list)
    """Each with the call that failed or was not checked, if there was one."""
    _alike: list[tuple[Path, Path, Any]] = field(default_factory=list)
    _untaken: list[Variation] = field(default_factory=list)
    _as_recorded: set[Pin] = field(default_factory=set)
    """These admit nothing else, whatever passed."""
    _wrong: list[Variation] = field(default_factory=list)

    def note_wrong(self, variation: Variation) -> None:
        """Excludes a call that failed. One that was only not checked may lie inside a range."""
        self.exclude(variation)
        self._wrong.append(variation)

    def exclude(self, variation: Variation) -> None:
        if variation.topic == "mixed dtypes":
            self._exclude_mixed(variation.pins[0].path)
        else:
            self._pinned += [(pin, variation.call) for pin in variation.pins]

    def note_untaken(self, variation: Variation) -> None:
        """The original may take that setting beside other arguments than were tried."""
        self._untaken += [variation] * any(p.feature in ("value", "range") for p in variation.pins)

    def _never_taken(self) -> Iterator[Variation]:
        """Of a flag or string, each such value. Of a number, all if it took no new one."""
        for variation in self._untaken:
            pin = variation.pins[0]
            recorded = self._traits(pin, self.recorded)
            seen = recorded | self._traits(pin, self.passed_calls)
            is_new = not self._traits(pin, [variation.call]) <= seen
            if is_new and (pin.feature == "value" or seen == recorded):
                yield variation

    def pin_what_was_never_taken(self) -> None:
        for variation in self._never_taken():
            if variation.pins[0].feature == "value":
                self.pin(variation.pins[0])
            else:
                self.exclude(variation)

    def pin(self, pin: Pin) -> None:
        """Admits only what passed. A size may be as long as a block can be."""
        self._pinned.append((pin, None))

    def pin_what_pytorch_also_takes(self, start: VariedCall) -> None:
        """Its dtypes and ranks are too many to try, and it broadcasts every axis of size 1."""
        calls = [start, *self.passed_calls]
        for path in dict.fromkeys(path for call in calls for path in call.inputs):
            self.pin(Pin(path, "dtype"))
            self.pin(Pin(path, "rank"))
        for path, tensor in start.inputs.items():
            for axis, size in enumerate(tensor.axes):
                if all(call.sizes.get(size.label, 1) == 1 for call in calls):
                    self.pin(Pin(path, "size", axis))
        plain = [one.call for one in self.passed if one.topic != "broadcasts"] + self.recorded
        for one, other in combinations(filter(can_guard, start.inputs), 2):
            ranks = [self._traits(Pin(path, "rank"), plain) for path in (one, other)]
            if _are_alike(plain, one, other, "shape"):
                self._alike.append((one, other, "shape"))
            elif min(map(len, ranks)) > 1:  # Only some pairs of their ranks were tried.
                self._as_recorded |= {Pin(one, "rank"), Pin(other, "rank")}

    def alike(self) -> Iterator[Alike]:
        for one, other, trait in dict.fromkeys(self._alike):
            yield Alike(self.function, self._argument(one), self._argument(other), trait)

    def _exclude_mixed(self, path: Path) -> None:
        """It keeps the dtype of the others that had its own, or else the dtypes that it had."""
        tensors = list(self.recorded[0].inputs) if self.recorded else []
        group = [
            at for at in tensors if len(at) == 2 and _are_alike(self.recorded, path, at, "dtype")
        ]
        if path in group and (others := [at for at in group if at != path]):
            one, other = sorted([path, others[0]], key=tensors.index)
            self._alike += [(one, other, "dtype")] * can_guard(one)
        else:
            self.pin(Pin(path, "dtype"))
            self._as_recorded.add(Pin(path, "dtype"))

    def conditions(self) -> Iterator[Condition]:
        pins = dict(self._pins("dtype", "rank", "contiguous", "nonempty", "value", "range"))
        as_recorded = set(self._as_recorded)
        for rank in self._ranks_to_guard():
            pins.setdefault(rank, [])
            as_recorded.add(rank)
        for pin, failed in pins.items():
            recorded = self._traits(pin, self.recorded)
            passed = self._traits(pin, self.passed_calls) - self._traits(pin, failed)
            allowed = recorded if recorded and pin in as_recorded else recorded | passed
            feature = pin.feature
            if feature == "range" and self._is_a_range(pin, recorded or allowed, allowed):
                ends = _around(recorded or allowed, allowed, self._traits(pin, failed))
                if ends != [None, None]:
                    yield Condition(self.function, self._argument(pin.path), "range", ends)
            elif REQUIRED not in allowed and (
                feature not in ("contiguous", "nonempty") or allowed == {True}
            ):
                name: Any = "value" if feature == "range" else feature
                values = sorted(allowed, key=repr)
                yield Condition(self.function, self._argument(pin.path), name, values)

    def _ranks_to_guard(self) -> Iterator[Pin]:
        """The rank of each tensor that has several recorded ranks and a guard past axis 0."""
        for pin, _ in self._pins("size", "tie"):
            if pin.axis and len(self._traits(rank := Pin(pin.path, "rank"), self.recorded)) > 1:
                yield rank  # At another rank, the guard on that axis would miss it.

    def _is_a_range(self, pin: Pin, recorded: set[Any], allowed: set[Any]) -> bool:
        """Whether all are numbers, and none that failed lies between the recorded ones."""
        wrong = self._traits(pin, [one.call for one in self._wrong if pin in one.pins])
        return all(type(value) in (int, float) for value in allowed) and not any(
            min(recorded) < value < max(recorded) for value in wrong
        )

    def limits(self) -> Iterator[SizeLimit]:
        for pin, failed in self._pins("size"):
            if recorded := self._traits(pin, self.recorded):
                passed = self._traits(pin, self.passed_calls)
                _, most = _around(recorded, passed, self._traits(pin, failed))
                if (pin, None) in self._pinned:
                    longest = 1 if max(recorded | passed) == 1 else max(*recorded, _LONGEST_BLOCK)
                    most = min(most or longest, longest)
                if most is not None:
                    yield SizeLimit(self.function, [self._factor(pin.path, pin.axis)], most)

    def equal_sizes(self) -> Iterator[EqualSizes]:
        whole = [{one, other} for one, other, trait in self._alike if trait == "shape"]
        for pin, _ in self._pins("tie"):
            tensors = {path: t for path, t in self.recorded[0].inputs.items() if len(path) == 2}
            others = [(path, axis) for path, t in tensors.items() for axis in range(len(t.axes))]
            others.sort(key=lambda place: place[1] != pin.axis)
            for path, axis in others:
                sizes = (
                    {
                        _trait(Pin(at, "size", n), call)
                        for at, n in ((path, axis), (pin.path, pin.axis))
                    }
                    for call in self.recorded
                )
                if path != pin.path and all(len(both) == 1 for both in sizes):
                    pair = sorted([(path, axis), (pin.path, pin.axis)])
                    if {path, pin.path} not in whole:
                        yield EqualSizes(self.function, *(self._factor(*at) for at in pair))
                    break

    @property
    def passed_calls(self) -> list[VariedCall]:
        return [variation.call for variation in self.passed]

    def _pins(self, *features: str) -> Iterator[tuple[Pin, list[VariedCall]]]:
        for pin in dict.fromkeys(pin for pin, _ in self._pinned):
            if pin.feature in features and can_guard(pin.path):
                yield pin, [call for other, call in self._pinned if other == pin and call]

    def _traits(self, pin: Pin, calls: list[VariedCall]) -> set[Any]:
        defaults = {parameter.name: parameter.default for parameter in self.clues.parameters()}
        found = {_trait(pin, call, defaults.get(pin.path[1], REQUIRED)) for call in calls}
        return found if pin.feature in ("value", "range") else found - {None}

    def _argument(self, path: Path) -> int | str:
        if path[0] == "weights":
            return f"self.{path[1]}"
        positions = list(self.recorded[0].described["args"])
        return positions.index(path[1]) if path[1] in positions else str(path[1])

    def _factor(self, path: Path, axis: int) -> Factor:
        """With one recorded rank it is counted from the end, so that it holds at others too."""
        ranks = self._traits(Pin(path, "rank"), self.recorded)
        start = axis - min(ranks) if axis and len(ranks) == 1 else axis
        return Factor(self._argument(path), "sizes", start, start + 1 or None)


def domain_of(functions: list[Coverage]) -> Domain:
    topics = Counter(variation.topic for one in functions for variation in one.passed)
    checked = sorted(filter(None, topics), key=lambda topic: topic == "NaN")  # Not "other NaN".
    if checked:
        checked[0] = f"{topics.total()} more calls that the original takes, with other {checked[0]}"
    return Domain(
        checked,
        [condition for one in functions for condition in one.conditions()],
        [limit for one in functions for limit in one.limits()],
        equal_sizes=list(dict.fromkeys(tie for one in functions for tie in one.equal_sizes())),
        alike=[pair for one in functions for pair in one.alike()],
    )


def can_guard(path: Path) -> bool:
    return len(path) == 2 and path[0] in ("args", "kwargs") and not is_part_of_an_object(path[1])


def _leaf(call: VariedCall, path: Path, default: Any) -> Any:
    """One call may pass by position what another passes by keyword."""
    if path[0] == "weights":
        return call.described["weights"].get(path[1], default)
    return (call.described["args"] | call.described["kwargs"]).get(path[1], default)


def _are_alike(calls: list[VariedCall], one: Path, other: Path, trait: str) -> bool:
    """In every call that has both."""
    pairs = ((call, _leaf(call, one, None), _leaf(call, other, None)) for call in calls)
    return all(
        a.dtype == b.dtype if trait == "dtype" else call.shape_of(a) == call.shape_of(b)
        for call, a, b in pairs
        if isinstance(a, Input) and isinstance(b, Input)
    )


def _trait(pin: Pin, call: VariedCall, default: Any = None) -> Any:
    """`REQUIRED` for a value that no guard can name."""
    leaf = _leaf(call, pin.path, default)
    if pin.feature in ("value", "range"):
        value = call.size_of(leaf) if isinstance(leaf, Size) else leaf
        is_plain = value is None or isinstance(value, int | float | str)
        return value if is_plain and not stands_for_an_object(value) else REQUIRED
    if not isinstance(leaf, Input):
        return None
    shape = call.shape_of(leaf)
    return {
        "dtype": leaf.dtype,
        "rank": len(shape),
        "contiguous": leaf.layout == Layout(),
        "nonempty": 0 not in shape,
        "size": shape[pin.axis] if pin.axis < len(shape) else None,
    }[pin.feature]


def _around(recorded: set[Any], passed: set[Any], failed: set[Any]) -> list[Any]:
    """The widest range around the recorded values that ends on passed ones, short of a failure."""
    low, high, good = min(recorded), max(recorded), recorded | passed
    numbers = [value for value in failed if type(value) in (int, float)]
    below = max((value for value in numbers if value < low), default=None)
    above = min((value for value in numbers if value > high), default=None)
    return [
        None if below is None else min(value for value in good if value > below),
        None if above is None else max(value for value in good if value < above),
    ]
