"""A kernel's source, made callable."""

import hashlib
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from flopsmith.protocol.failures import Refused
from flopsmith.protocol.recording import MODE_NAME
from flopsmith.worker.modules import import_as, import_bound, import_file, is_bound, write_files
from flopsmith.worker.native.build import CompiledOnly, when_imported
from flopsmith.worker.native.compilers import NoCompiler
from flopsmith.worker.runner.preparing import with_its_prepare
from flopsmith.worker.runtime.calls import Caller
from flopsmith.worker.training import as_described
from flopsmith.worker.triton_api.compiles import watch_torch_compile
from flopsmith.worker.triton_api.exceptions import as_refusal

_WORKER_FOLDER = str(Path(__file__).parents[1])


class KernelFile:
    def __init__(self, source: str) -> None:
        data = source.encode()
        self.path = Path.cwd() / f"kernel_{hashlib.sha256(data).hexdigest()[:12]}.py"
        # Runners that compile the same kernel share a folder.
        draft = self.path.with_suffix(f".{os.getpid()}")
        draft.write_bytes(data)
        draft.replace(self.path)

    def load(self, weights: Mapping[str, int] | None = None) -> Callable[..., Any]:
        """`weights` are those that it may prepare, as `Configure` has them."""
        if is_bound(self.path.parent):
            caller = Caller(module := import_bound(self.path))
            torch.set_default_device(None)  # A call says if it needs what the import has set.
            return with_its_prepare(module, caller, weights)
        module = import_file(self.path)
        if callable(run := getattr(module, "run", None)):
            return with_its_prepare(module, run, weights)
        if callable(model_class := getattr(module, "ModelNew", None)):
            model = model_class()
            on_gpu = isinstance(model, torch.nn.Module) and torch.cuda.is_available()
            return model.to("cuda") if on_gpu else model  # type: ignore[no-any-return]
        raise Refused(
            "no_entry_point", "the file defines neither a function `run` nor a class `ModelNew`"
        )

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns whatever the kernel's code raises into a refusal that names its line."""
        try:
            yield
        except Refused:
            raise
        except CompiledOnly as error:
            raise Refused("not_runnable", f"Native code: {error}.") from error
        except NoCompiler as error:
            raise Refused("needs_compiler", str(error)) from error
        except BaseException as error:
            if is_ours(error, self.path):
                raise
            raise as_refusal(error, self.path) from error


def is_ours(error: BaseException, theirs: Path) -> bool:
    """Whether it looks like a slip in flopsmith's code, with no file at `theirs` on the way."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_a_slip = isinstance(error, LookupError | NameError | AssertionError | AttributeError)
    has_theirs = any(Path(file).is_relative_to(theirs) for file in files)
    return is_a_slip and not has_theirs and files[-1].startswith(_WORKER_FOLDER)


def stop_at_native_builds() -> None:
    """Ends a dry run at a native build: it can follow only Triton's launches."""

    def stop(*_: Any, **__: Any) -> None:
        raise CompiledOnly("only Triton kernels can be followed without running them")

    when_imported(
        "torch.utils.cpp_extension", lambda module: vars(module).update(load=stop, load_inline=stop)
    )


def peer_source(files: dict[str, str], options: dict[str, bool]) -> str:
    call = f"compiled_reference({files!r}, {options!r})"
    return f"from {__name__} import compiled_reference\nrun = {call}\n"


def compiled_reference(files: dict[str, str], options: dict[str, bool]) -> Callable[..., Any]:
    """With Inductor's `options`. It keeps nothing that an earlier compile has chosen."""
    from torch._inductor import config, utils

    folder = Path.cwd()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(prefix="inductor-", dir=folder)
    torch.compiler.reset()
    utils.clear_caches()
    watch_torch_compile()
    # After an idle minute its pool of processes shuts down. A runner is frozen while it waits, so
    # that falls together with the next compile, whose new pool can then deadlock.
    config.compile_threads = 1
    write_files(folder, files)
    sys.path.append(str(folder))
    task = import_file(folder / "task.py")

    def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function, options=dict(options), dynamic=False)

    if isinstance(task.reference, str):
        return Caller(import_as(folder / task.reference, getattr(task, "MODULE", None)), compiled)
    if hasattr(task, MODE_NAME):
        return as_described(task.reference, compiled)
    return compiled(task.reference)
