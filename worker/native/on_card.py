"""PyTorch's own build, for this card alone and in a folder of its own."""

import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flopsmith.protocol.failures import Refused
from flopsmith.worker.native.compilers import Compiler, cuda_homes, search_path
from flopsmith.worker.native.diagnostics import refusal
from flopsmith.worker.native.request import Request


def build(request: Request, compiler: Compiler, folder: Path, load: Callable[..., Any]) -> Any:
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
    """ATen's CUDA headers need cuSPARSE's, which a bare nvcc lacks and torch's wheels bring."""
    homes = [compiler.home, *cuda_homes()]
    home = next((each for each in homes if (each / "include/cusparse.h").exists()), compiler.home)
    return [] if home == compiler.home else [f"-isystem {shlex.quote(str(home / 'include'))}"]
