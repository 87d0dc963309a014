"""Turns this process over to Triton's interpreter, patched where it would give a wrong verdict."""

import ast
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton
import triton.language as tl
import triton.testing
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import (
    GridExecutor,
    InterpretedFunction,
    InterpreterBuilder,
    TensorHandle,
)
from triton.runtime.jit import JITFunction

from flopsmith.protocol.failures import Refused
from flopsmith.protocol.machine import Card
from flopsmith.worker.triton_api.hooks import tensor_behind
from flopsmith.worker.triton_api.interpreter_maths import patch_arithmetic
from flopsmith.worker.triton_api.offline import StandInDriver

_DOUBLE = re.compile(r"(\w+\.)*(fp64|float64)")


_BENCHMARKED_CONFIGS = 2


def enable(card: Card, tf32: bool) -> None:
    """Switches to the interpreter for good: a process that has interpreted cannot compile."""
    triton.knobs.runtime.interpret = True
    triton.runtime.driver.set_active(StandInDriver(card))
    np.seterr(all="ignore")
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _interpret_library_functions()
    _decline_gluon()
    _patch_language_once()
    _fail_static_asserts_as_the_compiler_does()
    _rotate_configs()
    _answer_warmups()
    _answer_benchmarks()
    _take_arguments_as_compiled()
    _patch_logic()
    _skip_grid_dependencies()
    patch_arithmetic(tf32)


def _interpret_library_functions() -> None:
    # `tl.sum` and its kin were made for the compiler, when Triton was imported.
    @functools.cache
    def interpreted(function: Callable[..., Any]) -> Any:
        return InterpretedFunction(function)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return interpreted(self.fn)(*args, **kwargs)

    def bind(self: Any, instance: Any, owner: type) -> Any:
        return functools.partial(self, instance) if isinstance(instance, tl.tensor) else self

    JITFunction.__call__ = call
    JITFunction.__get__ = bind


def _skip_grid_dependencies() -> None:
    """Interpreted launches never overlap, so there is nothing to wait for."""
    for name in ("gdc_wait", "gdc_launch_dependents"):
        for module in (tl.extra.cuda, tl.extra.cuda.gdc):
            setattr(module, name, lambda: None)


def _decline_gluon() -> None:
    # Only its kernels are still made for the compiler, once the interpreter is on.
    def run(self: Any, /, *args: Any, **kwargs: Any) -> None:
        raise Refused("not_runnable", f"{self.__name__} is in Gluon, which has no interpreter.")

    JITFunction.run = run


def _patch_language_once() -> None:
    # Triton swaps the language in and out around every call, which takes most of the time.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda _: SimpleNamespace(restore=lambda: None)
    # Triton 3.6 calls int() on a 1-D array, which NumPy 2.4 refuses.
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())


class _Compiled:
    """What a launch or a warm-up returns, for host code that sizes its grid by it."""

    n_regs, n_spills = 32, 0
    metadata = SimpleNamespace(shared=1024)

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def _init_handles(self) -> None:
        """There is nothing to load."""

    def __getitem__(self, grid: Any) -> Any:
        return self._kernel[grid]


def _answer_warmups() -> None:
    real_run = InterpretedFunction.run

    def run(self: Any, /, *args: Any, **kwargs: Any) -> _Compiled:
        real_run(self, *args, **kwargs)
        return _Compiled(self)

    InterpretedFunction.run = run


def _answer_benchmarks() -> None:
    """An example that times its kernel calls it once, and gets a millisecond."""

    def do_bench(fn: Callable[[], Any], *_: Any, quantiles: Any = None, **__: Any) -> Any:
        fn()
        return [1.0] * len(quantiles) if quantiles and len(quantiles) > 1 else 1.0

    triton.testing.do_bench = triton.testing.do_bench_cudagraph = do_bench


