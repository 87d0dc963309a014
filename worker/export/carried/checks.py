"""What an exported module must do. The export runs these checks, and its test file does again."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from flopsmith.worker.export.carried.cases import Call, Case

UNITS_FROM_THE_REFERENCE = 4
"""The judge allows 3 from the float64 result, and the reference lies up to 1 from that."""


class WrongNumbers(AssertionError):
    """Worse than an error, because nothing would tell the caller."""


class Checks:
    """Each method raises if the module fails it."""

    def __init__(
        self,
        module: Any,
        task: Any,
        shape: dict[str, Any],
        device: str,
        surroundings: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self._task, self._module, self._surroundings = task, module, surroundings
        with surroundings():
            self.case = Case(task, shape, device)
        self.exported = functools.reduce(getattr, self.case.function.split("."), module)
        self.original = module.ORIGINALS[self.case.function]
        self.reference = task.reference if callable(task.reference) else self.original

    def values(self) -> None:
        """The winner runs, and gives the reference's values."""
        with self._surroundings(), _OpsSeen() as seen:
            got = self.case.bind(self.exported).results()
        assert seen.calls, "a verified call fell back to the original"
        self._require_right(got)

    def fallback(self) -> None:
        """On another machine the original runs, also inside a compiled graph."""
        with self._on_another_machine():
            with self._surroundings(), _OpsSeen() as seen:
                got = self.case.bind(self.exported).results()
            assert not seen.calls, "the winner ran where it was not verified"
            self._require_right(got)
            if self._operator.can_fall_back:
                self._require_right(self._compiled().results())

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
        self._require_right(self._compiled().results())

    def gradients(self) -> None:
        """Eager and compiled, they are the reference's. Where there are none, asking raises."""
        if self._operator.gradients == "none":
            with self._surroundings(), suppress(RuntimeError):
                self.case.bind(self.exported, learns=True).gradients()
                raise WrongNumbers("it gave gradients, although the original has none")
            return
        with self._surroundings():
            want = self.case.bind(self.reference, learns=True).gradients()
            got = self.case.bind(self.exported, learns=True).gradients()
        self._require_close(got, want, [])
        if self._op_has_gradients:
            compiled = self._compiled(learns=True).gradients()
            self._require_close(compiled, want, self._in_float64(learns=True))

    def cuda_graph(self) -> None:
        call, graph = self.case.bind(self.exported), torch.cuda.CUDAGraph()
        before = [each.untyped_storage().clone() for each in call.inputs]
        call.results()
        call.reseed()  # Not during the capture, which forbids it.
        with torch.cuda.graph(graph):
            got = call.unseeded_results()
        for tensor, values in zip(call.inputs, before, strict=True):
            tensor.untyped_storage().copy_(values)
        call.reseed()
        graph.replay()
        self._require_right(got)

    @functools.cached_property
    def op_call(self) -> tuple[Any, tuple[Any, ...]]:
        with self._surroundings(), _OpsSeen() as seen:
            self.case.bind(self.exported).results()
        call: tuple[Any, tuple[Any, ...]] = seen.calls[0]
        return call

    @functools.cached_property
    def _operator(self) -> Any:
        operators = self._module.FUNCTIONS[self.case.function].operators
        return next(each for each in operators if each.name == self.op_call[0].name())

    @property
    def _op_has_gradients(self) -> bool:
        return not (self._operator.mutates or self._operator.is_random)

    def _winner_seeded(self) -> AbstractContextManager[Any]:
        """`opcheck` compares several runs."""
        function, seed = self._operator.function, self.case.seed
        if seed is None or not self._operator.is_random:
            return nullcontext()
        winner = function.winner

        def seeded(**arguments: Any) -> Any:
            torch.manual_seed(seed)
            return winner(**arguments)

        return patch.object(function, "winner", seeded)

    def _compiled(self, learns: bool = False) -> Call:
        torch.compiler.reset()
        with self._surroundings():
            call = self.case.bind(self.exported, learns)
        backend = "inductor" if self.case.device == "cuda" else "aot_eager"
        call.function = torch.compile(call.function, fullgraph=True, backend=backend)
        return call

    @contextmanager
    def _on_another_machine(self) -> Iterator[None]:
        assert self._operator
        with patch.dict(self._module.VERIFIED, machines=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield

    @functools.cached_property
    def _expected(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        with self._surroundings():
            return self.case.bind(self.reference).results(), self._in_float64(learns=False)

    def _in_float64(self, learns: bool) -> list[torch.Tensor]:
        if callable(self._task.reference) or getattr(self._task, "LIBRARY_CALLS", False):
            with suppress(Exception), self._surroundings():
                call = self.case.bind(self.reference, learns, wide=True)
                return call.gradients() if learns else call.results()
        return []

    def _require_right(self, got: list[torch.Tensor]) -> None:
        self._require_close(got, *self._expected)

    def _require_close(self, got: list[Any], want: list[Any], exact: list[Any]) -> None:
        """A unit is the reference's own error against float64, and at least one rounding."""
        assert len(got) == len(want), f"{len(got)} results, not {len(want)}"
        for mine, theirs, truth in zip(got, want, exact or want, strict=True):
            limits: dict[str, Any] = {"atol": 0.0, "rtol": 0.0}
            if theirs.is_floating_point() and theirs.numel():
                assert mine.dtype == theirs.dtype, f"{mine.dtype}, not {theirs.dtype}"
                least = 2**-10 if getattr(self._task, "TF32", False) else 2**-16
                eps = max(torch.finfo(theirs.dtype).eps, least) * (1 if exact else 2)
                mine, theirs = mine.double(), theirs.double()
                size, own = (e.nan_to_num(0, 0, 0).abs().max() for e in (theirs, theirs - truth))
                limits["atol"] = UNITS_FROM_THE_REFERENCE * max(eps * float(size), float(own))
                limits |= {} if exact else getattr(self._task, "TOLERANCE", {})
            try:
                torch.testing.assert_close(mine, theirs, equal_nan=True, **limits)
            except AssertionError as error:
                raise WrongNumbers(error) from None


class _OpsSeen(TorchDispatchMode):
    """Notes each call of an op that holds the winner."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[tuple[Any, tuple[Any, ...]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "flopsmith" and not func.name().endswith("_original"):
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))
