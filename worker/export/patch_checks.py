"""Checks the patched file, which the judge never saw, against the user's own."""

import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch

from flopsmith.protocol.export import CheckName, CheckPatch, CheckResult
from flopsmith.worker.export.autograd import global_leaves, in_mode, requiring_grad
from flopsmith.worker.export.outside_calls import conduct_of, outside_calls
from flopsmith.worker.export.runtime.task_calls import (
    AutogradCall,
    NoGradient,
    TaskCall,
    Version,
    WrongNumbers,
    inference,
)
from flopsmith.worker.export.workspace import Workspace
from flopsmith.worker.modules import summary
from flopsmith.worker.runtime.calls import Caller, learnable
from flopsmith.worker.tensors import Arguments
from flopsmith.worker.triton_api.hooks import intercepted

_MOST_SINGLES = 12
"""How many of a call's tensors are each tried as the only one that needs a gradient."""
_TRAINING_STEP = 1.25

_Check = tuple[CheckName, Callable[[], object]]


def check_patch(workspace: Workspace, job: CheckPatch) -> list[CheckResult]:
    """One result for each check that was made, up to the first that the patch fails."""
    results = []
    for result in _PatchChecks(workspace, job).results():
        results.append(result)
        if result.is_fault:
            break
    return results


def run_check(name: CheckName, check: Callable[[], object]) -> CheckResult:
    try:
        check()
    except Exception as error:
        problem = textwrap.shorten(summary(error), 300, placeholder="...")
        return CheckResult(name, problem, is_wrong=isinstance(error, WrongNumbers))
    return CheckResult(name)


class _NothingToCheck(BaseException):
    """A check could not tell: the original has no such gradient, or not the same one twice."""


class _LoadedFile:
    """The original, the winner or the patched file, imported."""

    def __init__(self, load: Callable[[], ModuleType]) -> None:
        with torch.enable_grad():
            self.module = load()
            self.leaves_gradients_on = torch.is_grad_enabled()
        self.caller, self.leaves = Caller(self.module), global_leaves(self.module)


