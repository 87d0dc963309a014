"""What an exported module must do. The export runs these checks, and its test file does again."""

import statistics
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property, partial, reduce
from typing import Any
from unittest.mock import patch

import torch
import triton.testing
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from flopsmith.worker.export.runtime.task_calls import (
    AutogradCall,
    Surroundings,
    TaskCall,
    Version,
    WrongNumbers,
    all_gradients,
    inference,
    surrounded,
)
from flopsmith.worker.runtime.calls import Caller, learnable
from flopsmith.worker.tensors import Arguments, tensors_in
from flopsmith.worker.training import completed

_MOST_INTERPRETED_ELEMENTS = 2**17


class OpChecks:
    """The checks of an exported module in one call. Each raises if the module fails it."""

    def __init__(self, module: Any, call: TaskCall) -> None:
        self._module, self.call = module, call
        self._function = reduce(getattr, call.function.split("."), module)
        self.exported = call.caller(self._function)
        self.original = call.caller(module.ORIGINALS[call.function])
        self._reference = call.reference_or(self.original)

    def values(self) -> None:
        """The winner runs, and gives the reference's values."""
        seen = _OpsSeen()
        self._require_right(partial(self._watched, seen))
        assert seen.calls, "a verified call fell back to the original"

    def fast_path(self) -> None:
        """In plain eager mode, where no op is called, the winner runs and is right too."""
        self.require_winner(self.call.surrounded(partial(inference, self.exported)))

    def require_winner(self, version: Version) -> None:
        before = self._module.call_counts()
        self._require_right(version)
        assert self._module.call_counts()["winner"] > before["winner"], "the winner did not run"

    def fallback(self) -> None:
        """On another machine the original runs, also inside a compiled graph."""
        with self._on_another_machine():
            seen = _OpsSeen()
            self._require_right(partial(self._watched, seen))
            assert not seen.calls, "the winner ran where it was not verified"
            if self._op.can_fall_back:
                self.compiles()

    def opcheck(self) -> None:
        op, given = self._op_call
        learns = self._op.gradients == "reference" and self._op_has_gradients
        inputs = [
            value.detach().requires_grad_(learns and value.is_floating_point())
            if isinstance(value, torch.Tensor)
            else value
            for value in given
        ]
        # Sums may be reordered from one run to the next.
        with torch.enable_grad(), self._winner_seeded():
            torch.library.opcheck(op, tuple(inputs), atol=1e-2, rtol=1e-2)

    def compiles(self) -> None:
        self._require_right(partial(inference, self.compiled()))

    def gradients(self) -> None:
        """Eager and compiled, they are the reference's. Where there are none, asking raises."""
        eager = self.call.surrounded(partial(all_gradients, self.exported))
        if self._op.gradients == "none":
            with suppress(RuntimeError):
                eager(self.call.arguments())
                raise WrongNumbers("it gave gradients, although the original has none")
            return
        self._require_right(eager, all_gradients)
        if self._op_has_gradients:
            self._require_right(partial(all_gradients, self.compiled()), all_gradients)

    def training(self) -> None:
        """The winner's own backward pass gives the gradients, however the step is arranged."""

        with self.call.surroundings():
            wrt = [n for n in self.call.wrt if n in learnable(self.original, self.call.arguments())]

        def interleaved(caller: Caller, arguments: Arguments) -> list[torch.Tensor]:
            first = AutogradCall(caller, wrt, arguments)
            AutogradCall(caller, wrt, self.call.other_arguments())
            return first.gradients()

        def checkpointed(function: Callable[..., Any]) -> Callable[..., Any]:
            return partial(checkpoint, function, use_reentrant=False)

        seen = _OpsSeen()
        with self.call.surroundings(), seen:
            all_gradients(self.exported, self.call.arguments())
        assert not seen.calls, "the backward pass is not the winner's"
        callers = [self.exported]
        if "init" not in self.call.how and self._op_has_gradients:
            callers.append(self.call.caller(self._function, checkpointed))
        for caller in callers:
            self._require_right(self.call.surrounded(partial(interleaved, caller)), all_gradients)
        if self._op_has_gradients:
            self._require_right(partial(interleaved, self.compiled()), all_gradients)

    def step_of(self, caller: Caller) -> Callable[[], Any]:
        """The forward and the backward pass, as the run timed them."""
        return partial(caller, *completed(self._reference, self.call.arguments()))

    def cuda_graph(self) -> None:
        self._require_right(self._replayed)

    def compiled(self, **options: Any) -> Caller:
        """The exported function under `torch.compile`, with these options."""
        torch.compiler.reset()
        backend = "inductor" if self.call.device == "cuda" else "aot_eager"
        options = {"fullgraph": True, "backend": backend} | options
        caller = self.call.caller(self._function, partial(torch.compile, **options))
        # A module is built by the user's code, which may ask for the GPU. The compiler must not.
        with self.call.surroundings(), caller.bound(self.call.arguments()):
            return caller

    @cached_property
    def _op_call(self) -> tuple[Any, tuple[Any, ...]]:
        """The PyTorch op that the call reaches, and its inputs."""
        self._watched(seen := _OpsSeen(), self.call.arguments())
        return seen.calls[0]

    @cached_property
    def _op(self) -> Any:
        ops = self._module.FUNCTIONS[self.call.function].ops
        return next(op for op in ops if self._op_call[0].name().startswith(op.name))

    @property
    def _op_has_gradients(self) -> bool:
        return not (self._op.mutates or self._op.is_random)

    def _winner_seeded(self) -> AbstractContextManager[Any]:
        """Makes a random winner draw the same in each of the runs that `opcheck` compares."""
        function, seed = self._op.function, self.call.how.get("seed")
        if seed is None or not self._op.is_random:
            return nullcontext()
        winner = function.winner

        def seeded(**arguments: Any) -> Any:
            torch.manual_seed(seed)
            return winner(**arguments)

        return patch.object(function, "winner", seeded)

    @contextmanager
    def _on_another_machine(self) -> Iterator[None]:
        assert self._op  # It is found by a call that runs the winner.
        with patch.dict(self._module.VERIFIED, machines=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield

    def _watched(self, seen: "_OpsSeen", arguments: Arguments) -> Any:
        with self.call.surroundings(), seen:
            return inference(self.exported, arguments)

    def _replayed(self, arguments: Arguments) -> Any:
        """Captures the call in a CUDA graph, and returns the result of its replay."""

        def reseed() -> None:
            if "seed" in self.call.how:
                torch.manual_seed(self.call.how["seed"])

        inputs, graph = tensors_in(arguments), torch.cuda.CUDAGraph()
        before = [tensor.untyped_storage().clone() for tensor in inputs]
        inference(self.exported, arguments)
        reseed()  # Not during the capture, which forbids it.
        with self.exported.bound(arguments) as call, torch.no_grad(), torch.cuda.graph(graph):
            result = call()
        for tensor, values in zip(inputs, before, strict=True):
            tensor.untyped_storage().copy_(values)
        reseed()
        graph.replay()
        torch.cuda.synchronize()  # The graph must outlive its replay.
        return result

    def _require_right(self, version: Version, run: Callable[..., Any] = inference) -> None:
        """Compares `version` with what `run` gives on the reference."""
        reference = partial(run, self._reference)
        self.call.require(version, reference, self.call.has_pytorch_reference)


def calls_in_range(shape: dict[str, Any], call_at: Callable[..., TaskCall]) -> list[TaskCall]:
    """Between a range's ends and at them. With no GPU, those that are small enough to interpret."""
    ends = {k: [*map(int, v.split(".."))] for k, v in shape.items() if ".." in str(v)}
    calls = []
    for share in (0.55, 0.3, 0, 1):
        sizes = {name: round(low * (high / low) ** share) for name, (low, high) in ends.items()}
        inputs = tensors_in(call_at(shape | sizes, "meta").arguments())
        is_small = sum(tensor.numel() for tensor in inputs) <= _MOST_INTERPRETED_ELEMENTS
        if is_small or not triton.knobs.runtime.interpret:
            calls.append(call_at(shape | sizes))
    return calls


def check_range(module: Any, calls: list[TaskCall]) -> None:
    """The winner runs in each call: eagerly, and in one function compiled for dynamic sizes."""
    compiled = OpChecks(module, calls[0]).compiled(dynamic=True)
    for checks in (OpChecks(module, call) for call in calls):
        checks.fast_path()
        checks.require_winner(partial(inference, compiled))


class _OpsSeen(TorchDispatchMode):
    """Notes each call of an op that holds the winner."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[tuple[Any, tuple[Any, ...]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "flopsmith" and not func.name().endswith("_original"):
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


def surround(module: Any, surroundings: Surroundings) -> None:
    """Makes the user's code enter `surroundings` inside an op too, where PyTorch lifts modes."""
    for function in module.FUNCTIONS.values():
        for version in ("winner", "original", "reference"):
            if getattr(function, version):
                setattr(function, version, surrounded(getattr(function, version), surroundings))
    module.differentiate = surrounded(module.differentiate, surroundings)
    module.run_backward = surrounded(module.run_backward, surroundings)


def time_both(
    original: Callable[[], Any], exported: Callable[[], Any]
) -> tuple[float, list[float]]:
    """The exported call's microseconds, and its speedup in each of nine samples, sorted.

    The two alternate, because a card's clock drifts by more than many gains.
    """
    with torch.no_grad():
        samples = [
            [triton.testing.do_bench(call, return_mode="median") for call in (original, exported)]
            for _ in range(9)
        ]
    milliseconds = statistics.median(new for _, new in samples)
    return 1000 * milliseconds, sorted(old / new for old, new in samples)
