"""Decides whether steps with winners lie as close to the wide reference as the original's do.

The unit of a tensor's error is the original's own, pooled over the steps. Rounding also decides
near ties in a router, so what flipping all of those does to the original is allowed as well.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from flopsmith.protocol.failures import Refused
from flopsmith.protocol.step import Sketch, StepAccuracy, Trajectory
from flopsmith.worker.model.wide import wider_than
from flopsmith.worker.tensors import dtype_name

ALLOWED_RATIO = 2.0
_FEW_VALUES = 16
"""An error that lies in so few values varies enough by chance to double what is allowed."""
_LEAST_EPS = {"float32": 16.0, "float64": 16.0}
_LEAST_HALF_EPS = 0.3
"""The least unit, in eps of the tensor's size. Sums in fp32 differ more by their order."""
_FLIPPED_STEPS, _MOST_BY_A_FLIP = 2, 0.75
"""With a router, so many steps may be off, each by at most this share of the tensor."""
_WEAK_FROM = 0.25
_OTHER_INDICES = 0.05
"""The share of a result's indices that may differ, beyond twice as many as the original's do."""

_Entry = tuple[Sketch, Tensor]


@dataclass(frozen=True)
class Sketched:
    """A trajectory with its numbers."""

    trajectory: Trajectory
    numbers: Tensor

    @cached_property
    def steps(self) -> list[dict[str, list[_Entry]]]:
        """A name has an entry for each time that the step gave it, as a model called twice does."""
        sizes = [sketch.size for step in self.trajectory.steps for sketch in step]
        pieces, steps = iter(self.numbers.split(sizes)), []
        for step in self.trajectory.steps:
            steps.append(named := defaultdict[str, list[_Entry]](list))
            for sketch in step:
                named[sketch.name].append((sketch, next(pieces)))
        return [dict(step) for step in steps]

    def values(self, name: str, steps: Sequence[int]) -> Tensor:
        entries = (entry for at in steps for entry in self.steps[at].get(name, ()))
        return torch.cat([self.numbers[:0], *(numbers for _, numbers in entries)])

    def extremes(self, name: str, steps: Sequence[int]) -> int:
        return sum(sketch.extremes for at in steps for sketch, _ in self.steps[at].get(name, ()))


