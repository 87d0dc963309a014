"""Triton's own launch path, with a stand-in where the driver would be.

Everything up to the moment of launch is Triton's code, so a kernel is specialised, compiled and
cached on disk exactly as it would be on the card.
"""

import operator
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import CompiledKernel
from triton.runtime import _allocation, driver
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from flopsmith.protocol.machine import Card
from flopsmith.worker.triton_api.hooks import first_that_fits, offered_configs

AMD_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")
MAX_GRID_YZ = 65535
_MAX_THREADS = 1024
# The stream, the function, two kinds of metadata and two hooks come before a kernel's arguments.
_LAUNCHER_PREAMBLE = 6
_ASM_CONSTRAINTS = re.compile(r' asm [a-z ]*"[^"]*", "([^"]*)"')
_PTX_REGISTERS, _AMDGCN_REGISTERS = frozenset("bcdfhlq"), frozenset("asv")


class ForeignAssembly(Exception):
    """Inline assembly names a kind of register that only the other vendor's cards have."""


@dataclass(frozen=True)
class Binary:
    """A compiled kernel."""

    key: str
    name: str
    ttir: str
    """Empty for a kernel in Gluon, which skips that stage."""
    assembly: str
    """PTX or AMDGCN."""
    cubin: bytes | None
    shared_bytes: int
    warp_size: int
    options: dict[str, int]


@dataclass(frozen=True)
class CapturedLaunch:
    """A launch that would have happened."""

    binary: Binary
    grid: tuple[int, int, int]
    constants: dict[str, Any]
    arguments: list[tuple[str, Any]]
    """Those that reach the compiled code, by name, with tuples flattened."""


@dataclass(frozen=True)
class LaunchError:
    """An error from a launch, kept because the candidate may swallow it."""

    kernel: str
    error: Exception
    line: int | None


