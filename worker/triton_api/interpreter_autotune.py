"""Autotuned kernels in the interpreter. A GPU might choose any config, so they take turns."""

import itertools
from contextlib import suppress
from typing import Any

import triton.language as tl
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import InterpretedFunction

_BENCHMARKED_CONFIGS = 2


class _StaticAssertionError(AssertionError):
    pass


def mend() -> None:
    _fail_static_asserts_as_the_compiler_does()
    _rotate_configs()


def _fail_static_asserts_as_the_compiler_does() -> None:
    """An autotuner passes over a config that fails in that way."""
    real_run = InterpretedFunction.run

    def static_assert(cond: Any, msg: str = "") -> None:
        if not cond:
            raise _StaticAssertionError(msg)

    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return real_run(self, *args, **kwargs)
        except InterpreterError as error:
            cause: BaseException | None = error
            while isinstance(cause, InterpreterError):
                cause = cause.__cause__
            if isinstance(cause, _StaticAssertionError):
                raise CompileTimeAssertionFailure(None, None, str(cause)) from cause
            raise

    tl.static_assert = tl.core.static_assert = static_assert
    InterpretedFunction.run = run


def _rotate_configs() -> None:
    real_run, real_bench = Autotuner.run, Autotuner._bench
    offered: list[Any] = []

    def bench(self: Any, *args: Any, config: Any, **meta: Any) -> Any:
        offered.append(config)
        if len(offered) <= _BENCHMARKED_CONFIGS:
            # Real benchmarks repeat side effects, so a missing reset_to_zero must show here too.
            self.do_bench = lambda call, quantiles: call()
            real_bench(self, *args, config=config, **meta)
        return [1.0, 1.0, 1.0]

    def run_next(self: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        choices = vars(self).setdefault("choices", {})
        turn = next(vars(self).setdefault("turns", itertools.count()))
        for key, configs in choices.items():
            self.cache[key] = configs[turn % len(configs)]
        offered.clear()
        try:
            return real_run(self, *args, **kwargs)
        finally:
            if offered:
                choices.update(dict.fromkeys(self.cache.keys() - choices.keys(), tuple(offered)))

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        for _ in self.configs:
            with suppress(CompileTimeAssertionFailure):
                return run_next(self, args, kwargs)
        return run_next(self, args, kwargs)

    Autotuner._bench, Autotuner.run = bench, run
