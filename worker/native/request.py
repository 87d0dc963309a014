"""One call of `load_inline` or `load`, as the sources and flags that it asks for."""

import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flopsmith.worker.native.compilers import Compiler

BUILDS_FOLDER = "native"

_IMPLICIT_HEADERS = ["#include <torch/types.h>", "#include <cuda.h>", "#include <cuda_runtime.h>"]
_TARGET_OPTION = re.compile(
    r"(-arch|-code|-gencode|--gpu-architecture|--gpu-code|--generate-code"
    r"|--offload-arch|--amdgpu-target)([= ].*)?"
)


@dataclass(frozen=True)
class Request:
    arguments: dict[str, Any]
    """By name, defaults included."""

    def folder(self) -> Path:
        """The same for the same request, so that a profiler's or sanitizer's run builds nothing."""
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
        return [str(each) for each in ([value] if isinstance(value, str | Path) else value)]


def _without_targets(flags: Iterator[str]) -> Iterator[str]:
    for flag in flags:
        option = _TARGET_OPTION.fullmatch(flag)
        if option is None:
            yield flag
        elif option[2] is None:
            next(flags, None)
