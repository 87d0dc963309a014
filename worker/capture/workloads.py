"""Chooses which of an example's calls are timed, and how much each counts."""

from collections import Counter
from collections.abc import Callable, Hashable

from flopsmith.protocol.failures import Note
from flopsmith.protocol.recording import ExampleReport, RecordedCall
from flopsmith.protocol.referee import shape_text
from flopsmith.worker.capture.bench import Bench
from flopsmith.worker.capture.codegen import Signature, layout_of
from flopsmith.worker.capture.example_calls import ExampleCalls
from flopsmith.worker.capture.growth import Growth
from flopsmith.worker.task import Shape

_MOST_TIMED = 8
_MOST_GROWN = 4


class Workloads:
    """The example's calls as workloads. Those that differ only in their values are one."""

    def __init__(self, checked_at: dict[Signature, Shape], report: ExampleReport) -> None:
        """`checked_at` has a small shape for each signature that can be judged."""
        self._checked_at = checked_at
        with_work = [s for s in checked_at if not s.call.behaviour.is_empty] or list(checked_at)
        largest: dict[Hashable, Signature] = {}
        for signature in sorted(with_work, key=lambda signature: -signature.call.elements):
            largest.setdefault(_workload(signature.call), signature)
        self.signatures = list(largest.values())
        """The largest first."""
        calls = [call for signature in checked_at for call in signature.calls]
        self._counts = Counter(_workload(call) for call in calls for _ in report.sites_like(call))

    def own_shapes(self) -> list[Shape]:
        """For `--shape` to change: one of each layout."""
        by_layout = {layout_of(s.spec): s for s in reversed(self.signatures)}
        return [s.shapes[0] for s in self.signatures if s in by_layout.values()]

    def choose(
        self, examples: ExampleCalls, works: Callable[[Signature, RecordedCall], bool]
    ) -> Bench:
        """Each signature's largest call, and then the most frequent. Reports the others."""
        chosen = {_workload(s.call): s.shapes[0] for s in self.signatures[:_MOST_TIMED]}
        reasons: dict[Hashable, str] = {}
        others = [
            (call, signature)
            for signature in self._checked_at
            for call in signature.calls
            if call in examples.checked and not call.behaviour.is_empty
            if call.behaviour.launches == signature.call.behaviour.launches
        ]
        others.sort(key=lambda pair: (-self._counts[_workload(pair[0])], pair[0].elements))
        for call, signature in others:
            if (key := _workload(call)) in chosen or key in reasons or len(chosen) >= _MOST_TIMED:
                continue
            if works(signature, call):
                chosen[key] = signature.shape_of(call)
            else:
                reasons[key] = "the original fails there on fresh data"
        limit = f"at most {_MOST_TIMED} shapes are timed (--shape chooses others)"
        for call in examples.checked:
            if not (call.behaviour.is_empty or _workload(call) in chosen):
                is_eligible = any(call is other for other, _ in others)
                usual = limit if is_eligible else "it launches no kernel, or gets no fresh data"
                examples.coverage.add("calls_untimed", call, reasons.get(_workload(call), usual))
        return Bench(list(chosen.values()), [self._counts[key] for key in chosen])

    def grow(self, bench: Bench, growth: Growth) -> list[Note]:
        """Adds a large shape for each function whose calls are all too small to time."""
        grown: list[Shape] = []
        has_large: set[str] = set()
        own = dict(zip(map(repr, bench.shapes), bench.weights, strict=True))
        for signature in [s for s in self.signatures if s.shapes[0] in self.own_shapes()]:
            if signature.spec.function in has_large or len(grown) >= _MOST_GROWN:
                continue
            if not growth.is_too_small(signature.shapes[0]):
                has_large.add(signature.spec.function)
            elif signature.lacks_an_axis_of(self.signatures):  # Its batch is 1, and stays so.
                continue
            elif shape := growth.grown(signature, self._checked_at[signature]):
                # It counts as much as the small calls that it stands beside.
                weight = sum(own.get(key, 0) for key in set(map(repr, signature.shapes)))
                bench.add(shape, max(weight, 1))
                grown.append(shape)
        text = (
            "The example's calls are too small to time, so they are also timed with a batch that "
            f"fills the card: {'; '.join(map(shape_text, grown))}. --shape chooses other sizes."
        )
        return [Note("larger_bench", text)] * bool(grown)


def _workload(call: RecordedCall) -> Hashable:
    sizes = (value for value in call.shape.values() if type(value) is int)
    return layout_of(call.spec), *sizes
