"""Makes each recorded call a check of its own: at its own sizes, with its own data."""

from flopsmith.protocol.recording import NEW_VALUES, NOTHING_NEW, ExampleReport, RecordedCall
from flopsmith.worker.capture.coverage import Coverage
from flopsmith.worker.capture.example_data import ExampleData, least_sizes
from flopsmith.worker.capture.probing import Probe
from flopsmith.worker.capture.recorded import Form, layout_of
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


class ExampleCalls:
    def __init__(
        self, forms: list[Form], report: ExampleReport, example: str, coverage: Coverage
    ) -> None:
        self._forms, self._example, self._coverage = forms, example, coverage
        self._tensors, self._spent = report.tensors, 0.0
        self.data: ExampleData = {
            self._name(call): [self._tensors[key] for _, key in call.data]
            for form in forms
            for call in form.calls
        }
        self.checked: list[RecordedCall] = []

    def choose(
        self, probe: Probe, unsearched: dict[Form, str], bench: list[Shape], may_stray: bool
    ) -> list[Shape]:
        """EXAMPLE_CALLS. `unsearched` has the forms with no CHECK shape, and why."""
        probe.needs_finite, chosen = False, []
        pairs = [(call, form) for form in self._forms for call in form.calls]
        # A form's own call has other checks already, so it yields to the rest.
        pairs.sort(key=lambda pair: (pair[0].rank, pair[0] is pair[1].call))
        for call, form in pairs:
            host = self._host(call, form, unsearched)
            shapes = self._why_not(call) or self._shapes(call, host, probe, may_stray)
            if isinstance(shapes, str):
                if call is form.call and form not in unsearched:
                    self._coverage.add(
                        "partly", call, f"it gets fresh data and not its own: {shapes}"
                    )
                else:
                    self._coverage.add("unchecked", call, shapes)
                continue
            chosen += shapes
            self.checked.append(call)
            is_timed = call is form.call and form.shapes[0] in bench
            reasons = self._caveats(call, form, shapes[0], is_timed)
            if host in unsearched:
                reasons.append(f"it is tried at no other shape: {unsearched[host]}")
            if reasons:
                self._coverage.add("partly", call, ", and ".join(reasons))
        return chosen

    def _name(self, call: RecordedCall) -> str:
        number, line = call.sites[0]
        return f"{number} ({self._example}{f':{line}' if line else ''})"

    def _host(self, call: RecordedCall, form: Form, unsearched: dict[Form, str]) -> Form:
        """The form that makes the call's tensors. If all its data is kept, any like it can."""
        if form in unsearched and all(self.data[self._name(call)]):
            layout = layout_of(call.spec)
            alike = (other for other in self._forms if layout_of(other.spec) == layout)
            return next((other for other in alike if other not in unsearched), form)
        return form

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
        self, call: RecordedCall, host: Form, probe: Probe, may_stray: bool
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
        if not (probe.strays(own) and not may_stray) and probe.works(fresh):
            # An output that already holds the result would count as one that must not change.
            for at in probe.changed_inputs(fresh) - probe.changed_inputs(own):
                data[at] = kept if (kept := data[at]) and kept.is_pattern else None
        else:
            fresh = own
        self._spent += (seconds := probe.check_seconds(own))
        if probe.strays(own) and not may_stray:
            return STRAYS
        if self._spent > _SECONDS_IN_ALL and self.checked:
            return _TOO_SLOW
        has_both = len({bool(kept and kept.is_pattern) for kept in data}) == 2
        others = [fresh] if has_both and fresh is not own and not probe.strays(fresh) else []
        if host.spec.wrt:
            backward = [shape | {"gradients": True} for shape in (own, *others)]
            if all(probe.works(shape) and not probe.strays(shape) for shape in backward):
                others = backward
            else:
                reason = f"its gradients are not compared: {probe.last_error}"
                self._coverage.add("partly", call, reason)
        self._spent += seconds * len(others)
        return [own, *others]

    def _affordable(self, call: RecordedCall, shape: Shape, probe: Probe) -> Shape | None:
        """`shape` itself, or else a smaller one that keeps the call's sentinels and padding."""
        seconds = probe.check_seconds(shape, call.seconds)
        if seconds < _SLOW_CALL_SECONDS and self._spent + seconds < _SECONDS_AT_OWN_SIZES:
            return shape if probe.works(shape) else None
        least = least_sizes(self.data[shape["example_call"]])
        floors = {a.name: max(a.least, least.get(shape[a.name], 0)) for a in call.spec.axes}
        return probe.finder(floors).small(shape)

    def _caveats(self, call: RecordedCall, form: Form, checked: Shape, is_timed: bool) -> list[str]:
        reasons = list(call.behaviour.caveats)
        # That a timed call is too large for the interpreter, each verdict says itself.
        if not (is_timed or call.shape.items() <= checked.items()):
            reasons.append(
                "it is too slow at its own sizes, so some of its rows and columns are used"
            )
        is_repeat = call is not form.call and call.shape == form.call.shape
        for name, key in call.data:
            if (kept := self._tensors[key]) is None:
                reasons.append(f"the values of `{name}` are too many to keep")
            elif kept.quantiles and is_repeat:
                reasons.append("its large float tensors keep only their range and special values")
        return list(dict.fromkeys(reasons))
