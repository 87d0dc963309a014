"""Decides whether a recorded task is timed with its backward pass, and at which shapes."""

from collections import Counter
from dataclasses import replace

from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.objective import Mode
from flopsmith.protocol.recording import ExampleReport
from flopsmith.worker.capture.bench import Bench
from flopsmith.worker.capture.codegen import Signature
from flopsmith.worker.task import Shape


def ask_for_gradients(signature: Signature) -> None:
    """Of the arguments that needed them in the example, or else of all floats; and of weights."""
    spec = signature.spec
    floats = [t.name for t in spec.inputs if "float" in t.dtype and "." not in t.name]
    weights = dict(spec.module.weights.entries) if spec.module else {}
    arguments = [name for name in floats if name not in weights]
    learnable = [name for call in signature.calls for name in call.learnable]
    signature.spec = replace(spec, wrt=tuple(dict.fromkeys([*(spec.wrt or arguments), *learnable])))


class Training:
    """The signatures whose backward pass is timed.

    Those are the ones for which the example ran it, or under `--mode training` else all.
    """

    def __init__(self, signatures: list[Signature], asked: Mode | None) -> None:
        self._signatures, self._asked = signatures, asked
        ran = [s for s in signatures if any(call.ran_backward for call in s.calls)]
        self._wanted = {None: ran, "training": ran or signatures, "forward": []}[asked]
        for signature in self._wanted:
            if not signature.spec.wrt:
                ask_for_gradients(signature)

    @property
    def mode(self) -> Mode:
        """A signature loses its `wrt` if the original turns out to have no such gradients."""
        return "training" if any(s.spec.wrt for s in self._wanted) else "forward"

    def require_possible(self, name: str, why_not: str) -> None:
        if self._asked == "training" and self.mode == "forward":
            raise UsageError(
                f"{name} cannot be timed in training mode: {why_not}. It needs a result that "
                "autograd can differentiate, as of PyTorch code or of an `autograd.Function`."
            )

    def checks(self, shapes: list[Shape]) -> list[Shape]:
        """CHECK. A signature's first shape has no gradients, and in training its others have."""
        if self.mode == "forward":
            return shapes
        seen: list[Signature] = []
        marked = []
        for shape in shapes:
            signature = self._of(shape)
            is_trained = signature in seen and self._is_trained(signature)
            marked.append(shape if is_trained else _for_inference(shape))
            seen.append(signature)
        return [
            shape
            for shape in marked
            if shape | {"gradients": True} not in marked or "gradients" in shape
        ]

    def workloads(self, bench: Bench, report: ExampleReport) -> Bench:
        """Each timed shape, once for each way in which the example calls it."""
        if self.mode == "forward":
            return bench
        timed = Bench(ranges=bench.ranges)
        for shape, weight in zip(bench.shapes, bench.weights, strict=True):
            signature = self._of(shape)
            if not self._is_trained(signature):
                timed.add(_for_inference(shape), weight)
            elif not any(call.ran_backward for call in signature.calls):
                timed.add(shape, weight)
            else:
                own = [c for c in signature.calls if _sizes(c.shape) == _sizes(shape)]
                calls = own or signature.calls  # The user or flopsmith has chosen the sizes.
                counts = Counter(c.has_graph for c in calls for _ in report.sites_like(c))
                for has_graph, count in sorted(counts.items(), reverse=True):
                    share = max(round(weight * count / counts.total()), 1)
                    timed.add(shape if has_graph else _for_inference(shape), share)
        return timed

    def _is_trained(self, signature: Signature) -> bool:
        return signature in self._wanted and bool(signature.spec.wrt)

    def _of(self, shape: Shape) -> Signature:
        return next(s for s in self._signatures if s.name == shape.get("call", "make_inputs"))


def _for_inference(shape: Shape) -> Shape:
    """Unless it says itself whether it has gradients."""
    return shape | {"gradients": shape.get("gradients", False)}


def _sizes(shape: Shape) -> list[int]:
    return [value for value in shape.values() if type(value) is int]
