"""Makes each recorded call a check with its own sizes and data, or says why it is none."""

import itertools
from collections.abc import Iterable
from typing import Literal

from flopsmith.protocol.failures import Note
from flopsmith.protocol.recording import (
    NEW_VALUES,
    NOTHING_NEW,
    ExampleReport,
    RecordedCall,
    SkippedCall,
)
from flopsmith.worker.capture.codegen import Signature, layout_of
from flopsmith.worker.capture.example_data import ExampleData, least_sizes
from flopsmith.worker.capture.probing import Probe
from flopsmith.worker.capture.shape_search import ShapeSearch
from flopsmith.worker.task import Shape

_MOST_CALLS = 32
_FEWEST_CALLS = 8
"""So many are checked even if they seem to bring nothing new."""
# Seconds for one call at each shape that has been chosen. A verdict takes about twice as long.
_SECONDS_FOR_NOTHING_NEW = 1.5
_SECONDS_AT_OWN_SIZES = 6.0
_SECONDS_IN_ALL = 12.0
_SLOW_CALL_SECONDS = 1.5

STRAYS = "the original reads out of bounds at the example's shape"
_TOO_SLOW = "the checks would take too long"
_MOST_SIGNATURES = _MOST_REASONS = 8
_MOST_RANGES = 12
"""These three are for one note."""

_Call = RecordedCall | SkippedCall
Gap = Literal["calls_unchecked", "calls_partly_checked", "calls_untimed"]


class ExampleCalls:
    """Chooses EXAMPLE_CALLS within a budget of time, and holds their data."""

    def __init__(self, signatures: list[Signature], report: ExampleReport, example: str) -> None:
        self._signatures, self._example = signatures, example
        self.coverage = Coverage(example, report.count)
        self.unsearched: dict[Signature, str] = {}
        """The signatures that get no CHECK shape, and why."""
        self._tensors, self._spent = report.tensors, 0.0
        self.data: ExampleData = {
            self._name(call): [self._tensors[key] for _, key in call.data]
            for signature in signatures
            for call in signature.calls
        }
        self.checked: list[RecordedCall] = []

    def choose(self, probe: Probe, bench: list[Shape], may_stray: bool) -> list[Shape]:
        """With `may_stray`, calls at which the original reads out of bounds are kept too."""
        probe.needs_finite, chosen, unsearched = False, [], self.unsearched
        pairs = [(call, signature) for signature in self._signatures for call in signature.calls]
        # A signature's own call has other checks already, so it yields to the rest.
        pairs.sort(key=lambda pair: (pair[0].rank, pair[0] is pair[1].call))
        for call, signature in pairs:
            host = self._host(call, signature)
            shapes = self._why_not(call) or self._shapes(call, host, probe, may_stray)
            if isinstance(shapes, str):
                if call is signature.call and signature not in unsearched:
                    reason = f"it gets fresh data and not its own: {shapes}"
                    self.coverage.add("calls_partly_checked", call, reason)
                else:
                    self.coverage.add("calls_unchecked", call, shapes)
                continue
            chosen += shapes
            self.checked.append(call)
            is_timed = call is signature.call and signature.shapes[0] in bench
            reasons = self._caveats(call, signature.call, shapes[0], is_timed)
            if host in unsearched:
                reasons.append(f"it is tried at no other shape: {unsearched[host]}")
            if reasons:
                self.coverage.add("calls_partly_checked", call, ", and ".join(reasons))
        return chosen

    def _name(self, call: RecordedCall) -> str:
        number, line = call.sites[0]
        return f"{number} ({self._example}{f':{line}' if line else ''})"

    def _host(self, call: RecordedCall, signature: Signature) -> Signature:
        """The signature that makes the call's tensors. If all its data is kept, any like it can."""
        if signature in self.unsearched and all(self.data[self._name(call)]):
            layout = layout_of(call.spec)
            alike = (other for other in self._signatures if layout_of(other.spec) == layout)
            return next((other for other in alike if other not in self.unsearched), signature)
        return signature

    def _why_not(self, call: RecordedCall) -> str | None:
        is_full = len(self.checked) >= _MOST_CALLS
        if call.rank == NEW_VALUES:
            has_enough = (
                len(self.checked) >= _FEWEST_CALLS and self._spent > _SECONDS_FOR_NOTHING_NEW
            )
            if is_full or has_enough or self._spent > _SECONDS_AT_OWN_SIZES:
                return NOTHING_NEW
        if is_full:
            return f"at most {_MOST_CALLS} different calls are checked"
        return _TOO_SLOW if self._spent > _SECONDS_IN_ALL else None

    def _shapes(
        self, call: RecordedCall, host: Signature, probe: Probe, may_stray: bool
    ) -> list[Shape] | str:
        """The call's checks, or why it has none."""
        data = self.data[name := self._name(call)]
        shape = host.shape_of(call) | {"example_call": name}
        if same := call.behaviour.same_tensor:
            shape["same_tensor"] = same
        own = self._affordable(call, shape, probe)
        if own is None:
            self._spent += _SLOW_CALL_SECONDS
            return probe.last_error
        # Its floats may hide a fault, as a cache of zeros hides a stray store of zeros.
        fresh = own | {"fresh_floats": True}
        if not (probe.found(own).strays and not may_stray) and probe.works(fresh):
            # An output that already holds the result would count as one that must not change.
            for at in probe.found(fresh).changed - probe.found(own).changed:
                data[at] = kept if (kept := data[at]) and kept.is_pattern else None
        else:
            fresh = own
        self._spent += (seconds := probe.check_seconds(own))
        if probe.found(own).strays and not may_stray:
            return STRAYS
        if self._spent > _SECONDS_IN_ALL and self.checked:
            return _TOO_SLOW
        has_both = len({bool(kept and kept.is_pattern) for kept in data}) == 2
        others = [fresh] if has_both and fresh is not own and not probe.found(fresh).strays else []
        if host.spec.wrt:
            backward = [shape | {"gradients": True} for shape in (own, *others)]
            if all(probe.works(shape) and not probe.found(shape).strays for shape in backward):
                others = backward
            else:
                reason = f"its gradients are not compared: {probe.last_error}"
                self.coverage.add("calls_partly_checked", call, reason)
        self._spent += seconds * len(others)
        return [own, *others]

    def _affordable(self, call: RecordedCall, shape: Shape, probe: Probe) -> Shape | None:
        """`shape` itself, or else a smaller one that keeps the call's sentinels and padding."""
        seconds = probe.check_seconds(shape, call.seconds)
        if seconds < _SLOW_CALL_SECONDS and self._spent + seconds < _SECONDS_AT_OWN_SIZES:
            return shape if probe.works(shape) else None
        least = least_sizes(self.data[shape["example_call"]])
        floors = {a.name: max(a.least, least.get(shape[a.name], 0)) for a in call.spec.axes}
        return ShapeSearch(probe, floors).small(shape)

    def _caveats(
        self, call: RecordedCall, main: RecordedCall, checked: Shape, is_timed: bool
    ) -> list[str]:
        """What the check of `call` does not repeat. `main` is the one that its signature times."""
        reasons = list(call.behaviour.caveats)
        # That a timed call is too large for the interpreter, each verdict says itself.
        if not (is_timed or call.shape.items() <= checked.items()):
            reasons += ["it is too slow at its own sizes, so some of its rows and columns are used"]
        is_repeat = call is not main and call.shape == main.shape
        for name, key in call.data:
            if (kept := self._tensors[key]) is None:
                reasons.append(f"the values of `{name}` are too many to keep")
            elif kept.quantiles and is_repeat:
                reasons.append("its large float tensors keep only their range and special values")
        return list(dict.fromkeys(reasons))


