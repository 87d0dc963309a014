"""Finds the compiler for a card, and says what to install when there is none."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

from flopsmith.worker.wire import Message

_PROBE = "__global__ void probe(float* x) { *x = 1; }\n"
_OTHER = {"hipcc": "sm_90", "nvcc": "gfx942"}
_REASON_CHARS = 300


class NoCompiler(BaseException):
    """The machine cannot build this. Not an Exception, so that no kernel's fallback hides it."""


@dataclass(frozen=True)
class Compiler:
    program: Path
    target: str

    @property
    def amd(self) -> bool:
        return self.program.name == "hipcc"

    @property
    def home(self) -> Path:
        return self.program.parents[1]

    def target_flags(self, special: bool = False) -> list[str]:
        """`special` is NVIDIA's `a` suffix. Uncompressed, so that kernels' names can be read."""
        if self.amd:
            return [f"--offload-arch={self.target}"]
        number = self.target.removeprefix("sm_").removesuffix("a") + "a" * special
        return [f"-gencode=arch=compute_{number},code=sm_{number}", "--no-compress", "-lineinfo"]

    def compile_device_code(self, source: Path, flags: list[str]) -> str | None:
        """Writes an object beside `source`. Returns the compiler's words if it fails."""
        mode = ["--cuda-device-only", "-c", "-x", "hip"] if self.amd else ["-fatbin"]
        try:
            done = subprocess.run(
                [self.program, *flags, *mode, source, "-o", f"{source}.o"],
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
        """Why it cannot compile even an empty kernel for its target."""
        header = "hip/hip_runtime.h" if self.amd else "cuda_fp16.h"
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cu")
            source.write_text(f"#include <{header}>\n{_PROBE}")
            said = self.compile_device_code(source, self.target_flags())
        if said is None:
            return None
        lines = said.strip().splitlines() or ["no message"]
        reason = next((line for line in lines if "error" in line or "fatal" in line), lines[0])
        return (
            f"{self.program} cannot compile for {self.target} ({reason[:_REASON_CHARS]}). "
            f"{_remedy(self.amd)}, or choose a --target that this one knows."
        )


def missing_compiler(card: Message, on_gpu: bool) -> str | None:
    """What is needed before native code can be built for `card`, or None if nothing is."""
    try:
        return find_compiler(card, on_gpu).fault()
    except NoCompiler as lack:
        return str(lack)


def find_compiler(card: Message, on_gpu: bool) -> Compiler:
    amd = card["vendor"] == "amd"
    name = "hipcc" if amd else "nvcc"
    found = [home / "bin" / name for home in _homes(name) if shutil.which(home / "bin" / name)]
    if not found:
        other = "" if on_gpu else f" For the other vendor, pass --target {_OTHER[name]}."
        raise NoCompiler(
            f"Native code for {card['target']} needs {name}, which was not found. "
            f"{_remedy(amd)}.{other}"
        )
    host = os.environ.get("CXX", "c++")
    if on_gpu and not shutil.which(host.split()[0]):
        raise NoCompiler(
            f"PyTorch links native code with `{host}`, which was not found. Install g++."
        )
    if on_gpu and not shutil.which("ninja", path=search_path()):
        raise NoCompiler("PyTorch builds native code with ninja. Run `pip install ninja`.")
    # A script on the PATH may only forward to a toolkit, and PyTorch needs the toolkit itself.
    header = "include/hip/hip_runtime.h" if amd else "include/cuda_runtime.h"
    whole = (program for program in found if (program.parents[1] / header).exists())
    return Compiler(next(whole, found[0]), card["target"])


def search_path() -> str:
    """With this Python's scripts, because its environment need not be activated."""
    return os.pathsep.join(dict.fromkeys([*os.get_exec_path(), str(Path(sys.executable).parent)]))


def _homes(name: str) -> list[Path]:
    packages = Path(sysconfig.get_path("purelib"))
    if name == "hipcc":
        variables, usual = ("ROCM_HOME", "ROCM_PATH", "HIP_PATH"), [Path("/opt/rocm")]
    else:
        variables = ("CUDA_HOME", "CUDA_PATH")
        usual = [Path("/usr/local/cuda"), *sorted(packages.glob("nvidia/cu[0-9]*"))]
    homes = [Path(os.environ[variable]) for variable in variables if os.environ.get(variable)]
    if program := shutil.which(name, path=search_path()):
        homes += [Path(program).resolve().parents[1], Path(program).parents[1]]
    return homes + usual


def _remedy(amd: bool) -> str:
    if amd:
        return "Install ROCm, or conda-forge's hipcc and hip-runtime-amd, and set ROCM_PATH"
    return "Install the CUDA toolkit and g++, and set CUDA_HOME"
