"""Chooses an autotuned kernel's config in the autotuner's place."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.errors import OutOfResources, PTXASError


def offered_configs(tuner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Those that the autotuner would choose from in this launch."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    return list(tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs)


def first_that_fits(tuner: Any, configs: list[Any], launch: Callable[[Any], Any]) -> Any:
    """An autotuner with one config times nothing, and stores no timings on disk."""
    for position, config in enumerate(configs, start=1):
        try:
            with patch.object(tuner, "configs", [config]):
                return launch(config)
        # The autotuner too passes over these.
        except (OutOfResources, CompileTimeAssertionFailure, PTXASError):
            if position == len(configs):
                raise
    return None


@contextmanager
def taking_config(number: int) -> Iterator[list[int]]:
    """0 is each kernel's first config, and 1 the one least like it. Yields how many each had."""
    real_run, counts = Autotuner.run, list[int]()

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        first, *others = offered_configs(self, args, kwargs)
        configs = [first, *sorted(others, key=lambda each: -abs(_size(each) - _size(first)))]
        counts.append(len(configs))
        at = number % len(configs)
        in_turn = configs[at:] + configs[:at]
        return first_that_fits(self, in_turn, lambda _: real_run(self, *args, **kwargs))

    with patch.object(Autotuner, "run", run):
        yield counts


def watch_choices(
    values: Iterable[Any], chose: Callable[[str, Any, dict[str, Any], Any], None]
) -> None:
    """After each launch of an autotuner among `values`: `chose(name, tuner, arguments, config)`."""

    def watch(tuner: Any) -> None:
        def run(*args: Any, **kwargs: Any) -> Any:
            result = type(tuner).run(tuner, *args, **kwargs)
            arguments = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
            chose(tuner.base_fn.__name__, tuner, arguments, tuner.best_config)
            return result

        tuner.run = run

    for kernel in values:
        while isinstance(kernel, Heuristics):
            kernel = kernel.fn
        if isinstance(kernel, Autotuner):
            watch(kernel)


def _size(config: Any) -> float:
    values = config.kwargs.values()
    return sum(math.log2(each) for each in values if type(each) is int and each > 0)