class OfflineTriton:
    """While `installed`, launches are compiled for `card` and handed to `on_launch`."""

    def __init__(
        self,
        card: Card,
        on_launch: Callable[[CapturedLaunch], None],
        current_line: Callable[[], int | None],
        builds_launchers: bool = False,
    ) -> None:
        self._builds_launchers = builds_launchers
        self.errors: list[LaunchError] = []
        self.autotuned: dict[str, str] = {}
        """The config taken, for each kernel that had a choice."""
        self._card = card
        self._on_launch = on_launch
        self._current_line = current_line

    @contextmanager
    def installed(self) -> Iterator[None]:
        jit_run, autotuner_run = JITFunction.run, Autotuner.run
        replacements = (
            (driver, "_active", StandInDriver(self._card)),
            (JITFunction, "run", lambda fn, /, *a, **k: self._watch(jit_run, fn, a, k)),
            (Autotuner, "run", lambda fn, /, *a, **k: self._first_fit(autotuner_run, fn, a, k)),
            (CompiledKernel, "_init_handles", lambda kernel: self._load(kernel)),
        )
        with ExitStack() as stack:
            for owner, name, replacement in replacements:
                stack.enter_context(patch.object(owner, name, replacement))
            yield

    def _watch(self, run: Any, fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            return run(fn, *args, **kwargs)
        except Exception as error:
            self.errors.append(LaunchError(fn.__name__, error, self._current_line()))
            raise

    def _first_fit(self, run: Any, tuner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if len(tuner.configs) == 1:
            return run(tuner, *args, **kwargs)
        configs, earlier = offered_configs(tuner, args, kwargs), len(self.errors)

        def launch(config: Any) -> Any:
            del self.errors[earlier:]  # Those of a config that was passed over.
            self.autotuned[tuner.base_fn.__name__] = str(config)
            return run(tuner, *args, **kwargs)

        return first_that_fits(tuner, configs, launch)

    def _load(self, kernel: Any) -> None:
        if kernel._run is not None:
            return
        metadata = kernel.metadata
        if metadata.shared > self._card.shared_bytes:
            raise OutOfResources(metadata.shared, self._card.shared_bytes, "shared memory")
        threads = metadata.num_warps * metadata.warp_size
        if threads > _MAX_THREADS:
            raise OutOfResources(threads, _MAX_THREADS, "threads")
        _require_own_assembly(kernel.asm["llir"], self._card)
        names = ("num_warps", "num_stages", *AMD_OPTIONS)
        binary = Binary(
            key=kernel.hash,
            name=kernel.name,
            ttir=kernel.asm.get("ttir", ""),
            assembly=kernel.asm.get("ptx") or kernel.asm["amdgcn"],
            cubin=kernel.asm.get("cubin"),
            shared_bytes=metadata.shared,
            warp_size=metadata.warp_size,
            options={name: getattr(metadata, name) for name in names if hasattr(metadata, name)},
        )
        kernel.n_regs, kernel.n_spills = register_use(binary)
        kernel._run = partial(self._launch, kernel, binary)
        if self._builds_launchers:
            _build_launcher(kernel, self._card)

    def _launch(self, kernel: Any, binary: Binary, x: int, y: int, z: int, *rest: Any) -> None:
        grid = (operator.index(x), operator.index(y), operator.index(z))
        if min(grid) <= 0:
            return
        if binary.cubin and max(grid[1:]) > MAX_GRID_YZ:
            raise OutOfResources(max(grid[1:]), MAX_GRID_YZ, "programs on grid axis 1 or 2")
        if scratch := getattr(kernel.metadata, "global_scratch_size", 0):
            _allocation._allocator.get()(scratch, kernel.metadata.global_scratch_align, 0)
        self._on_launch(CapturedLaunch(binary, grid, *launch_arguments(kernel.src, rest)))


def launch_arguments(
    source: Any, passed: Sequence[Any]
) -> tuple[dict[str, Any], list[tuple[str, Any]]]:
    """The constants and the run-time arguments, from what a launcher gets after its grid."""
    bound = list(zip(source.fn.params, passed[_LAUNCHER_PREAMBLE:], strict=False))
    constants = {param.name: value for param, value in bound if param.is_constexpr}
    arguments = [
        (param.name, leaf)
        for param, value in bound
        for leaf in _run_time_leaves(source.signature[param.name], value)
    ]
    return constants, arguments


def _require_own_assembly(llir: str, card: Card) -> None:
    """LLVM leaves such a statement out, and Triton returns the kernel as if it had compiled."""
    foreign = _PTX_REGISTERS if card.vendor == "amd" else _AMDGCN_REGISTERS
    for constraints in _ASM_CONSTRAINTS.findall(llir):
        for constraint in constraints.split(","):
            if constraint.lstrip("=+&") in foreign:
                raise ForeignAssembly(constraint)


def _build_launcher(kernel: Any, card: Card) -> None:
    """Builds the C launcher that Triton 3.6 needs for each signature, outside any GPU lease."""
    vendor, name = ("amd", "HIPLauncher") if card.vendor == "amd" else ("nvidia", "CudaLauncher")
    with suppress(Exception):  # The real launch builds it then, or says why it cannot.
        launcher = getattr(import_module(f"triton.backends.{vendor}.driver"), name)
        launcher(kernel.src, kernel.metadata)


def stand_in_for(card: Card) -> None:
    """For the rest of this process, Triton believes in `card`."""
    driver.set_active(StandInDriver(card))


def exhausted_resource(error: Exception) -> tuple[str, int, int] | None:
    """What a launch ran out of, how much it needs and how much there is."""
    return (error.name, error.required, error.limit) if isinstance(error, OutOfResources) else None


def register_use(binary: Binary) -> tuple[int, int]:
    """Registers and spilled 32-bit words of one thread, as the driver would report them."""
    if binary.cubin is None:
        scratch = _figure(r"\.private_segment_fixed_size:\s*", binary.assembly)
        return _figure(r"\.vgpr_count:\s*", binary.assembly), scratch // 4
    usage = _resource_usage(binary.cubin).partition(f"Function {binary.name}:")[2]
    return _figure("REG:", usage), (_figure("STACK:", usage) + _figure("LOCAL:", usage)) // 4


def _figure(label: str, text: str) -> int:
    return int(re.findall(label + r"(\d+)", text)[0])


@cache
def _resource_usage(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _run_time_leaves(kind: Any, value: Any) -> Iterator[Any]:
    if isinstance(kind, tuple):
        for inner_kind, inner in zip(kind, value, strict=True):
            yield from _run_time_leaves(inner_kind, inner)
    elif kind != "constexpr":
        yield value


class StandInDriver:
    """Answers Triton's questions about a card that is not there."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self.utils = self

    def get_current_target(self) -> Any:
        target = self._card.target
        if self._card.vendor == "nvidia":
            return GPUTarget("cuda", int(target.removeprefix("sm_")), 32)
        return GPUTarget("hip", target, 64 if target.startswith("gfx9") else 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)

    def get_device_properties(self, device: int | None) -> dict[str, int]:
        return {
            "max_shared_mem": self._card.shared_bytes,
            "multiprocessor_count": self._card.units,
            "max_num_regs": 65536,
            "max_threads_per_sm": 2048,
            "warpSize": self.get_current_target().warp_size,
        }
