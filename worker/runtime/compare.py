"""Decides whether outputs are right. The tolerance comes from the reference's own error."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flopsmith.protocol.failures import Refused
from flopsmith.worker.runtime.rounding import Rounding
from flopsmith.worker.tensors import describe, dtype_name, is_finite

ALLOWED_UNITS = 3.0
_L2_SHARE = 0.3
_WIDE_FLOAT_FACTOR = 4.0
_TF32_EPS = 2.0**-10
_CHUNK = 2**24
_FEW_ELEMENTS = 64
_MASK_AT_MOST = -9e3
"""The mildest mask value in use is -1e4, which is often added to a score."""
_MASK_GAP = 100
_CLOSE = 0.03
"""Of the output's norms. Rounding may explain a smaller error."""


class Inexact(Refused):
    """Finite values that are too far off."""


@dataclass(frozen=True)
class Tolerance:
    atol: float
    rtol: float


@dataclass(frozen=True)
class Error:
    """In units."""

    max_units: float = 0.0
    l2_units: float = 0.0

    def worst(self, other: "Error") -> "Error":
        return Error(max(self.max_units, other.max_units), max(self.l2_units, other.l2_units))


@dataclass(frozen=True)
class Standard:
    """What one output is held to."""

    reference: Tensor
    exact: Tensor | None
    """The reference's result in float64, where it can be had."""
    tolerance: Tolerance | None
    tf32: bool
    least_eps: float = 0.0
    rounding: Rounding | None = None
    """For fp8, and for integers that come from floats."""
    computed_in: torch.dtype | None = None
    """For Python floats, which are all doubles whatever made them."""
    nearby_error: tuple[float, float] = (0.0, 0.0)
    """The largest max and L2 norms that the reference's own error had on nearly these inputs."""

    @property
    def is_small(self) -> bool:
        """A few elements can all be near zero by chance, and their norm is then no scale."""
        return self.reference.numel() <= _FEW_ELEMENTS

    def holding(self, reference: Tensor, exact: Tensor | None) -> "Standard":
        """For a sample or a pool of such outputs, which no one call gives."""
        rounding = self.rounding and Rounding(self.rounding.mode)
        return replace(
            self, reference=reference, exact=exact, rounding=rounding, nearby_error=(0, 0)
        )

    def knowing(self, nearby: "Standard") -> "Standard":
        other = nearby.reference
        if not (other.is_floating_point() and is_finite(other)) or masked_places(other) is not None:
            return self
        seen, known = nearby._norms(other, "")["reference"], self.nearby_error
        return replace(self, nearby_error=(max(seen[0], known[0]), max(seen[1], known[1])))

    def judge(self, got: Tensor, name: str) -> Error:
        """Raises `Refused` unless `got` meets the standard."""
        want = self.reference
        if got.shape != want.shape or got.dtype != want.dtype:
            found, wanted = (f"{dtype_name(t.dtype)}{list(t.shape)}" for t in (got, want))
            raise Refused("mismatch", f"{name} is {found}, but the reference's is {wanted}")
        if not want.is_floating_point():
            self._require_integers(got, name)
            return Error()
        if self.exact is None and self.tolerance:
            self._require_close(got, name, self.tolerance)
            return Error()
        if not self.is_small and (masked := masked_places(want)) is not None:
            # Or their size would excuse any error in the other values.
            one, other = (self._only(at).judge(got.where(at, 0), name) for at in (masked, ~masked))
            return one.worst(other)
        norms = self._norms(got, name)
        max_unit, l2_unit = self._units(norms)
        error = Error(_over(norms["got"][0], max_unit), _over(norms["got"][1], l2_unit))
        if max(error.max_units, error.l2_units) > ALLOWED_UNITS:
            message = self._explain(got, name, error, max_unit)
            raise Inexact("mismatch", message + _closeness(norms, l2_unit))
        if self.rounding and self.rounding.is_biased(got, want):
            problem = "is rounded in another direction than the reference's"
            self._require_none(got.float() != want.float(), got, name, problem)
        return error

    def largest_gap(self) -> float:
        """How far a right element can lie from the reference's."""
        if not self.reference.is_floating_point():
            return 1.0 if self.rounding else 0.0
        norms = self._norms(self.reference, "")
        if self.exact is None and self.tolerance:
            return self.tolerance.atol + self.tolerance.rtol * norms["size"][0]
        return (ALLOWED_UNITS + 1) * self._units(norms)[0]

    def _require_integers(self, got: Tensor, name: str) -> None:
        wrong, problem = got != self.reference, "must match exactly, but differs"
        if self.rounding and bool(wrong.any()):
            wrong = self.rounding.unexplained(got, self.reference, self.exact)
            problem = "may be one step off only where its float is close to a step, but differs"
        self._require_none(wrong, got, name, problem)

    def _only(self, places: Tensor) -> "Standard":
        exact = None if self.exact is None else self.exact.where(places, 0)
        return replace(self, reference=self.reference.where(places, 0), exact=exact)

    def _chunks(self, got: Tensor) -> Iterator[list[Tensor]]:
        exact = self.reference if self.exact is None else self.exact
        pieces = (tensor.reshape(-1).split(_CHUNK) for tensor in (got, self.reference, exact))
        for chunk in zip(*pieces, strict=True):
            yield [piece.double() for piece in chunk]

    def _norms(self, got: Tensor, name: str) -> dict[str, tuple[float, float]]:
        """The max and L2 norms of the kernel's error, the reference's error and the output."""
        norms = dict.fromkeys(("got", "reference", "size"), (0.0, 0.0))
        for mine, reference, exact in self._chunks(got):
            if not mine.numel():
                continue
            if not bool(torch.isfinite(mine + reference + exact).all()):
                self._require_same_non_finite(got, mine, reference, name)
                finite = reference.isfinite()
                exact = torch.where(exact.isfinite(), exact, reference)
                mine, reference, exact = (t.where(finite, 0.0) for t in (mine, reference, exact))
            parts = {"got": mine - exact, "reference": reference - exact, "size": exact}
            for key, values in parts.items():
                largest, length = (torch.linalg.vector_norm(values, n) for n in (math.inf, 2))
                norms[key] = max(norms[key][0], float(largest)), math.hypot(norms[key][1], length)
        return norms

    def _units(self, norms: dict[str, tuple[float, float]]) -> tuple[float, float]:
        dtype = self.computed_in or self.reference.dtype
        eps = _TF32_EPS if self.tf32 and dtype == torch.float32 else torch.finfo(dtype).eps
        eps *= _WIDE_FLOAT_FACTOR if dtype.itemsize >= 4 else 1.0
        eps = max(eps, self.least_eps if dtype == torch.float32 else 0.0)
        (own_max, own_l2), (size_max, size_l2) = norms["reference"], norms["size"]
        own_max, own_l2 = max(own_max, self.nearby_error[0]), max(own_l2, self.nearby_error[1])
        return max(own_max, eps * size_max), max(own_l2, _L2_SHARE * eps * size_l2)

    def _require_same_non_finite(
        self, got: Tensor, mine: Tensor, reference: Tensor, name: str
    ) -> None:
        if bool(_non_finite_differ(mine, reference).any()):
            wrong = _non_finite_differ(got.float(), self.reference.float())
            hint = " Outputs start as NaN, so an element that is never written stays one."
            problem = "has NaN or infinity where the reference does not, or the reverse,"
            self._require_none(wrong, got, name, problem, hint)

    def _require_close(self, got: Tensor, name: str, tolerance: Tolerance) -> None:
        close = [
            torch.isclose(mine, reference, tolerance.rtol, tolerance.atol, equal_nan=True)
            for mine, reference, _ in self._chunks(got)
        ]
        problem = f"is outside the task's atol={tolerance.atol:g}, rtol={tolerance.rtol:g}"
        self._require_none(~torch.cat(close).view(got.shape), got, name, problem)

    def _require_none(
        self, wrong: Tensor, got: Tensor, name: str, problem: str, hint: str = ""
    ) -> None:
        if count := int(wrong.count_nonzero()):
            raise Refused(
                "mismatch",
                f"{name} {problem} in {count} of {wrong.numel()} elements. "
                f"The first: {self._example(got, wrong.reshape(-1).byte())}.{hint}",
            )

    def _explain(self, got: Tensor, name: str, error: Error, unit: float) -> str:
        gaps = torch.cat([(a - b).abs().nan_to_num(0.0).float() for a, _, b in self._chunks(got)])
        count = int((gaps > ALLOWED_UNITS * unit).count_nonzero())
        spread = (
            f"{count} of {got.numel()} elements are too far off" if count else "It is spread out"
        )
        return (
            f"{name} differs from the reference: its error is {error.max_units:.3g} units in max "
            f"norm and {error.l2_units:.3g} in L2 norm, where {ALLOWED_UNITS:g} are allowed. "
            f"{spread}. The worst: {self._example(got, gaps)}."
        )

    def _example(self, got: Tensor, badness: Tensor) -> str:
        index = [int(at) for at in torch.unravel_index(badness.argmax(), got.shape or (1,))]
        mine, want = (t.reshape(got.shape or (1,))[tuple(index)] for t in (got, self.reference))
        return f"{index} is {describe(mine.item())}, not {describe(want.item())}"