@dataclass(frozen=True)
class References:
    original: Sketched
    wide: Sketched | None
    """None if the app cannot run so. The original then stands in for it."""
    ties: Sketched | None

    def judge(self, mine: Sketched, peer: Sketched | None = None) -> StepAccuracy:
        """Raises `Refused`. With a `peer`, both ran as they are timed, and its error counts too."""
        steps = range(min(len(one.steps) for one in (mine, self.original, self._exact)))
        if peer:
            steps = steps[: min(self._steps_in_line(mine), self._steps_in_line(peer))]
        worst, names = ("", 0.0), self._require_same_tensors(mine, peer or self.original, steps)
        for name, is_float in names.items():
            if not is_float:
                self._require_same_integers(name, steps, mine)
            elif (ratio := self._ratio_but_for_flips(name, steps, mine, peer)) >= worst[1]:
                worst = name, ratio
        return StepAccuracy(*worst, self.dtype, len(names), len(steps))

    @property
    def dtype(self) -> str:
        precision = self.original.trajectory.precision
        return dtype_name(wider_than(getattr(torch, precision))) if self.wide else precision

    def weakness(self, other: Sketched) -> float | None:
        """The usual relative error of a run with no winner, if it is too large to measure by."""
        return usual if (usual := self._usual_error(other)) > _WEAK_FROM else None

    def _usual_error(self, other: Sketched) -> float:
        """Relative, and the median over the first step's results and gradients."""
        errors = []
        for name, entries in other.steps[0].items():
            if entries[0][0].is_float and not name.startswith("build()"):
                exact, own = (one.values(name, [0]) for one in (self._exact, other))
                if len(exact) == len(own) and (size := float(exact.norm())):
                    errors.append(float((own - exact).norm()) / size)
        return statistics.median(errors or [0])

    @cached_property
    def _originals_error(self) -> float:
        return self._usual_error(self.original)

    @property
    def _exact(self) -> Sketched:
        return self.wide or self.original

    def _steps_in_line(self, other: Sketched) -> int:
        """With no hooks it chooses its own tokens, and another one makes it another text."""
        original = self.original
        for at, step in enumerate(other.steps if original.trajectory.choices else ()):
            names = (name for name, entries in step.items() if not entries[0][0].is_float)
            if not all(torch.equal(other.values(n, [at]), original.values(n, [at])) for n in names):
                return at + (original.trajectory.model_calls == 1)
        return len(other.steps)

    @staticmethod
    def _require_same_tensors(mine: Sketched, other: Sketched, steps: range) -> dict[str, bool]:
        """Returns whether each is a float."""
        names = {}
        for at in steps:
            for name, entries in other.steps[at].items():
                found, wanted = (
                    [(sketch.layout, sketch.size) for sketch, _ in given]
                    for given in (mine.steps[at].get(name, []), entries)
                )
                if found != wanted:
                    own = ", ".join(layout for layout, _ in found) or "missing"
                    raise Refused(
                        "wrong_structure",
                        f"in step {at + 1}, {name} is {own}, but the original's is "
                        f"{', '.join(layout for layout, _ in wanted)}",
                    )
                names[name] = entries[0][0].is_float
        return names

    def _require_same_integers(self, name: str, steps: range, mine: Sketched) -> None:
        """Counters must be equal. An index that a near tie decides may differ."""
        wanted = self.original.values(name, steps)

        def differences(other: Sketched | None) -> int:
            values = other.values(name, steps[: len(other.steps)]) if other else wanted
            return int((values != wanted).sum()) if len(values) == len(wanted) else 0

        trajectory = self.original.trajectory
        allowed = 2 * max(differences(self.wide), differences(self.ties))
        if trajectory.choices or (trajectory.has_top_k and not name.startswith("build()")):
            allowed += math.ceil(_OTHER_INDICES * len(wanted))
        if (count := differences(mine)) > allowed:
            raise Refused(
                "mismatch",
                f"{name} differs from the original's in {count} of the {len(wanted)} integers "
                f"that were compared over {len(steps)} steps, where {allowed} may",
            )

    def _ratio_but_for_flips(
        self, name: str, steps: range, mine: Sketched, peer: Sketched | None
    ) -> float:
        """Among few tokens, a route that was no near tie still flips now and then."""

        def error_in(step: int) -> float:
            own, wanted = (one.values(name, [step]) for one in (mine, self.original))
            return float((own - wanted).norm() / wanted.norm().clamp(min=1e-30))

        self._require_as_finite(name, steps, mine)
        try:
            return self._ratio(name, steps, mine, peer)
        except Refused:
            if not self.ties or max(map(error_in, steps)) > _MOST_BY_A_FLIP:
                raise
            steadier = sorted(steps, key=error_in)[: max(len(steps) - _FLIPPED_STEPS, 1)]
            return self._ratio(name, steadier, mine, peer)

    def _ratio(
        self, name: str, steps: Sequence[int], mine: Sketched, peer: Sketched | None
    ) -> float:
        own, wanted = (one.values(name, steps) for one in (mine, self.original))
        exact = self._exact.values(name, steps)
        exact = exact if len(exact) == len(own) else wanted  # A router may have sized it.
        if len(exact) != len(own):
            return 0.0

        def gap(other: Sketched | None, to: Tensor) -> Tensor:
            values = other.values(name, steps) if other and len(other.steps) > max(steps) else to
            return (values - to).abs() if len(values) == len(to) else torch.zeros_like(to)

        usual = max((gap(self.original, exact), gap(peer, exact)), key=torch.linalg.vector_norm)
        usual = usual.hypot(gap(self.ties, wanted) / ALLOWED_RATIO)
        precision, size = self.original.trajectory.precision, float(exact.norm())
        eps = torch.finfo(getattr(torch, precision)).eps
        least = _LEAST_EPS.get(precision, _LEAST_HALF_EPS if self.wide else 4) * eps * size
        error, unit = float((own - exact).norm()), float(usual.norm())
        spread = _spread(usual if unit else exact)
        if spread < _FEW_VALUES and name.startswith("the gradient"):  # It may be small by luck.
            unit = max(unit, self._originals_error * size)
        is_close = error <= ALLOWED_RATIO * max(unit * (1 + _FEW_VALUES / spread), least)
        unit = max(unit, least)
        ratio = error / unit if unit else math.inf if error else 0.0
        if not is_close:
            raise Refused(
                "mismatch",
                f"{name} is {ratio:.3g} times as far from the {self.dtype} reference as the "
                f"original's: its relative error over {len(steps)} steps is "
                f"{error / (size or 1):.2g}, and the original's {unit / (size or 1):.2g}",
            )
        return ratio

    def _require_as_finite(self, name: str, steps: range, mine: Sketched) -> None:
        count, *known = (one.extremes(name, steps) for one in (mine, self.original, self._exact))
        if not 0.9 * min(known) <= count <= 1.1 * max(known):
            raise Refused(
                "mismatch",
                f"{name} has {count} elements that are NaN, infinite or huge over {len(steps)} "
                f"steps, and the original's has {known[0]}",
            )


def _spread(errors: Tensor) -> float:
    """Over how many values they are spread, counted so that n normal ones give n."""
    if not errors.any():
        return 1.0
    squares = (errors / errors.abs().max()).square()
    return min(len(errors), 3 * float(squares.sum() ** 2 / squares.square().sum()) - 2)
