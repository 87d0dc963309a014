"""Runs the user's app, in a runner: imports it, builds its model and makes its steps."""

import importlib
import json
import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy
import torch
from torch.overrides import TorchFunctionMode

from flopsmith.protocol.failures import Refused
from flopsmith.worker.modules import PROJECT, placed_summary
from flopsmith.worker.no_gpu import Redirect, has_gpu, real_device
from flopsmith.worker.runtime.objects import take_apart

VARIABLES = ".variables.json"
_NO_NETWORK = ("OfflineModeIsEnabled", "LocalEntryNotFoundError", "URLError", "gaierror")


@dataclass(frozen=True)
class App:
    built: tuple[Any, ...]
    """What `build()` returned, the model first."""
    function: Callable[..., Any]
    """The user's `step`."""
    module: str = ""
    """The script's name in `sys.modules`."""

    @classmethod
    def load(cls, folder: Path, entry: str, seed: int = 0) -> Self:
        """Call it, and `step`, within `as_a_script`. A fault of the app raises `Refused`."""
        path, project = folder / entry, folder / PROJECT
        if (folder / VARIABLES).exists():
            os.environ.update(json.loads((folder / VARIABLES).read_text()))
        os.environ["HF_HUB_OFFLINE"] = "1"
        if not has_gpu():  # Another thread would not know that "cuda" means the CPU.
            os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
        script = ".".join(path.relative_to(project).with_suffix("").parts)
        earlier: Any = sys.modules.get(script)
        if not earlier:
            torch.backends.cuda.matmul.allow_tf32 = False
        sys.argv = [str(path)]
        sys.path[:0] = [root for root in map(str, (project, path.parent)) if root not in sys.path]
        _seed(seed)
        loading = nullcontext() if has_gpu() else _TrueDevices()
        with loading, blamed("importing it"):
            module = importlib.import_module(script)
            if earlier:  # Its globals may hold the model, its inputs or a counter.
                earlier.__loader__.exec_module(earlier)
        for name in ("build", "step"):
            if not callable(getattr(module, name, None)):
                raise Refused("runtime", f"it has no function {name}() at its top level.")
        _seed(seed)  # Only a first import may have drawn numbers.
        with loading, blamed("build()"):
            built = module.build()
        built = tuple(built) if isinstance(built, tuple | list) else (built,)
        if not (built and isinstance(built[0], torch.nn.Module)):
            found = type(built[0]).__name__ if built else "an empty tuple"
            message = "It must return a torch.nn.Module, or a tuple that begins with one."
            raise Refused("runtime", f"build() returned {found} in the model's place. {message}")
        return cls(built, module.step, module.__name__)

    @property
    def model(self) -> torch.nn.Module:
        model: torch.nn.Module = self.built[0]
        return model

    def step(self) -> Any:
        return self.function(*self.built)


def tensors_of(outputs: Any) -> list[torch.Tensor]:
    """Those of a step's result, whatever objects hold them."""
    return list(take_apart({"outputs": outputs}, lenient=True).tensors.values())


class _TrueDevices(TorchFunctionMode):
    """Loaders ask where a tensor is, to tell an empty weight from a loaded one."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__self__", None) is torch.Tensor.device:
            return real_device(args[0])
        return func(*args, **(kwargs or {}))


@contextmanager
def as_a_script() -> Iterator[None]:
    """Gradients are on, as in any new process. With no GPU, "cuda" means the CPU."""
    with torch.enable_grad(), nullcontext() if has_gpu() else Redirect("cpu"):
        yield


@contextmanager
def blamed(what: str) -> Iterator[None]:
    """Turns an error in the user's code into `Refused`, with its line and any remedy."""
    try:
        yield
    except Refused:
        raise
    except (Exception, SystemExit) as error:
        raise Refused(
            "runtime", f"{what} failed: {placed_summary(error)}.{_remedy(error)}"
        ) from error


def _remedy(error: BaseException | None) -> str:
    while error:
        if type(error).__name__ in _NO_NETWORK:
            return (
                "\nThe sandbox has no network, and reads only models that are downloaded. Call "
                "build() once outside flopsmith, or run `hf download NAME`."
            )
        if isinstance(error, ModuleNotFoundError):
            return (
                "\nInstall that package beside torch, or name a Python that has it with --python."
            )
        if isinstance(error, FileNotFoundError | PermissionError):
            return (
                "\nThe sandbox shows, read-only, the weights that the script names in a string, "
                "and named files below its folder. Add any other path to FLOPSMITH_SANDBOX_PATHS."
            )
        error = error.__cause__ or error.__context__
    return ""


def _seed(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.manual_seed(seed)