def _closeness(norms: dict[str, tuple[float, float]], l2_unit: float) -> str:
    (error_max, error_l2), (size_max, size_l2) = norms["got"], norms["size"]
    if not (error_max < _CLOSE * size_max and error_l2 < _CLOSE * size_l2):
        return ""
    return (
        f" It is close: its relative L2 error is {error_l2 / size_l2:.1e}, and "
        f"{ALLOWED_UNITS * l2_unit / size_l2:.1e} is allowed."
    )


def near(got: list[Tensor], want: list[Tensor], gaps: list[float]) -> bool:
    if [(one.shape, one.dtype) for one in got] != [(one.shape, one.dtype) for one in want]:
        return False
    triples = zip(got, want, gaps, strict=True)
    return all(torch.allclose(a.double(), b.double(), 0, gap, True) for a, b, gap in triples)


def masked_places(tensor: Tensor) -> Tensor | None:
    """Where it has the large negative numbers, such as -1e9, that stand for minus infinity.

    None unless there are some, and they dwarf all the other values.
    """
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        return None
    masked = (tensor <= _MASK_AT_MOST) & tensor.isfinite()
    if not masked.any():
        return None
    others = float(tensor.masked_fill(masked, 0).nan_to_num(0, 0, 0).abs().max())
    return masked if 0 < _MASK_GAP * others <= -float(tensor[masked].max()) else None


def _non_finite_differ(first: Tensor, second: Tensor) -> Tensor:
    same = (first == second) | (first.isnan() & second.isnan())
    return ~same & ~(first.isfinite() & second.isfinite())


def _over(error: float, unit: float) -> float:
    if unit == 0.0:
        return math.inf if error else 0.0
    return error / unit
