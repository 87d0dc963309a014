"""Says why the user's code or its example stopped."""

import re
from pathlib import Path

import triton

from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.recording import Fault
from flopsmith.worker.modules import line_in
from flopsmith.worker.triton_api.exceptions import as_refusal

_REMOVED = re.compile(
    r"have been removed|module 'triton[\w.]*' has no attribute|No module named 'triton\."
    r"|cannot import name '\w+' from 'triton"
)


def describe_fault(error: BaseException, names: dict[Path, str]) -> Fault:
    """`names` are the user's names for the files, the innermost first."""
    refusals = {name: as_refusal(error, path) for path, name in reversed(names.items())}
    placed = ((name, as_refusal(error, path).line) for path, name in names.items())
    where = next((f"{name}, line {line}" for name, line in placed if line), None)
    name = next(iter(names.values()))
    refusal = refusals[name]
    cause = str(error) if isinstance(error, UsageError) else refusal.message
    message = f"{where or name}: {cause[:600].rstrip('.')}."
    if _REMOVED.search(refusal.message):
        message += (
            f" Triton {triton.__version__} no longer has that. Port the kernel, or name a Python "
            "with an older Triton with --python."
        )
        return Fault(message, needs_gpu=False)
    if isinstance(error, ModuleNotFoundError):
        user = next((name for path, name in names.items() if line_in(path, error)), name)
        message = f"{user} needs the package {error.name!r}. Install it beside torch."
    return Fault(message, needs_gpu=refusal.code == "not_runnable")
