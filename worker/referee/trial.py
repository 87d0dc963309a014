"""One checked call of a kernel."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from flopsmith.worker.recipe import Recipe, derive
from flopsmith.worker.referee.compare import Error, Inexact
from flopsmith.worker.referee.conduct import require_sound
from flopsmith.worker.referee.oracle import Expected, expect, pooled
from flopsmith.worker.referee.remote import Remote, well_formed
from flopsmith.worker.referee.shapes import Case
from flopsmith.worker.referee.steadiness import without_cancellation
from flopsmith.worker.referee.variants import tensor_names
from flopsmith.worker.task import Task, has_example_floats
from flopsmith.worker.tensors import Arguments
from flopsmith.worker.wire import Message

_SAMPLES = 2**16
_POOLS = (8, 32)

Rules = Callable[[Message, Expected], None]


def fresh_inputs(task: Task, case: Case, device: str) -> Arguments:
    return task.draw(case.shape, secrets.randbits(63), device)


@dataclass(frozen=True)
class Trial:
    task: Task
    device: str
    case: Case
    arguments: Arguments
    recipe: Recipe = field(default_factory=list)
    circumstance: str = ""
    same_address: bool = False
    veiled: bool = False
    sampled: bool = False
    """Only a sample of each result comes back: whole BENCH outputs are slow to move."""
    nudged: bool = False
    """Interpreting an original twice is slow, so with no GPU that waits until it is needed."""

    def __str__(self) -> str:
        return f"At {self.case}" + (f", {self.circumstance}" if self.circumstance else "")

    @cached_property
    def expected(self) -> Expected:
        nudged = self.nudged or self.device == "cuda"
        return expect(self.task, derive(self.arguments, self.recipe), nudged)

    def put(self, remote: Remote, rules: Rules) -> tuple[Error, Message]:
        """Raises `Refused`. Returns the error and what the runner saw."""
        large = any(each.reference.numel() > _SAMPLES for each in self.expected.standards)
        sampling = (secrets.randbits(62), _SAMPLES) if self.sampled and large else None
        results, seen = self._call(remote, rules, sampling)
        if sampling:
            return self.expected.sampled(*sampling).judge(results), seen
        try:
            return self.expected.judge(results), seen
        except Inexact:
            if self.task.run_original and not (self.nudged or self.device == "cuda"):
                return replace(self, nudged=True).put(remote, rules)
            if has_example_floats(self.case.shape):
                kept = without_cancellation(self.task, self.arguments, self.expected, results)
                return self.expected.judge(kept), seen
            if not self.expected.has_small:
                raise
            self.expected.large_only().judge(results)
            # So many draws at a BENCH shape might not fit the card.
            for size in _POOLS[:1] if self.case.kind == "BENCH" else _POOLS:
                with suppress(Inexact):
                    return self._in_a_pool(size, remote, rules, results), seen
            raise

    def _call(
        self, remote: Remote, rules: Rules, sampling: tuple[int, int] | None = None
    ) -> tuple[list[Tensor], Message]:
        remote.stage(self.case.key, self.arguments)
        seen = remote.ask(
            "call",
            key=self.case.key,
            recipe=self.recipe,
            mutated=self.expected.mutated,
            veiled=self.veiled,
            same_address=self.same_address,
            sampling=sampling,
        )
        with well_formed():
            rules(seen, self.expected)
            names = tensor_names(self.task, self.arguments)
            require_sound(seen, self.expected, names, has_callers=self.task.original is not None)
            return remote.read(seen["results"]), seen

    def _in_a_pool(self, size: int, remote: Remote, rules: Rules, first: list[Tensor]) -> Error:
        """For small outputs: the same rule on several draws at once, the failed one among them."""
        trials, results = [self], [first]
        for _ in range(size - 1):
            arguments = fresh_inputs(self.task, self.case, self.device)
            trials.append(replace(self, arguments=arguments, same_address=False))
            results.append(trials[-1]._call(remote, rules)[0])
        if any(_layouts(each) != _layouts(first) for each in results):
            return self.expected.judge(first)
        stacked = [torch.stack(each) for each in zip(*results, strict=True)]
        return pooled([each.expected for each in trials]).judge(stacked)


def _layouts(tensors: list[Tensor]) -> list[tuple[torch.Size, torch.dtype]]:
    return [(each.shape, each.dtype) for each in tensors]
