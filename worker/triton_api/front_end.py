"""Triton's launch path with no back end: a launch costs no compile until its TTIR is asked for."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import triton.compiler
from triton._C.libtriton import ir
from triton.compiler.errors import CompilationError
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner

from flopsmith.protocol.machine import Card
from flopsmith.worker.triton_api.hooks import offered_configs
from flopsmith.worker.triton_api.offline import StandInDriver, launch_arguments


class LazyKernel:
    """Stands where Triton expects a compiled kernel."""

    function = packed_metadata = None
    # For host code that sizes a persistent grid by what the kernel takes.
    n_regs, n_spills, metadata = 32, 0, SimpleNamespace(shared=1024)

    def __init__(self, source: Any, target: Any, options: Any, launches: "Launches") -> None:
        self.name: str = source.name
        self._source, self._target, self._options = source, target, options
        self._launches = launches

    @cached_property
    def ttir(self) -> str | None:
        """None if the kernel does not compile with these constants."""
        source, backend = self._source, triton.compiler.make_backend(self._target)
        options, context = backend.parse_options(dict(self._options)), ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        stages: dict[str, Any] = {}
        backend.add_stages(stages, options, source.language)
        functions, modules = backend.get_codegen_implementation(options), backend.get_module_map()
        with suppress(CompilationError):
            module = source.make_ir(self._target, options, functions, modules, context)
            return str(stages["ttir"](module, {}))
        return None

    def run(self, x: int, y: int, z: int, *passed: Any) -> None:
        grid = (operator.index(x), operator.index(y), operator.index(z))
        if min(grid) > 0:
            self._launches.add(self, grid, launch_arguments(self._source, passed)[1])

    def launch_metadata(self, *_: Any) -> None:
        return None

    def _init_handles(self) -> None:
        pass

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        return lambda *arguments: self.run(*[*grid, 1, 1][:3], *[None] * 6, *arguments)


@dataclass(frozen=True)
class LazyLaunch:
    kernel: LazyKernel
    grid: tuple[int, int, int]
    arguments: list[tuple[str, Any]]
    line: int | None
    is_alternative: bool
    """With another of an autotuner's configs than the first."""


class Launches:
    """While `installed`, it hands each launch to `on_launch`, and nothing runs."""

    def __init__(
        self, on_launch: Callable[[LazyLaunch], None], current_line: Callable[[], int | None]
    ) -> None:
        self._on_launch, self._current_line = on_launch, current_line
        self._is_alternative = False

    @contextmanager
    def installed(self, card: Card) -> Iterator[None]:
        """Kernels must be defined inside, since each remembers the compiler that it first found."""
        real = Autotuner.run

        def lazily(source: Any, target: Any, options: Any) -> LazyKernel:
            return LazyKernel(source, target, options, self)

        with (
            patch.object(driver, "_active", StandInDriver(card)),
            patch.object(triton.compiler, "compile", lazily),
            patch.object(Autotuner, "run", lambda tuner, /, *a, **k: self._tune(real, tuner, a, k)),
        ):
            yield

    def add(self, kernel: LazyKernel, grid: tuple[int, int, int], arguments: Any) -> None:
        line = self._current_line()
        self._on_launch(LazyLaunch(kernel, grid, arguments, line, self._is_alternative))

    def _tune(self, run: Any, tuner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Launches with the first config, and with those whose tiles make the largest grids."""
        configs = offered_configs(tuner, args, kwargs)
        tiles = [name for name, value in configs[0].kwargs.items() if type(value) is int]
        smallest = [min(configs, key=lambda c: c.kwargs.get(name, 2**31)) for name in tiles]
        try:
            for config in {id(config): config for config in [configs[0], *smallest]}.values():
                with patch.object(tuner, "configs", [config]):
                    result = run(tuner, *args, **kwargs)
                self._is_alternative = True
        finally:
            self._is_alternative = False
        return result
