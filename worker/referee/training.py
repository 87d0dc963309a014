"""The referee's side of training: upstream gradients, and other ways to run a backward pass."""

import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from torch import Tensor

from flopsmith.worker.referee.checked_call import CheckedCall, fresh_inputs
from flopsmith.worker.referee.inputs import Case
from flopsmith.worker.referee.oracle import OriginalFailed, expect
from flopsmith.worker.runtime.backward import with_options
from flopsmith.worker.task import Shape, Task, is_rare
from flopsmith.worker.tensors import Arguments
from flopsmith.worker.training import forward_only, layouts_of, needs_gradients, with_upstream

_MOST_SIGNATURES = 3
_MOST_LEAVES = 4
"""That are tried alone, and left out. Each verdict chooses anew."""
_QUICK_SECONDS = 0.2
_random = secrets.SystemRandom()

_Change = Callable[[Arguments], Arguments]


def with_random_upstream(task: Task) -> Task:
    """The task, with upstream gradients among the inputs that it draws.

    One forward pass of the original at each shape shows their layouts. Without values that is
    left to whoever makes the call, since the referee cannot run Triton code.
    """
    known: dict[str, list[Tensor | None]] = {}

    def finish(arguments: Arguments, shape: Shape, seed: int) -> Arguments:
        if not needs_gradients(arguments) or arguments[-1].get("strided_upstream"):
            return arguments
        if (key := repr(shape)) not in known:
            with suppress(OriginalFailed):  # The call itself will say why.
                found = expect(task, forward_only(arguments), own_error=False)
                outputs = found.standards[: len(found.standards) - len(found.mutated)]
                known[key] = layouts_of([output.reference for output in outputs])
        return with_upstream(arguments, known[key], seed + 1) if key in known else arguments

    return replace(task, finish=finish)


def backward_calls(task: Task, device: str, seconds: Mapping[Case, float]) -> Iterator[CheckedCall]:
    """Calls as training loops make them. `seconds` has the shapes, with what a call took there."""
    by_signature: dict[object, list[Case]] = {}
    for case in sorted(seconds, key=seconds.__getitem__) if task.is_described else ():
        if case.shape.get("gradients") is True and not is_rare(case.shape):
            by_signature.setdefault(case.shape.get("call"), []).append(case)
    for cases in list(by_signature.values())[:_MOST_SIGNATURES]:
        small = [case for case in cases if case.kind != "BENCH"]
        quick = [case for case in small if seconds[case] < _QUICK_SECONDS] or small[:1]
        chosen = max(quick, key=lambda case: case.elements, default=None)
        for case in cases:
            if case is chosen:
                other = next((other for other in small if other is not case), case)
                changes = [*_reordered(task, device, [case, other]), *_partial(task, device, case)]
            else:  # A fast path may run only at round sizes.
                is_round = case.kind in ("aligned", "BENCH") and task.mode == "training"
                changes = [*_reordered(task, device, [case])] if is_round else []
            for phrase, change in changes:
                varied = replace(task, finish=partial(_changed, task, change))
                own = Case(case.shape, case.kind, results_only=True)
                call = CheckedCall(varied, device, own, fresh_inputs(varied, own, device))
                yield replace(call, circumstance=phrase, sampled=case.kind == "BENCH")


def _changed(
    task: Task, change: _Change, arguments: Arguments, shape: Shape, seed: int
) -> Arguments:
    return change(task.finish(arguments, shape, seed) if task.finish else arguments)


def _having(**options: object) -> _Change:
    return lambda arguments: with_options(arguments, **options)


def _reordered(task: Task, device: str, later: list[Case]) -> Iterator[tuple[str, _Change]]:
    def interleaved(arguments: Arguments) -> Arguments:
        calls = [fresh_inputs(task, case, device) for case in dict.fromkeys(later)]
        return with_options(arguments, interleaved=calls)

    yield "with further forward passes before the first backward pass", interleaved
    yield "with a second backward pass through a retained graph", _having(retained=True)


def _partial(task: Task, device: str, case: Case) -> Iterator[tuple[str, _Change]]:
    """Calls with fewer gradients, or with upstream gradients in another layout."""
    how = fresh_inputs(task, case, device)[-1]
    laid_out = partial(_having, dense_reference=True)
    yield "with a broadcast upstream gradient, as after `.sum()`", laid_out(broadcast_upstream=True)
    wrt = list(how.get("wrt") or ())
    for name in _random.sample(wrt, min(len(wrt), _MOST_LEAVES)) if len(wrt) > 1 else ():
        others = [leaf for leaf in wrt if leaf != name]
        yield f"when `{name}` needs no gradient", _having(wrt=others, frozen=[name])
        if len(wrt) > 2:
            yield f"when only `{name}` needs a gradient", _having(wrt=[name], frozen=others)
    if task.mode == "training":
        yield "when no input needs a gradient", _having(wrt=[], upstream=[])
        yield "with a strided upstream gradient", laid_out(strided_upstream=True)
    used = [at for at, gradient in enumerate(how.get("upstream", [])) if gradient is not None]
    for at in used[:_MOST_LEAVES] if len(used) > 1 else ():
        yield f"when the loss uses output {at} alone", _having(only_output=at)
