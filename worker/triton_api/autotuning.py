"""Chooses an autotuned kernel's config in the autotuner's place."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest.mock import patch

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError


@contextmanager
def taking_config(number: int) -> Iterator[list[int]]:
    """0 is each kernel's first config, and 1 the one least like it. Yields how many each had."""
    real_run, counts = Autotuner.run, list[int]()

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        def run_with(config: Any) -> Any:
            with patch.object(self, "configs", [config]):
                return real_run(self, *args, **kwargs)

        self.nargs = dict(zip(self.arg_names, args, strict=False))
        first, *others = self.prune_configs(kwargs) if len(self.configs) > 1 else self.configs
        configs = [first, *sorted(others, key=lambda each: -abs(_size(each) - _size(first)))]
        counts.append(len(configs))
        at = number % len(configs)
        *in_turn, last = configs[at:] + configs[:at]
        for config in in_turn:
            # The autotuner too passes over these.
            with suppress(OutOfResources, CompileTimeAssertionFailure, PTXASError):
                return run_with(config)
        return run_with(last)

    with patch.object(Autotuner, "run", run):
        yield counts


def _size(config: Any) -> float:
    values = config.kwargs.values()
    return sum(math.log2(each) for each in values if type(each) is int and each > 0)
