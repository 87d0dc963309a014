"""Tasks in which a `topk` chooses the computation, as a router chooses experts.

Rounding decides between scores that nearly tie, so two right kernels may choose differently, and
then differ by far more than their rounding. So the reference returns its choices too. A kernel's
own must be right within rounding, and its other results are held to the reference at those choices.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from flopsmith.protocol.failures import Refused
from flopsmith.worker.runtime.compare import ALLOWED_UNITS
from flopsmith.worker.runtime.expected import Expected
from flopsmith.worker.tensors import Arguments, address, tensors_in

_CHANCE_ROWS = 30
"""So many more rows than the reference's may be decided by rounding, by chance alone."""
_LEAST_EPS = 2.0**-18
_USUAL_ROWS = 0.9

_Reference = Callable[..., Any]


class _Steering(TorchFunctionMode):
    """Has each `topk` give the indices in `forced`, by its number, and adds those that it lacks."""

    def __init__(self, forced: dict[int, Tensor]) -> None:
        super().__init__()
        self._forced = forced
        self.calls: list[tuple[Tensor, int]] = []
        """The scores of each, with the best the largest and along the last axis; and their axis."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk):
            return result
        named = dict(zip(("input", "k", "dim", "largest"), args, strict=False)) | (kwargs or {})
        scores, axis = named["input"], named.get("dim", -1)
        indices = self._forced.setdefault(len(self.calls), result[1])
        signed = scores.detach() if named.get("largest", True) else -scores.detach()
        self.calls.append((signed.movedim(axis, -1), axis))
        return type(result)((scores.gather(axis, indices), indices))


def expected_with_choices(
    reference: _Reference,
    arguments: Arguments,
    expect: Callable[[_Reference], Expected],
    given: dict[int, Tensor] | None = None,
) -> Expected:
    """`expect` runs a reference as written, and then in float64, with the same choices."""
    forced, runs = dict(given or {}), list[_Steering]()

    def steered(*inputs: Any) -> Any:
        runs.append(steering := _Steering(forced))
        with steering:
            return reference(*inputs)

    expected = expect(steered)
    numbers = {address(indices): number for number, indices in forced.items() if indices.numel()}
    results = [standard.reference for standard in expected.standards]
    places = {numbers[address(t)]: at for at, t in enumerate(results) if address(t) in numbers}
    own = runs[0].calls
    wide = (run.calls for run in reversed(runs) if len(run.calls) == len(own))
    exact = next((calls for calls in wide if calls and calls[0][0].dtype == torch.float64), own)
    floats = [t.dtype for t in tensors_in(arguments) if t.is_floating_point() and t.itemsize > 1]
    eps = max([_LEAST_EPS, *(torch.finfo(dtype).eps for dtype in floats)])

    def require_right(chosen: dict[int, Tensor]) -> None:
        for number, indices in chosen.items():
            (scores, axis), (best, _) = own[number], exact[number]
            _require_near_ties(indices.movedim(axis, -1), scores, best, eps, places[number])

    if given is not None:  # Later scores depend on earlier choices, so this is the run to judge by.
        require_right(given)
        return expected
    latest = [(dict(forced), expected)]

    def settle(theirs: list[Tensor]) -> Expected:
        chosen = {}
        for number, at in places.items():
            mine = forced[number]
            if at >= len(theirs) or (theirs[at].dtype, theirs[at].numel()) != (
                mine.dtype,
                mine.numel(),
            ):
                return expected
            chosen[number] = theirs[at].to(mine.device, copy=True).view(mine.shape)
            _require_a_choice(
                chosen[number].movedim(own[number][1], -1), own[number][0].shape[-1], at
            )
        for known, found in latest:
            if all(torch.equal(chosen[number], known[number]) for number in chosen):
                return found
        latest[1:] = [(chosen, expected_with_choices(reference, arguments, expect, chosen))]
        return latest[1][1]

    return replace(expected, settle=settle)


def _require_a_choice(indices: Tensor, count: int, output: int) -> None:
    is_inside = bool(((indices >= 0) & (indices < count)).all())
    if not (is_inside and bool(indices.sort().values.diff().all())):
        raise Refused(
            "mismatch", f"each row of output {output} must have different indices below {count}"
        )


def _require_near_ties(
    indices: Tensor, scores: Tensor, exact: Tensor, eps: float, output: int
) -> None:
    """Each index may be for a score that is as good, within rounding, as the best at its rank."""
    scores, exact, k = scores.double(), exact.double(), indices.shape[-1]

    def largest(values: Tensor) -> Tensor:
        return values.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True)

    best = exact.topk(k).values
    errors, sizes = largest(scores - exact), largest(best)
    # A few roundings may make all of a row's error, so in some rows the reference is only lucky.
    usual = float((errors / sizes).nan_to_num(0, 0, 0).quantile(_USUAL_ROWS))
    unit = torch.maximum(errors, max(eps, usual) * sizes)
    wrong = ((exact.gather(-1, indices) - best).abs() > ALLOWED_UNITS * unit).any(-1).reshape(-1)
    if count := int(wrong.sum()):
        row = int(wrong.byte().argmax())
        mine, right = (t.reshape(-1, k)[row].tolist() for t in (indices, exact.topk(k).indices))
        raise Refused(
            "mismatch",
            f"output {output} must be the indices of the {k} best scores, the best first, and "
            f"is not in {count} of {len(wrong)} rows. Row {row} is {mine}, not {right}",
        )
    # One row cannot show a kernel that takes the worse of two close scores as a rule.
    theirs, references = (
        int((exact.gather(-1, chosen).amin(-1) < best[..., -1]).sum())
        for chosen in (indices, scores.topk(k).indices)
    )
    if theirs > ALLOWED_UNITS * references + _CHANCE_ROWS:
        raise Refused(
            "mismatch",
            f"output {output} has other indices than the {k} best in {theirs} of {len(wrong)} "
            f"rows, and rounding explains about {references}",
        )
