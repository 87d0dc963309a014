"""Puts winners into one loaded model, by giving some of its modules a `forward` of their own.

No class, function or package is changed, and the model gets no new parameter, buffer or state.
"""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce, update_wrapper
from types import FunctionType, MethodType
from typing import Any

import torch

from flopsmith.worker.model.runtime.callers import Function, Redirection, functions_inside
from flopsmith.worker.model.runtime.winner import Winner

Name = tuple[str, str]
"""A module and a qualified name in it. The app's own file is "", as it may have any name."""


@dataclass(eq=False)
class AppliedRegion:
    name: str
    winner: Winner
    target: Name
    callers: Sequence[Sequence[Name]] | None
    """For a function, each chain of calls that leads to it from a `forward`. None for a module."""
    fits: Callable[[Any], bool]
    """Whether a module or a function is the one that was verified."""
    call: Callable[..., Any]
    """`call(run, original, *args, **kwargs)` guards a call, and makes it one of `run`."""

    def in_place_of(self, original: Function) -> Function:
        call, run, counts = self.call, self.winner.run, self.winner.counts
        is_compiling = _is_compiling

        def replacement(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():  # It would compile again for each count.
                return call(run, original, *args, **kwargs)
            before = counts["winner"]
            result = call(run, original, *args, **kwargs)
            counts["original"] += counts["winner"] == before
            return result

        # It may be another region's original, whose guard looks at that function's globals.
        code, closure = replacement.__code__, replacement.__closure__
        return update_wrapper(FunctionType(code, original.__globals__, closure=closure), original)


def _is_compiling() -> bool:
    return torch.compiler.is_compiling()


def apply_regions(regions: Sequence[AppliedRegion], model: torch.nn.Module) -> None:
    undo_regions(model)
    # A module that has another's `forward` does something that was not verified.
    modules = [module for module in model.modules() if "forward" not in vars(module)]
    redirection, placed = _redirection(regions, {type(module).forward for module in modules})
    forwards: dict[Any, Function] = {}
    """Like modules share one, so that a layer that is compiled alone compiles once."""
    for module in modules:
        own = type(module).forward
        fitting = [region for region in regions if region.callers is None and region.fits(module)]
        placed.update(fitting)
        if (key := (own, *fitting)) not in forwards:
            forwards[key] = redirection.swap(own)
            for region in fitting:
                forwards[key] = region.in_place_of(forwards[key])
        if (forward := forwards[key]) is not own:
            forward.__name__ = "forward"  # A pickle then holds the class's own.
            vars(forward)["same_results"] = True
            vars(module)["forward"] = MethodType(forward, module)
    for region in regions:
        if region not in placed:
            warnings.warn(
                f"This model has no {region.target[1]} with the code that was verified, so the "
                f"winner of {region.name} is not used.",
                stacklevel=3,
            )


def undo_regions(model: torch.nn.Module) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    for module in model.modules():
        forward = getattr(vars(module).get("forward"), "__func__", None)
        if forward is type(module).forward or getattr(forward, "same_results", False):
            del vars(module)["forward"]


def region_counts(regions: Sequence[AppliedRegion], reset: bool) -> dict[str, dict[str, int]]:
    counts = {region.name: dict(region.winner.counts) for region in regions}
    for region in regions if reset else ():
        region.winner.counts.update(winner=0, original=0)
    return counts


def _redirection(
    regions: Sequence[AppliedRegion], forwards: set[Any]
) -> tuple[Redirection, set[AppliedRegion]]:
    """For the regions that are functions. Also returns those of them that it reaches."""
    functions = [region for region in regions if region.callers is not None]
    callers = {tuple(name) for r in functions for chain in r.callers or () for name in chain}
    names = [*sorted(callers), *(region.target for region in functions)]
    redirection = Redirection({name.rpartition(".")[2] for _, name in names})
    roots = [root for forward in forwards for root in _with_wrapped(forward)]

    def is_among(wanted: Any, function: FunctionType) -> bool:
        modules = ("", function.__globals__.get("__name__"))
        return any((module, function.__code__.co_qualname) in wanted for module in modules)

    own_files = [root.__globals__ for root in roots if is_among(callers, root)]
    on_the_way = [found for name in names for found in _functions_named(name, own_files)]
    for function in [*forwards, *on_the_way] if own_files else ():
        try:
            redirection.lead_through(function, lambda found: is_among(callers, found))
        except OSError as error:
            message = f"Calls from {function.__qualname__} keep the original functions: {error}."
            warnings.warn(message, stacklevel=4)
    placed = set()
    for region in functions:
        named = _functions_named(region.target, own_files) if own_files else ()
        # A decorator's wrapper has the same name, and is one of the callers.
        fitting = (found for found in named if not is_among(callers, found) and region.fits(found))
        if target := next(fitting, None):
            redirection.replace(target, region.in_place_of(redirection.swap(target)))
            placed.add(region)
    return redirection, placed


def _functions_named(name: Any, own_files: list[dict[str, Any]]) -> Iterator[FunctionType]:
    module, (first, *rest) = sys.modules.get(name[0]), name[1].split(".")
    for names in [vars(module)] if module else own_files:
        yield from _with_wrapped(
            reduce(lambda at, part: getattr(at, part, None), rest, names.get(first))
        )


def _with_wrapped(function: Any, seen: tuple[Any, ...] = ()) -> Iterator[FunctionType]:
    function = getattr(function, "__func__", function)
    if isinstance(function, FunctionType) and function not in seen:
        yield function
        for inner in functions_inside(function):
            yield from _with_wrapped(inner, (*seen, function))
