"""The environment variables that a worker gets: a short list, so that no key is among them."""

import os
import re

from flopsmith.sandbox.interface import Place
from flopsmith.worker.isolation import visible

_SETTINGS = re.compile(
    r"FLOPSMITH_MEMORY_MB|(OMP|MKL|OPENBLAS)_NUM_THREADS|PYTORCH_(CUDA_|HIP_)?ALLOC_CONF"
    r"|TORCH_CUDA_ARCH_LIST|PYTORCH_ROCM_ARCH|CUDA_MODULE_LOADING|TRITON_DEFAULT_FP_FUSION"
    r"|HSA_(OVERRIDE_GFX_VERSION|XNACK|NO_SCRATCH_RECLAIM|ENABLE_\w+)|HIP_FORCE_DEV_KERNARG"
    r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|GPU_DEVICE_ORDINAL"
)
_TOOLCHAIN = re.compile(
    r"PATH|CC|CXX|CUDAHOSTCXX|NVCC_CCBIN|HIP_PLATFORM|HIP_(CLANG|DEVICE_LIB)_PATH|TRITON_\w+_PATH|"
    + "|".join((*visible.TOOLCHAIN_VARIABLES, *visible.SEARCH_PATH_VARIABLES))
)


def worker_environment(scratch: str, place: Place) -> dict[str, str]:
    """For a worker on any machine: settings, but none of this machine's paths."""
    return _matching(_SETTINGS) | {
        **place.variables,
        "HOME": scratch,
        "TMPDIR": scratch,
        "USER": "flopsmith",
        "LANG": "C.UTF-8",
        "PYTHONUNBUFFERED": "1",
        "PYTHONSAFEPATH": "1",
    }


def toolchain_environment() -> dict[str, str]:
    """Where this machine's compilers and libraries are."""
    return {"PATH": os.defpath} | _matching(_TOOLCHAIN)


def _matching(names: re.Pattern[str]) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if names.fullmatch(name)}
