"""Takes charge of the native builds that a kernel asks PyTorch for, and notes their kernels."""

import ctypes
import fcntl
import functools
import importlib.util
import inspect
import os
import re
import shlex
import struct
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from flopsmith.protocol.failures import Refused
from flopsmith.protocol.machine import Card
from flopsmith.worker.native.compile_only import compile_only, stand_in
from flopsmith.worker.native.compilers import (
    BuildRequest,
    Compiler,
    NoCompiler,
    cuda_homes,
    find_compiler,
    search_path,
)
from flopsmith.worker.native.diagnostics import ORIGIN, refusal

_ELF_64 = b"\x7fELF\x02"
_NVIDIA, _AMD = 190, 224
_SYMBOL_TABLES = (2, 11)
_NVIDIA_ENTRY_POINT = 0x10
_AMD_DESCRIPTOR = ".kd"


class CompiledOnly(BaseException):
    """Native code was called with no card to run it. No `except Exception` can hide that."""


class Builds:
    """The native builds of one process."""

    def __init__(self, card: Card, on_gpu: bool) -> None:
        self.count = 0
        """How many were asked for, failed ones too."""
        self._card, self._on_gpu = card, on_gpu
        self._kernels: set[str] = set()

    def owns(self, traced_name: str) -> bool:
        """Whether a kernel in the GPU's trace was compiled from the kernel file's own source."""
        return _canonical(traced_name) in self._kernels

    def _take_over(self, cpp_extension: ModuleType) -> None:
        for name in ("load_inline", "load"):
            real = inspect.unwrap(getattr(cpp_extension, name))
            setattr(cpp_extension, name, self._watched(real))

    def _watched(self, load: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(load)
        def watched(*args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(load).bind(*args, **kwargs)
            call.apply_defaults()
            return self._build(BuildRequest(call.arguments), load)

        return watched

    def _build(self, request: BuildRequest, load: Callable[..., Any]) -> Any:
        self.count += 1
        compiler = find_compiler(self._card, self._on_gpu)
        folder = request.folder()
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "flock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Unlike a lock file, this ends with its process.
            (folder / ORIGIN).write_bytes(_calling_file())
            try:
                if self._on_gpu:
                    library = _build_with_pytorch(request, compiler, folder, load)
                else:
                    compile_only(request, compiler, folder)
                    library = stand_in(request, folder, self._cannot_run)
            except Refused as refusal:
                # An error with no line may be the compiler's own.
                if refusal.line is None and (fault := compiler.fault()):
                    raise NoCompiler(fault) from None
                raise
            self._kernels |= _kernels_in(folder)
        return library

    def _cannot_run(self) -> NoReturn:
        if not self._kernels:
            raise Refused(
                "no_launch",
                "the native code has no `__global__` kernel that is ever launched. Its own "
                "kernels must do the work, not ATen, a vendor's library or the host.",
            )
        raise CompiledOnly(f"compiled for {self._card.target}, not run")


def watch_builds(card: Card, on_gpu: bool) -> Builds:
    """Takes over `load` and `load_inline` for good. Builds go under the working folder."""
    builds = Builds(card, on_gpu)
    when_imported("torch.utils.cpp_extension", builds._take_over)
    return builds


def _calling_file() -> bytes:
    """The text of the nearest caller that has a file and is not this one."""
    stack = traceback.walk_stack(inspect.currentframe())
    files = (Path(frame.f_code.co_filename) for frame, _ in stack)
    caller = next((file for file in files if file != Path(__file__) and file.is_file()), None)
    return caller.read_bytes() if caller else b""


def _build_with_pytorch(
    request: BuildRequest, compiler: Compiler, folder: Path, load: Callable[..., Any]
) -> Any:
    """PyTorch's own build, for this card alone and in a folder of its own."""
    from torch.utils import cpp_extension

    os.environ["PATH"] = search_path()
    if compiler.amd:
        os.environ["PYTORCH_ROCM_ARCH"] = compiler.target  # Added to any target in the flags.
    else:
        cpp_extension.CUDA_HOME = str(compiler.home)
    (folder / "lock").unlink(missing_ok=True)  # PyTorch would wait for ever on a killed build's.
    headers = [] if compiler.amd else _library_headers(compiler)
    settings = {
        "build_directory": str(folder),
        "extra_cuda_cflags": [*request.device_flags(compiler), *headers],
        "extra_cflags": [*request.listed("extra_cflags"), *headers],
        "keep_intermediates": True,
        "verbose": False,  # Or the compiler's words are printed and not raised.
    }
    try:
        return load(**request.arguments | settings)
    except RuntimeError as error:
        raise refusal(str(error), folder) from None
    except (ImportError, OSError) as error:
        cause = str(error.__cause__ or error).replace(f"{folder}/", "")
        raise Refused("compile", f"the native code builds but does not load: {cause}") from None


def _library_headers(compiler: Compiler) -> list[str]:
    # ATen's CUDA headers need cuSPARSE's, which a bare nvcc lacks and torch's wheels bring.
    homes = [compiler.home, *cuda_homes()]
    home = next((home for home in homes if (home / "include/cusparse.h").exists()), compiler.home)
    return [] if home == compiler.home else [f"-isystem {shlex.quote(str(home / 'include'))}"]


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Acts on a module once it is imported, so that code which never needs it pays nothing."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action
        self._searching = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            self._action(module)

        spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


def _kernels_in(folder: Path) -> set[str]:
    """Each `__global__` function, mangled and demangled, in the form that `_canonical` gives.

    From the objects, because a library also holds the kernels of whatever it links statically.
    """
    names: set[str] = set()
    for path in folder.glob("*.o"):
        data = path.read_bytes()
        for image in re.finditer(_ELF_64, data):
            with suppress(struct.error, ValueError, IndexError):  # The four bytes, by chance.
                names.update(_entry_points(data, image.start()))
    return {_canonical(spelling) for name in names for spelling in (name, _demangled(name))}


def _canonical(name: str) -> str:
    """Without spaces, in which demanglers differ, or the suffix of an AMD kernel's descriptor."""
    return name.removesuffix(" [clone .kd]").removesuffix(_AMD_DESCRIPTOR).replace(" ", "")


def _entry_points(data: bytes, start: int) -> Iterator[str]:
    machine, table_at, header_size, count = struct.unpack_from("<18xH20xQ10xHH", data, start)
    if machine not in (_NVIDIA, _AMD):
        return
    sections = [
        struct.unpack_from("<4xI16xQQI", data, start + table_at + index * header_size)
        for index in range(count)
    ]
    for kind, offset, size, link in sections:
        if kind not in _SYMBOL_TABLES:
            continue
        symbols = data[start + offset : start + offset + size]
        for name_at, flags in struct.iter_unpack("<IxB18x", symbols):
            first = start + sections[link][1] + name_at
            name = data[first : data.index(0, first)].decode()
            if name.endswith(_AMD_DESCRIPTOR) if machine == _AMD else flags & _NVIDIA_ENTRY_POINT:
                yield name.removesuffix(_AMD_DESCRIPTOR)


def _demangled(name: str) -> str:
    """As PyTorch's profiler demangles it."""
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_void_p
    address = demangle(name.encode(), None, None, None)
    if not address:
        return name
    text = ctypes.string_at(address).decode()
    ctypes.CDLL(None).free(ctypes.c_void_p(address))
    return text