def _take_arguments_as_compiled() -> None:
    """Allows `BLOCK: "tl.constexpr"` and a list for a grid, and makes floats fp32 scalars."""
    real_convert, real_init = interpreter._implicit_cvt, GridExecutor.__init__

    def convert(argument: Any) -> Any:
        if not isinstance(argument, float):
            return real_convert(argument)
        return tl.tensor(TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        real_init(self, *args, **kwargs)
        annotations, grid = self.fn.__annotations__, self.grid
        self.constexprs = [n for n in self.arg_names if "constexpr" in str(annotations.get(n))]
        # Triton hands these over as they are, and so a double keeps its digits.
        self.constexprs += [n for n, kind in annotations.items() if _DOUBLE.fullmatch(str(kind))]
        self.grid = lambda meta: tuple(grid(meta) if callable(grid) else grid)

    interpreter._implicit_cvt, GridExecutor.__init__ = convert, init


class _StaticAssertionError(AssertionError):
    pass


def _fail_static_asserts_as_the_compiler_does() -> None:
    # An autotuner passes over a config that fails in that way.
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
    """An autotuned kernel takes its configs in turn, since a GPU might choose any."""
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


def _patch_logic() -> None:
    """Makes `and`, `or` and `not` take blocks by element, as the compiler does."""
    # The interpreter copies its own globals into those of each kernel.
    vars(interpreter).update(_logical_and=_and, _logical_or=_or, _logical_not=_not)
    interpreter.ASTTransformer.visit_BoolOp = _visit_both
    interpreter.ASTTransformer.visit_UnaryOp = _visit_one


def _is_block(value: Any) -> bool:
    return isinstance(value, tl.tensor) and value.type.is_block()


def _and(left: Any, right: Callable[[], Any]) -> Any:
    if _is_block(left):
        return left.logical_and(right())
    other = right() if left or isinstance(left, tl.tensor) else left
    return other.logical_and(left) if _is_block(other) else left and other


def _or(left: Any, right: Callable[[], Any]) -> Any:
    if _is_block(left):
        return left.logical_or(right())
    other = right() if not left or isinstance(left, tl.tensor) else left
    return other.logical_or(left) if _is_block(other) else left or other


def _not(value: Any) -> Any:
    return value == 0 if _is_block(value) else not value


def _call(name: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])


def _visit_both(self: ast.NodeTransformer, node: ast.BoolOp) -> ast.expr:
    name = "_logical_and" if isinstance(node.op, ast.And) else "_logical_or"
    nothing = ast.arguments([], [], None, [], [], None, [])
    first, *rest = map(self.visit, node.values)
    joined = reduce(lambda left, right: _call(name, left, ast.Lambda(nothing, right)), rest, first)
    result: ast.expr = ast.copy_location(joined, node)
    return result


def _visit_one(self: ast.NodeTransformer, node: ast.UnaryOp) -> ast.AST:
    self.generic_visit(node)
    is_not = isinstance(node.op, ast.Not)
    return ast.copy_location(_call("_logical_not", node.operand), node) if is_not else node


def mask_stray_accesses() -> None:
    """Keeps interpreted kernels inside their tensors for good, where a GPU would not crash."""
    extents: list[tuple[int, int]] = []
    real_arguments = GridExecutor._init_args_hst

    def arguments(self: Any, *given: Any) -> Any:
        args, kwargs = real_arguments(self, *given)
        values = [*args, *kwargs.values()]
        values += [inner for value in values if isinstance(value, tuple) for inner in value]
        storages = [t.untyped_storage() for t in map(tensor_behind, values) if t is not None]
        extents[:] = [(data.data_ptr(), data.data_ptr() + data.nbytes()) for data in storages]
        return args, kwargs

    def confine(method: str, pointers_at: int, mask_at: int) -> None:
        real = getattr(InterpreterBuilder, method)

        def confined(self: Any, *args: Any) -> Any:
            addresses, mask = args[pointers_at].data, args[mask_at]
            inside = np.zeros(addresses.shape, bool)
            for start, end in extents:
                inside |= (addresses >= start) & (addresses < end)
            # A block pointer's mask is a bare array, whose `data` is its buffer.
            narrowed = TensorHandle(inside & np.asarray(mask.data, bool), tl.int1)
            return real(self, *args[:mask_at], narrowed, *args[mask_at + 1 :])

        setattr(InterpreterBuilder, method, confined)

    GridExecutor._init_args_hst = arguments
    confine("create_masked_load", 0, 1)
    confine("create_masked_store", 0, 2)
    confine("create_atomic_rmw", 1, 3)