class _PatchChecks:
    def __init__(self, workspace: Workspace, job: CheckPatch) -> None:
        self._workspace, self._job = workspace, job
        self._original = _LoadedFile(lambda: workspace.load_beside("start", job.start))
        self._winner = _LoadedFile(lambda: workspace.load_beside("winner", job.winner))
        self._patched = _LoadedFile(lambda: workspace.load("patched", job.patched))
        self._is_pytorch = workspace.original_is_pytorch
        self._globals = [path for path in self._original.leaves if path in self._patched.leaves]
        # A copy of a trainable global, made on import, must show up as stale.
        with torch.no_grad():
            for path in self._globals:
                if (tensor := self._original.leaves[path]).requires_grad:
                    self._patched.leaves[path].copy_(tensor.mul_(_TRAINING_STEP))
                    self._winner.leaves.get(path, tensor).copy_(tensor)

    def results(self) -> Iterator[CheckResult]:
        """Makes each check only when its result is asked for."""
        is_right = True
        for function, calls in self._workspace.ordinary_calls().items():
            for call in calls:
                yield (values := self._check_values(call))
                is_right &= not values.problem
            if self._job.runs_winner and is_right:
                yield from _run_all(("winner", partial(self._runs_winner, call)) for call in calls)
            if self._job.runs_winner and is_right:
                outside = outside_calls(self._job.domain.of(function), calls[0].arguments())
                yield from _run_all(("outside", partial(self._runs_original, *o)) for o in outside)
            if self._job.gradients.get(function) != "none":
                yield from _run_all(self._gradient_checks(calls))
        for call in self._workspace.example_calls() if self._job.with_example_calls else ():
            yield self._check_values(call)
            if call.wrt and self._job.gradients.get(call.function) != "none":
                yield from _run_all([("gradients", partial(self._gradients, call, call.wrt, []))])

    def _check_values(self, call: TaskCall) -> CheckResult:
        def values(file: _LoadedFile) -> None:
            reference = partial(inference, call.reference_or(self._original.caller))
            version = call.surrounded(partial(inference, file.caller))
            call.require(version, reference, call.has_pytorch_reference)

        result = run_check("values", partial(values, self._patched))
        # Triton code may leave outputs unwritten, which only the judge can allow for.
        if not result.problem or (result.is_wrong and call.has_pytorch_reference):
            return result
        of_winner = run_check("values", partial(values, self._winner))
        return replace(result, is_the_winners=bool(of_winner.problem))

    def _runs_winner(self, call: TaskCall, with_gradients: bool = False) -> None:
        """Compares launch counts. A patch that ran the original would be right, and of no use."""

        def launches(caller: Caller) -> int:
            run = (lambda given: caller(*given)) if with_gradients else partial(inference, caller)
            return self._count_launches(partial(call.surrounded(run), call.arguments()))

        got, want = launches(self._patched.caller), launches(self._winner.caller)
        assert got == want, f"`{call.function}` launches {got} kernels, and the winner {want}"
        if launches(self._original.caller) == want:
            raise _NothingToCheck

    def _runs_original(self, name: str, arguments: Arguments) -> None:
        """`arguments` lie outside the domain, by the one of that `name`."""
        function, files = arguments[-1]["function"], (self._original, self._patched)
        due, made = (conduct_of(self._workspace, file.module, arguments) for file in files)
        # The original may call another judged function, inside the domain of that.
        is_alike = made.launches == due.launches or len(self._job.fast_lines) > 1
        if not is_alike or set(made.lines) & set(self._job.fast_lines.get(function, ())):
            raise WrongNumbers(f"`{function}` runs the winner with `{name}` outside its domain")
        if not (made.lines or made.launches):
            raise _NothingToCheck

    def _gradient_checks(self, calls: list[TaskCall]) -> Iterator[_Check]:
        judged = {name for call in calls for name in call.wrt}
        seen: list[tuple[list[str], list[str]]] = []
        for call in calls:
            with call.surroundings():
                names = learnable(self._original.caller, call.arguments())
            yield "gradients", partial(self._gradients, call, names, self._globals)
            if call.wrt and self._job.gradients.get(call.function) == "winner":
                yield "gradients", partial(self._gradients, call, call.wrt, [])
                yield "winner", partial(self._runs_winner, call, with_gradients=True)
            if (call.names, names) not in seen:
                seen.append((call.names, names))
                wrt = [name for name in names if name in judged] or names
                yield from self._rarer_gradient_checks(call, names, wrt)

    def _rarer_gradient_checks(
        self, call: TaskCall, names: list[str], wrt: list[str]
    ) -> Iterator[_Check]:
        """Those that one call makes for all with the same arguments. `names` can have gradients."""
        singles = [*(([name], []) for name in names), *(([], [path]) for path in self._globals)]
        # The arguments come first, and the last weights and globals are furthest from them.
        del singles[_MOST_SINGLES // 2 : -_MOST_SINGLES // 2]
        for single in singles:
            yield "gradients", partial(self._gradients, call, *single)
        yield "gradients", partial(self._starts_trainable, call)
        yield "gradients", partial(self._stays_in_the_graph, call)
        if self._is_pytorch:  # It takes any upstream gradient.
            yield "gradients", partial(self._gradients, call, wrt, [], _with_strided_upstream)
        if "init" in call.how:
            other_mode = partial(in_mode, not call.how.get("training"))
            yield "gradients", partial(self._gradients, call, wrt, [], other_mode)
        yield "double_backward", partial(self._second_derivatives, call, wrt)

    def _gradients(
        self, call: TaskCall, wrt: list[str], paths: list[str], alter: Version = lambda given: given
    ) -> None:
        """Compares gradients when only the tensors `wrt` and the globals at `paths` need them."""

        def gradients(file: _LoadedFile, arguments: Arguments) -> list[torch.Tensor]:
            leaves = [file.leaves[path] for path in paths]
            with requiring_grad(list(file.leaves.values()), False), requiring_grad(leaves):
                return AutogradCall(file.caller, wrt, alter(arguments)).gradients(leaves)

        self._require(call, gradients, ", ".join(f"`{name}`" for name in (*wrt, *paths)))

    def _starts_trainable(self, call: TaskCall) -> None:
        """Compares what is trainable after import and `__init__`, which other checks override."""

        def trainable(file: _LoadedFile) -> list[str]:
            with call.surroundings():
                model = file.caller.build(call.how, torch.device(call.device))
            return [name for name, weight in model.named_parameters() if weight.requires_grad]

        if self._original.leaves_gradients_on and not self._patched.leaves_gradients_on:
            raise WrongNumbers("importing it turns gradients off")
        files = (self._original, self._patched)
        before, after = (set(trainable(file) if "init" in call.how else ()) for file in files)
        if lost := before - after:
            raise WrongNumbers(f"`{call.function}` has no trainable `{min(lost)}` any more")
        raise _NothingToCheck  # By itself, this shows no gradient to be right.

    def _stays_in_the_graph(self, call: TaskCall) -> None:
        """Covers tensors that need gradients, and that no search of the globals finds."""

        def is_recorded(file: _LoadedFile) -> bool:
            with call.surroundings():
                return bool(AutogradCall(file.caller, [], call.arguments()).outputs)

        was_recorded = False
        with suppress(Exception):
            was_recorded = is_recorded(self._original)
        if not was_recorded:
            raise _NothingToCheck
        if not is_recorded(self._patched):
            raise WrongNumbers("its result has no gradient with respect to the file's own tensors")

    def _second_derivatives(self, call: TaskCall, wrt: list[str]) -> None:
        """Requires them to be the original's, unless asking for them raises."""

        def second(file: _LoadedFile, arguments: Arguments) -> list[torch.Tensor]:
            return AutogradCall(file.caller, wrt, arguments).second_derivatives()

        try:
            with call.surroundings():
                recorded = AutogradCall(self._original.caller, wrt, call.arguments())
                is_by_kernels = self._count_launches(recorded.gradients)
        except Exception:
            raise _NothingToCheck from None
        if is_by_kernels:  # Autograd cannot see into the original's backward either.
            raise _NothingToCheck
        with suppress(RuntimeError):
            self._require(call, second, "the gradients")

    def _require(
        self, call: TaskCall, run: Callable[[_LoadedFile, Arguments], Any], subject: str
    ) -> None:
        """Compares `run` on both files, unless the original differs from itself."""
        reference = partial(run, self._original)
        try:
            call.require(call.surrounded(partial(run, self._patched)), reference, self._is_pytorch)
        except Exception as error:
            try:
                call.require(call.surrounded(reference), reference, self._is_pytorch)
            except Exception:
                raise _NothingToCheck from None
            if isinstance(error, WrongNumbers | NoGradient):
                raise WrongNumbers(f"differentiating {subject}: {error}") from None
            raise

    def _count_launches(self, run: Callable[[], object]) -> int:
        """An autotuner's trials do not count."""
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

        with intercepted(self._workspace.on_gpu, launch, trial):
            run()
        return count


def _run_all(checks: Iterable[_Check]) -> Iterator[CheckResult]:
    for name, check in checks:
        with suppress(_NothingToCheck):
            yield run_check(name, check)


def _with_strided_upstream(arguments: Arguments) -> Arguments:
    *values, how = arguments
    return (*values, how | {"strided_upstream": True})
