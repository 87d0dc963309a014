"""What an exported module must do. The export runs these checks, and its test file does again."""

import functools
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from flopsmith.worker.export.carried.cases import (
    Case,
    Surroundings,
    Version,
    WrongNumbers,
    all_gradients,
    inference,
)
from flopsmith.worker.runtime.calls import Caller
from flopsmith.worker.tensors import Arguments, tensors_in


class Checks:
    """Each method raises if the module fails it."""

    def __init__(
        self,
        module: Any,
        task: Any,
        shape: dict[str, Any],
        device: str,
        surroundings: Surroundings = nullcontext,
    ) -> None:
        self._module, self._surroundings = module, surroundings
        self.case = case = Case(task, shape, device, surroundings)
        self._function = functools.reduce(getattr, case.function.split("."), module)
        self.exported = case.caller(self._function)
        self.original = case.caller(module.ORIGINALS[case.function])
        self._reference = case.caller(task.reference) if callable(task.reference) else self.original

    def values(self) -> None:
        """The winner runs, and gives the reference's values."""
        seen = _OpsSeen()
        self._require_right(functools.partial(self._watched, seen))
        assert seen.calls, "a verified call fell back to the original"

    def fallback(self) -> None:
        """On another machine the original runs, also inside a compiled graph."""
        with self._on_another_machine():
            seen = _OpsSeen()
            self._require_right(functools.partial(self._watched, seen))
            assert not seen.calls, "the winner ran where it was not verified"
            if self._operator.can_fall_back:
                self.compiles()

    def opcheck(self) -> None:
        op, given = self.op_call
        learns = self._operator.gradients == "reference" and self._op_has_gradients
        inputs = [
            each.detach().requires_grad_(learns and each.is_floating_point())
            if isinstance(each, torch.Tensor)
            else each
            for each in given
        ]
        # Sums may be reordered from one run to the next.
        with torch.enable_grad(), self._winner_seeded():
            torch.library.opcheck(op, tuple(inputs), atol=1e-2, rtol=1e-2)

    def compiles(self) -> None:
        self._require_right(functools.partial(inference, self.compiled()))

    def gradients(self) -> None:
        """Eager and compiled, they are the reference's. Where there are none, asking raises."""
        eager = self.case.surrounded(functools.partial(all_gradients, self.exported))
        if self._operator.gradients == "none":
            with suppress(RuntimeError):
                eager(self.case.arguments())
                raise WrongNumbers("it gave gradients, although the original has none")
            return
        reference = functools.partial(all_gradients, self._reference)
        self.case.require(eager, reference, self.case.has_pytorch_reference)
        if self._op_has_gradients:
            compiled = functools.partial(all_gradients, self.compiled())
            self.case.require(compiled, reference, self.case.has_pytorch_reference)

    def cuda_graph(self) -> None:
        self._require_right(self._replayed)

    def compiled(self, **options: Any) -> Caller:
        """The exported function under `torch.compile`, with these options."""
        torch.compiler.reset()
        backend = "inductor" if self.case.device == "cuda" else "aot_eager"
        options = {"fullgraph": True, "backend": backend} | options
        caller = self.case.caller(self._function, functools.partial(torch.compile, **options))
        # A module is built by the user's code, which may ask for the GPU. The compiler must not.
        with self._surroundings(), caller.bound(self.case.arguments()):
            return caller

    @functools.cached_property
    def op_call(self) -> tuple[Any, tuple[Any, ...]]:
        self._watched(seen := _OpsSeen(), self.case.arguments())
        return seen.calls[0]

    @functools.cached_property
    def _operator(self) -> Any:
        operators = self._module.FUNCTIONS[self.case.function].operators
        return next(each for each in operators if each.name == self.op_call[0].name())

    @property
    def _op_has_gradients(self) -> bool:
        return not (self._operator.mutates or self._operator.is_random)

    def _winner_seeded(self) -> AbstractContextManager[Any]:
        """`opcheck` compares several runs."""
        function, seed = self._operator.function, self.case.how.get("seed")
        if seed is None or not self._operator.is_random:
            return nullcontext()
        winner = function.winner

        def seeded(**arguments: Any) -> Any:
            torch.manual_seed(seed)
            return winner(**arguments)

        return patch.object(function, "winner", seeded)

    @contextmanager
    def _on_another_machine(self) -> Iterator[None]:
        assert self._operator
        with patch.dict(self._module.VERIFIED, machines=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield

    def _watched(self, seen: "_OpsSeen", arguments: Arguments) -> Any:
        with self._surroundings(), seen:
            return inference(self.exported, arguments)

    def _replayed(self, arguments: Arguments) -> Any:
        def reseed() -> None:
            if "seed" in self.case.how:
                torch.manual_seed(self.case.how["seed"])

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

    def _require_right(self, version: Version) -> None:
        reference = functools.partial(inference, self._reference)
        self.case.require(version, reference, self.case.has_pytorch_reference)


class _OpsSeen(TorchDispatchMode):
    """Notes each call of an op that holds the winner."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[tuple[Any, tuple[Any, ...]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "flopsmith" and not func.name().endswith("_original"):
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))
