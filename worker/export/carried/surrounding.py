"""With no GPU: keeps a stand-in for it around the user's code, even inside an op."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any


def surround(module: Any, surroundings: Callable[[], AbstractContextManager[Any]]) -> None:
    """PyTorch lifts a mode for the inside of an op, so each version enters it again."""

    def surrounded(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with surroundings():
                return function(*args, **kwargs)

        return call

    for function in module.FUNCTIONS.values():
        for version in ("winner", "original", "reference"):
            if getattr(function, version):
                setattr(function, version, surrounded(getattr(function, version)))
    module.differentiate = surrounded(module.differentiate)
