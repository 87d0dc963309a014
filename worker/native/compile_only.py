"""Compiles device code for a card that is absent, and stands in for the library it would be."""

import ctypes
import io
import re
import shlex
import sysconfig
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, NoReturn

import torch

from flopsmith.worker.native.compilers import BuildRequest, Compiler, NoCompiler
from flopsmith.worker.native.diagnostics import refusal

_ABSENT_HEADER = re.compile(
    r"((?:ATen/hip|c10/hip|hipblas|hipsparse|hipcub|rocwmma|rocprim|thrust)/[\w/]+\.h\w*"
    r"|cu(?:blas|sparse|solver|rand|dnn)\w*\.h|Python\.h)'?:? (?:No such file|file not found)"
)
_BEYOND_HIPRTC = re.compile(
    r"'[^']+' file not found|no \w+ named '\w+' in namespace 'std'"
    r"|(?:undeclared identifier|unknown type name) '(?:hip[A-Z]|__hip_|M_)\w+'"
)
# PyTorch's header of this name needs cuBLAS's and cuSPARSE's, which a bare nvcc lacks.
_LEAN_CONTEXT = """#pragma once
#include <ATen/Context.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>
#define AT_CUDA_CHECK(call) C10_CUDA_CHECK(call)
namespace at::cuda {
cudaDeviceProp* getCurrentDeviceProperties();
cudaDeviceProp* getDeviceProperties(c10::DeviceIndex device);
int warp_size();
}
"""


_OPERATOR_NAMESPACE = re.compile(r"\bTORCH_LIBRARY(?:_FRAGMENT)?\(\s*(\w+)")


def compile_only(request: BuildRequest, compiler: Compiler, folder: Path) -> None:
    """With the flags that PyTorch would use. Raises `Refused` or `NoCompiler`."""
    flags = _flags(request, compiler, folder)
    for name, text in request.device_sources().items():
        source = folder / name
        source.write_text(text)
        said = compiler.compile_device_code(_hipified(source) if compiler.amd else source, flags)
        if said is None:
            continue
        if compiler.name == "hiprtc" and (lack := _BEYOND_HIPRTC.search(said)):
            raise NoCompiler(
                f"The kernel uses more than hiprtc has built in ({lack[0]}). Install ROCm's hipcc."
            )
        if header := _ABSENT_HEADER.search(said):
            raise NoCompiler(
                f"The kernel needs <{header[1]}>, which this machine lacks. Install the library "
                "that it belongs to, or judge the kernel where there is a GPU."
            )
        raise refusal(said, folder)


def _flags(request: BuildRequest, compiler: Compiler, folder: Path) -> list[str]:
    from torch.utils import cpp_extension

    beside_sources = [str(Path(source).parent) for source in request.listed("sources")]
    own = [*request.listed("extra_include_paths"), *beside_sources]
    system = [*cpp_extension.include_paths(), sysconfig.get_path("include")]
    if compiler.amd:
        vendor = [*cpp_extension.COMMON_HIP_FLAGS, *cpp_extension.COMMON_HIPCC_FLAGS]
    else:
        # A CPU build of torch lacks the header that CMake writes for CUDA.
        vendor = [*cpp_extension.COMMON_NVCC_FLAGS, "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"]
        if not (compiler.home / "include/cusparse.h").exists():
            own.append(_lean_headers(folder))
    # PyTorch hands these to a shell.
    asked = shlex.split(" ".join(request.device_flags(compiler)))
    standard = "-std=c++20" if torch.__version__ >= "2.12" else "-std=c++17"
    return [
        f"-DTORCH_EXTENSION_NAME={request.arguments['name']}",
        *(f"-I{path}" for path in own),
        *(f"-isystem{path}" if compiler.amd else f"-isystem={path}" for path in system),
        *vendor,
        *([] if any(flag.startswith("-std=") for flag in asked) else [standard]),
        *asked,
    ]


def _lean_headers(folder: Path) -> str:
    header = folder / "lean/ATen/cuda/CUDAContext.h"
    header.parent.mkdir(parents=True, exist_ok=True)
    header.write_text(_LEAN_CONTEXT)
    return str(folder / "lean")


def _hipified(source: Path) -> Path:
    """As ROCm's PyTorch rewrites it before a build."""
    from torch.utils.hipify.hipify_python import hipify

    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        results = hipify(
            project_directory=str(source.parent),
            output_directory=str(source.parent),
            includes=(),
            extra_files=[str(source)],
            show_progress=False,
            is_pytorch_extension=True,
        )
    return Path(results[str(source)].hipified_path or source)


class _Unloaded:
    """A module, a library or any function in one."""

    def __init__(self, on_call: Callable[[], NoReturn]) -> None:
        self._on_call = on_call

    def __getattr__(self, name: str) -> "_Unloaded":
        if name.startswith("__"):
            raise AttributeError(name)
        return _Unloaded(self._on_call)

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        self._on_call()


def stand_in(request: BuildRequest, folder: Path, on_call: Callable[[], NoReturn]) -> Any:
    """What PyTorch would return: a module, or a path for ctypes beside operators in `torch.ops`."""
    unloaded = _Unloaded(on_call)
    sources = [*request.listed("cpp_sources"), *request.device_sources().values()]
    for namespace in _OPERATOR_NAMESPACE.findall("\n".join(sources)):
        if namespace != "aten":
            setattr(torch.ops, namespace, unloaded)
    if request.arguments["is_python_module"]:
        return unloaded
    path = str(folder / f"{request.arguments['name']}.so")
    _answer_for(path, unloaded)
    return path


def _answer_for(path: str, unloaded: _Unloaded) -> None:
    open_library = ctypes.CDLL.__init__

    class Library(ctypes.CDLL):
        def __getitem__(self, name: str) -> Any:
            return getattr(unloaded, name)

    # On the class, which every way of opening a library goes through.
    def initialise(self: ctypes.CDLL, name: Any, *args: Any, **kwargs: Any) -> None:
        if str(name) == path:
            self.__class__ = Library
            name = None
        open_library(self, name, *args, **kwargs)

    ctypes.CDLL.__init__ = initialise  # type: ignore[method-assign]
