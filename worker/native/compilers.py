"""The compiler for a card, what to install when there is none, and what a build asks of it."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from flopsmith.protocol.machine import Card

_PROBE = "__global__ void probe(float* x) { *x = 1; }\n"
_REASON_CHARS = 300
_TOOLKIT_PARTS = ("include/cuda_runtime.h", "nvvm")
_FOR_NVIDIA = "Install the CUDA toolkit and g++, and set CUDA_HOME"
_FOR_AMD = "Install ROCm (with no card, conda-forge's hip-runtime-amd will do) and set ROCM_PATH"


BUILDS_FOLDER = "native"

_IMPLICIT_HEADERS = ["#include <torch/types.h>", "#include <cuda.h>", "#include <cuda_runtime.h>"]
_TARGET_OPTION = re.compile(
    r"(-arch|-code|-gencode|--gpu-architecture|--gpu-code|--generate-code"
    r"|--offload-arch|--amdgpu-target)([= ].*)?"
)


class NoCompiler(BaseException):
    """The machine cannot build this. Not an Exception, so that no kernel's fallback hides it."""


@dataclass(frozen=True)
class Compiler:
    name: Literal["nvcc", "hipcc", "hiprtc"]
    path: Path
    target: str

    @property
    def amd(self) -> bool:
        return self.name != "nvcc"

    @property
    def home(self) -> Path:
        return self.path.parents[1]

    def target_flags(self, special: bool = False) -> list[str]:
        """Those for uncompressed code, whose kernels can be listed. `special` is NVIDIA's `a`."""
        if self.amd:
            return [f"--offload-arch={self.target}"]
        number = self.target.removeprefix("sm_").removesuffix("a") + "a" * special
        return [f"-gencode=arch=compute_{number},code=sm_{number}", "--no-compress", "-lineinfo"]

    def compile_device_code(self, source: Path, flags: list[str]) -> str | None:
        """Writes an object beside `source`. Returns the compiler's words if it fails."""
        commands: dict[str, list[str | Path]] = {
            "nvcc": [self.path, "-fatbin"],
            "hipcc": [self.path, "--cuda-device-only", "-c"],
            "hiprtc": [sys.executable, "-I", Path(__file__).with_name("hiprtc.py"), self.path],
        }
        try:
            done = subprocess.run(
                [*commands[self.name], *flags, source, "-o", f"{source}.o"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                # hipcc hands over to nvcc wherever it finds one.
                env=os.environ | {"HIP_PLATFORM": "amd"},
                check=False,
            )
        except OSError as error:
            return str(error)
        return done.stdout.decode(errors="replace") if done.returncode else None

    def fault(self) -> str | None:
        """Why it cannot compile even a trivial kernel for its target."""
        header = "hip/hip_runtime.h" if self.amd else "cuda_fp16.h"
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cu")
            source.write_text(f"#include <{header}>\n{_PROBE}")
            said = self.compile_device_code(source, self.target_flags())
        if said is None:
            return None
        lines = said.strip().splitlines() or ["no message"]
        reason = next((line for line in lines if "error" in line or "fatal" in line), lines[-1])
        return (
            f"{self.path} cannot compile for {self.target} ({reason[:_REASON_CHARS]}). "
            f"{_FOR_AMD if self.amd else _FOR_NVIDIA}, or choose a --target that it knows."
        )


def missing_compiler(card: Card, on_gpu: bool) -> str | None:
    """What is needed before native code can be built for `card`, or None if nothing is."""
    try:
        return find_compiler(card, on_gpu).fault()
    except NoCompiler as lack:
        return str(lack)


def find_compiler(card: Card, on_gpu: bool) -> Compiler:
    target, amd = card.target, card.vendor == "amd"
    compiler = _for_amd(target, on_gpu) if amd else _for_nvidia(target)
    if compiler is None:
        name, remedy = ("hipcc", _FOR_AMD) if amd else ("nvcc", _FOR_NVIDIA)
        message = f"Native code for {target} needs {name}, which was not found. {remedy}."
        if amd and not on_gpu and _for_nvidia(target):
            message += " Or pass --target sm_90, since nvcc is here."
        raise NoCompiler(message)
    host = (os.environ.get("CXX") or "c++").split()[0]
    if on_gpu and not shutil.which(host):
        raise NoCompiler(f"PyTorch links native code with `{host}`, which is missing. Install g++.")
    if on_gpu and not shutil.which("ninja", path=search_path()):
        raise NoCompiler("PyTorch builds native code with ninja. Run `pip install ninja`.")
    return compiler


def search_path() -> str:
    """PATH with this Python's scripts, because its environment need not be activated."""
    return os.pathsep.join(dict.fromkeys([*os.get_exec_path(), str(Path(sys.executable).parent)]))


def cuda_homes() -> list[Path]:
    """Where parts of NVIDIA's toolkit may be, the likeliest first."""
    from_pip = sorted(Path(sysconfig.get_path("purelib")).glob("nvidia/cu[0-9]*"))
    return [*_homes("nvcc", "CUDA_HOME", "CUDA_PATH"), Path("/usr/local/cuda"), *from_pip]


def _for_nvidia(target: str) -> Compiler | None:
    homes = [home for home in cuda_homes() if shutil.which(home / "bin/nvcc")]
    # A script on the PATH may only forward to a toolkit, and PyTorch needs the toolkit itself.
    homes.sort(key=lambda home: not any((home / part).exists() for part in _TOOLKIT_PARTS))
    return Compiler("nvcc", homes[0] / "bin/nvcc", target) if homes else None


def _for_amd(target: str, on_gpu: bool) -> Compiler | None:
    homes = _homes("hipcc", "ROCM_HOME", "ROCM_PATH", "HIP_PATH")
    homes += [Path("/opt/rocm"), Path(sys.prefix)]
    programs = (home / "bin/hipcc" for home in homes if shutil.which(home / "bin/hipcc"))
    libraries = (library for home in homes for library in home.glob("lib/libhiprtc.so*"))
    hipcc = next((Compiler("hipcc", path, target) for path in programs), None)
    hiprtc = next((Compiler("hiprtc", path, target) for path in libraries), None)
    if on_gpu or hiprtc is None:
        return hipcc
    # A distribution's hipcc can be older than the card.
    return hiprtc if hipcc is None or hipcc.fault() else hipcc


def _homes(program: str, *variables: str) -> list[Path]:
    homes = [Path(os.environ[variable]) for variable in variables if os.environ.get(variable)]
    if found := shutil.which(program, path=search_path()):
        homes += [Path(found).resolve().parent.parent, Path(found).parent.parent]
    return homes


@dataclass(frozen=True)
class BuildRequest:
    """One call of `load_inline` or `load`."""

    arguments: dict[str, Any]
    """By name, defaults included."""

    def folder(self) -> Path:
        """Where it is built: the same for the same request, so that a profiler builds nothing."""
        asked = repr([self.arguments, self.device_sources()]).encode()
        return Path.cwd() / BUILDS_FOLDER / hashlib.sha256(asked).hexdigest()[:16]

    def device_sources(self) -> dict[str, str]:
        """The text of each CUDA file, under the name that PyTorch gives it."""
        if "sources" in self.arguments:
            paths = map(Path, self.listed("sources"))
            return {path.name: path.read_text() for path in paths if path.suffix in (".cu", ".hip")}
        parts = self.listed("cuda_sources")
        headers = [] if self.arguments.get("no_implicit_headers") else _IMPLICIT_HEADERS
        return {"cuda.cu": "\n".join(headers + parts)} if parts else {}

    def device_flags(self, compiler: Compiler) -> list[str]:
        """Its own flags, with the card's target in place of any that it names."""
        flags = [flag.strip() for flag in self.listed("extra_cuda_cflags")]
        named = " ".join([*flags, os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(".", "")])
        special = compiler.target.removeprefix("sm_").removesuffix("a") + "a" in named
        return [*_without_targets(iter(flags)), *compiler.target_flags(special)]

    def listed(self, name: str) -> list[str]:
        value = self.arguments.get(name) or []
        return list(map(str, [value] if isinstance(value, str | Path) else value))


def _without_targets(flags: Iterator[str]) -> Iterator[str]:
    for flag in flags:
        option = _TARGET_OPTION.fullmatch(flag)
        if option is None:
            yield flag
        elif option[2] is None:
            next(flags, None)
