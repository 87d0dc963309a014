"""Checks the patched file, which the judge never saw, against the user's own."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, reduce
from types import ModuleType
from typing import Any

import torch

from flopsmith.protocol.codec import Message
from flopsmith.worker.export.autograd import in_mode, requiring_grad
from flopsmith.worker.export.carried.cases import (
    Case,
    NoGradient,
    Recorded,
    Version,
    WrongNumbers,
    inference,
    learnable,
)
from flopsmith.worker.export.globals import global_leaves
from flopsmith.worker.export.stage import Stage
from flopsmith.worker.export.verify import finding
from flopsmith.worker.runtime.calls import Caller
from flopsmith.worker.tensors import Arguments
from flopsmith.worker.triton_api.launches import intercepted

_MOST_SINGLES = 12
"""How many of a call's tensors are each tried as the only one that needs a gradient."""
_TRAINING_STEP = 1.25

Check = tuple[str, Callable[[], object]]


def rehearse(
    stage: Stage, start: str, winner: str, patched: str, gradients: dict[str, str], serves: bool
) -> list[Message]:
    """One finding for each check that was made, up to the first that the patch fails.

    `gradients` says, by function, whose the patch means them to be: "original", "winner" or
    "none". `serves` is false if the patch adds the winner beside the judged functions.
    """
    files = _Files(stage, start, winner, patched)
    findings = []
    for function, cases in stage.ordinary_cases().items():
        for case in cases:
            findings.append(files.values_finding(case))
            if findings[-1]["problem"] and not findings[-1]["is_the_winners"]:
                return findings
        is_right = not any(found["problem"] for found in findings)
        launches = [("winner", partial(files.same_launches, case)) for case in cases]
        others = files.gradient_checks(cases, gradients.get(function, "original"))
        for name, check in (*(launches if serves and is_right else ()), *others):
            with suppress(_NothingToCheck):
                findings.append(finding(name, check))
                if findings[-1]["problem"]:
                    return findings
    return findings


class _NothingToCheck(BaseException):
    """A check could not tell: the original has no such gradient, or not the same one twice."""


class _File:
    def __init__(self, load: Callable[[], ModuleType]) -> None:
        with torch.enable_grad():
            self.module = load()
            self.leaves_gradients_on = torch.is_grad_enabled()
        self.caller, self.leaves = Caller(self.module), global_leaves(self.module)