class Coverage:
    """Which of an example's calls a task leaves out, or holds only in part, and why."""

    def __init__(self, example: str, count: int) -> None:
        """`count` is of all the calls that `example` made."""
        self._example, self._count = example, count
        self._gaps: dict[Gap, dict[tuple[str, str], list[_Call]]] = {}

    def add(self, gap: Gap, call: _Call, reason: str) -> None:
        self._gaps.setdefault(gap, {}).setdefault((call.function, reason), []).append(call)

    def notes(self) -> list[Note]:
        unchecked = self._gaps.get("calls_unchecked", {}).values()
        left_out = {number for calls in unchecked for call in calls for number, _ in call.sites}
        checked = set(range(1, self._count + 1)) - left_out
        # The others may be too scattered to list in full.
        which = f": {_counted('call', checked, 4 * _MOST_RANGES)}" * (len(left_out) > _MOST_RANGES)
        share = f"{len(checked)} of the {self._count} calls in {self._example}"
        heads: dict[Gap, str] = {
            "calls_unchecked": f"Checked {share}{which}. Not checked",
            "calls_partly_checked": "Checked in part",
            "calls_untimed": "Not timed",
        }
        found = (gap for gap in heads if gap in self._gaps)
        return [Note(gap, f"{heads[gap]}: {self._listed(gap)}.") for gap in found]

    def _listed(self, gap: Gap) -> str:
        groups = sorted(self._gaps[gap].items(), key=lambda pair: _first(*pair[1]))
        parts = [f"{_by_signature(calls)}, because {reason}" for (_, reason), calls in groups]
        if len(groups) > _MOST_REASONS:
            rest = [call for _, calls in groups[_MOST_REASONS:] for call in calls]
            functions = ", ".join(dict.fromkeys(f"`{call.function}`" for call in rest))
            more = f"for {len(groups) - _MOST_REASONS} more reasons"
            parts[_MOST_REASONS:] = [f"{_where(rest)} of {functions}, {more}"]
        return "; ".join(parts)


def _by_signature(calls: list[_Call]) -> str:
    alike: dict[str, list[_Call]] = {}
    for call in sorted(calls, key=_first):
        alike.setdefault(call.description, []).append(call)
    if len(alike) > _MOST_SIGNATURES:
        return f"{_where(calls)}, with {len(alike)} signatures such as `{next(iter(alike))}`"
    return ", and ".join(f"{_where(group)}, `{signature}`" for signature, group in alike.items())


def _first(*calls: _Call) -> int:
    return min(call.sites[0][0] for call in calls)


def _where(calls: list[_Call]) -> str:
    sites = [site for call in calls for site in call.sites]
    lines = _counted("line", (line for _, line in sites if line))
    return _counted("call", (number for number, _ in sites)) + f" ({lines})" * bool(lines)


def _counted(noun: str, numbers: Iterable[int], most: int = _MOST_RANGES) -> str:
    """Such as "calls 2, 5-9"."""
    ordered = sorted(set(numbers))
    by_run = itertools.groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in by_run]
    ranges = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:most]]
    rest = sum(map(len, runs[most:]))
    more = f" and {rest} more up to {ordered[-1]}" if rest else ""
    return f"{noun}{'s' * (len(ordered) > 1)} {', '.join(ranges)}{more}" if ordered else ""
