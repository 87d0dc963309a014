"""A task: what to compute, on which inputs, and how exactly."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal
from unittest.mock import patch

import numpy as np
import torch

from flopsmith.worker.tensors import Arguments, copy_of, map_tensors

Shape = dict[str, Any]
Domain = tuple[float, float] | Literal["fixed"]


@dataclass(frozen=True)
class Tolerance:
    atol: float
    rtol: float


@dataclass(frozen=True)
class Task:
    reference: Callable[..., Any]
    make_inputs: Callable[..., Arguments]
    bench: list[Shape]
    check: list[Shape]
    names: list[str]
    """Of the reference's parameters."""
    tf32: bool = False
    tolerance: Tolerance | None = None
    domains: Mapping[str, Domain] = field(default_factory=dict)

    def draw(self, shape: Shape, seed: int, device: str) -> Arguments:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)
        # A seed that the task sets itself would be no secret.
        with patch.object(torch, "manual_seed", lambda _: torch.default_generator):
            arguments = self._make(shape, device)
        if not isinstance(arguments, tuple | list):
            raise TypeError(f"make_inputs must return a tuple, not a {type(arguments).__name__}")
        return tuple(map_tensors(lambda tensor: copy_of(tensor, device), arguments))

    def _make(self, shape: Shape, device: str) -> Arguments:
        try:
            with torch.device(device):
                return self.make_inputs(**shape)
        except Exception:
            # Code that reads its own values, or goes through NumPy, may need the CPU.
            if device == "cpu":
                raise
            return self.make_inputs(**shape)

    def name_of(self, position: int) -> str:
        return self.names[position] if position < len(self.names) else f"argument {position}"
