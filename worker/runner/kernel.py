"""A kernel's source, made callable."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from flopsmith.worker.modules import import_file
from flopsmith.worker.native.build import CompiledOnly, NoCompiler
from flopsmith.worker.native.import_hook import when_imported
from flopsmith.worker.project import import_bound, is_bound
from flopsmith.worker.refusal import NotBuildable, NotRunnable, Refused
from flopsmith.worker.runtime.calls import Caller
from flopsmith.worker.triton_api.failures import as_refusal


class KernelFile:
    def __init__(self, source: str) -> None:
        data = source.encode()
        self.path = Path.cwd() / f"kernel_{hashlib.sha256(data).hexdigest()[:12]}.py"
        # Runners that compile the same kernel share a folder.
        draft = self.path.with_suffix(f".{os.getpid()}")
        draft.write_bytes(data)
        draft.replace(self.path)

    def load(self) -> Callable[..., Any]:
        if is_bound(self.path.parent):
            return Caller(import_bound(self.path))
        module = import_file(self.path)
        if callable(run := getattr(module, "run", None)):
            return run  # type: ignore[no-any-return]
        if callable(model_class := getattr(module, "ModelNew", None)):
            model = model_class()
            on_gpu = isinstance(model, torch.nn.Module) and torch.cuda.is_available()
            return model.to("cuda") if on_gpu else model  # type: ignore[no-any-return]
        raise Refused("rule", "the file defines neither a function `run` nor a class `ModelNew`")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns whatever the kernel's code raises into a refusal that names its line."""
        try:
            yield
        except Refused:
            raise
        except CompiledOnly as error:
            raise NotRunnable("runtime", f"Native code: {error}.") from error
        except NoCompiler as error:
            raise NotBuildable("compile", str(error)) from error
        except BaseException as error:
            raise as_refusal(error, self.path) from error


def stop_at_native_builds() -> None:
    """For a survey, which can follow only Triton's launches."""

    def stop(*_: Any, **__: Any) -> None:
        raise CompiledOnly("only Triton kernels can be followed without running them")

    when_imported(
        "torch.utils.cpp_extension", lambda module: vars(module).update(load=stop, load_inline=stop)
    )