class _Files:
    def __init__(self, stage: Stage, start: str, winner: str, patched: str) -> None:
        self._stage = stage
        self._original = _File(lambda: stage.load_beside("start", start))
        self._winner = _File(lambda: stage.load_beside("winner", winner))
        self._patched = _File(lambda: stage.load("patched", patched, as_the_users=True))
        self._is_pytorch = bool(getattr(stage.task, "LIBRARY_CALLS", False))
        self._globals = [path for path in self._original.leaves if path in self._patched.leaves]
        # A copy of a trainable global, made on import, must show up as stale.
        with torch.no_grad():
            for path in self._globals:
                if (tensor := self._original.leaves[path]).requires_grad:
                    self._patched.leaves[path].copy_(tensor.mul_(_TRAINING_STEP))
                    self._winner.leaves.get(path, tensor).copy_(tensor)

    def values_finding(self, case: Case) -> Message:
        found = finding("values", partial(self._values, case, self._patched))
        # Triton code may leave outputs unwritten, which only the judge can allow for.
        is_certain = found.get("is_wrong") and case.has_pytorch_reference
        if not found["problem"] or is_certain:
            return found | {"is_the_winners": False}
        winners = finding("values", partial(self._values, case, self._winner))
        return found | {"is_the_winners": bool(winners["problem"])}

    def _values(self, case: Case, file: _File) -> None:
        task = self._stage.task
        caller = case.caller(task.reference) if callable(task.reference) else self._original.caller
        version = case.surrounded(partial(inference, file.caller))
        case.require(version, partial(inference, caller), case.has_pytorch_reference)

    def same_launches(self, case: Case, with_gradients: bool = False) -> None:
        """The patch would be right, and of no use, if it ran the original."""

        def launches(caller: Caller) -> int:
            call = (lambda given: caller(*given)) if with_gradients else partial(inference, caller)
            return self._launches(case.surrounded(call), case.arguments())

        got, want = launches(self._patched.caller), launches(self._winner.caller)
        assert got == want, f"`{case.function}` launches {got} kernels, and the winner {want}"
        if launches(self._original.caller) == want:
            raise _NothingToCheck

    def gradient_checks(self, cases: list[Case], whose: str) -> Iterator[Check]:
        if whose == "none":
            return
        kinds: set[str] = set()
        for case in cases:
            with self._stage.surroundings():
                names = learnable(self._original.caller, case.arguments())
            yield "gradients", partial(self._gradients, case, names, self._globals)
            if whose == "winner" and case.how.get("wrt"):
                yield "gradients", partial(self._gradients, case, case.how["wrt"], [])
                yield "winner", partial(self.same_launches, case, with_gradients=True)
            if (kind := repr([case.names, names])) not in kinds:
                kinds.add(kind)
                judged = {name for known in cases for name in known.how.get("wrt") or []}
                yield from self._once_for_a_kind(case, names, [n for n in names if n in judged])

    def _once_for_a_kind(self, case: Case, names: list[str], judged: list[str]) -> Iterator[Check]:
        singles = [*(([name], []) for name in names), *(([], [path]) for path in self._globals)]
        # The arguments come first, and the last weights and globals are furthest from them.
        del singles[_MOST_SINGLES // 2 : -_MOST_SINGLES // 2]
        for wrt, paths in singles:
            yield "gradients", partial(self._gradients, case, wrt, paths)
        yield "gradients", partial(self._starts_trainable, case)
        yield "gradients", partial(self._stays_in_the_graph, case)
        wrt = judged or names
        if self._is_pytorch:  # It takes any upstream gradient.
            yield "gradients", partial(self._gradients, case, wrt, [], _with_strided_upstream)
        if "init" in case.how:
            other_mode = partial(in_mode, not case.how.get("training"))
            yield "gradients", partial(self._gradients, case, wrt, [], other_mode)
        yield "double_backward", partial(self._second_derivatives, case, wrt)

    def _gradients(
        self, case: Case, wrt: list[str], paths: list[str], alter: Version = lambda given: given
    ) -> None:
        """Only the arguments and weights `wrt`, and the globals at `paths`, need gradients."""

        def gradients(file: _File, arguments: Arguments) -> list[torch.Tensor]:
            leaves = [file.leaves[path] for path in paths]
            with requiring_grad(list(file.leaves.values()), False), requiring_grad(leaves):
                return Recorded(file.caller, wrt, alter(arguments)).gradients(leaves)

        self._require(case, gradients, ", ".join(f"`{name}`" for name in (*wrt, *paths)))

    def _starts_trainable(self, case: Case) -> None:
        """The other checks turn gradients on, and bring their own weights."""

        def trainable(file: _File) -> list[str]:
            kind: Any = reduce(getattr, case.function.split("."), file.module)
            with self._stage.surroundings():
                model = kind(*case.how["init"]["args"], **case.how["init"]["kwargs"])
            return [name for name, weight in model.named_parameters() if weight.requires_grad]

        if self._original.leaves_gradients_on and not self._patched.leaves_gradients_on:
            raise WrongNumbers("importing it turns gradients off")
        files = (self._original, self._patched)
        before, after = (set(trainable(file) if "init" in case.how else ()) for file in files)
        if lost := before - after:
            raise WrongNumbers(f"`{case.function}` has no trainable `{min(lost)}` any more")
        raise _NothingToCheck  # By itself, this shows no gradient to be right.

    def _stays_in_the_graph(self, case: Case) -> None:
        """For tensors that need gradients, and that no search of the globals finds."""

        def is_recorded(file: _File) -> bool:
            with self._stage.surroundings():
                return bool(Recorded(file.caller, [], case.arguments()).outputs)

        was_recorded = False
        with suppress(Exception):
            was_recorded = is_recorded(self._original)
        if not was_recorded:
            raise _NothingToCheck
        if not is_recorded(self._patched):
            raise WrongNumbers("its result has no gradient with respect to the file's own tensors")

    def _second_derivatives(self, case: Case, wrt: list[str]) -> None:
        """They are the original's, or asking for them raises."""

        def second(file: _File, arguments: Arguments) -> list[torch.Tensor]:
            return Recorded(file.caller, wrt, arguments).second_derivatives()

        try:
            with self._stage.surroundings():
                call = Recorded(self._original.caller, wrt, case.arguments())
                is_by_kernels = self._launches(lambda _: call.gradients(), ())
        except Exception:
            raise _NothingToCheck from None
        if is_by_kernels:  # Autograd cannot see into the original's backward either.
            raise _NothingToCheck
        with suppress(RuntimeError):
            self._require(case, second, "the gradients")

    def _require(self, case: Case, run: Callable[[_File, Arguments], Any], subject: str) -> None:
        reference = partial(run, self._original)
        try:
            case.require(case.surrounded(partial(run, self._patched)), reference, self._is_pytorch)
        except Exception as error:
            try:
                case.require(case.surrounded(reference), reference, self._is_pytorch)
            except Exception:
                raise _NothingToCheck from None
            if isinstance(error, WrongNumbers | NoGradient):
                raise WrongNumbers(f"differentiating {subject}: {error}") from None
            raise

    def _launches(self, version: Version, arguments: Arguments) -> int:
        """Without an autotuner's trials."""
        count = 0

        def launch(start: Callable[[], Any]) -> Any:
            nonlocal count
            count += 1
            return start()

        def trial(benchmark: Callable[[], Any]) -> Any:
            nonlocal count
            before, times = count, benchmark()
            count = before
            return times

        with intercepted(self._stage.device == "cuda", launch, trial):
            version(arguments)
        return count


def _with_strided_upstream(arguments: Arguments) -> Arguments:
    *values, how = arguments
    return (*values, how | {"strided_upstream": True})
