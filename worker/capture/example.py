"""Runs the user's example, in a runner, and notes the calls that it makes of their code."""

import ast
import base64
import os
import re
import runpy
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import triton

from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.recording import EXAMPLE_CLASSES, ExampleError, ExampleReport, ImportJob
from flopsmith.worker.capture.recorder import Enough, Recorder
from flopsmith.worker.modules import import_bound, line_in
from flopsmith.worker.runtime.call_objects import OWN_FILE
from flopsmith.worker.triton_api.exceptions import as_refusal

_SUBJECT = "_flopsmith_subject"
_TESTS_FILE = "test_of_the_file.py"
_REMOVED = re.compile(
    r"have been removed|module 'triton[\w.]*' has no attribute|No module named 'triton\."
    r"|cannot import name '\w+' from 'triton"
)


def record(original: Path, job: ImportJob, seconds: float, on_gpu: bool) -> ExampleReport:
    for name, encoded in job.example_files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(base64.b64decode(encoded))
    example = Path(job.example or _TESTS_FILE).resolve()
    names = {original: job.name, example: job.example_name or job.name}
    caller = example if job.example or job.tests else original
    recorder = Recorder(on_gpu, seconds, job.has_callers, caller)
    try:
        with suppress(Enough), recorder.listening():
            _run(import_bound(original), original, example, job, recorder)
    except SystemExit as leaving:
        if leaving.code:
            recorder.errors.append(leaving)
    except BaseException as error:
        recorder.errors.append(error)
    log = recorder.log
    errors = recorder.errors if log.calls else [*recorder.raised, *recorder.errors]
    first = _explained(errors[0], names) if errors else None
    ending = log.undescribed, recorder.ran_out_of_time, recorder.cut_short
    return ExampleReport(log.calls, log.skipped, log.tensors, log.values, first, *ending)


def _run(
    module: ModuleType, original: Path, example: Path, job: ImportJob, recorder: Recorder
) -> None:
    # In a whole file of kernels, what a call with objects launches is recorded in its place.
    if job.has_callers and (job.function or "triton" not in original.read_text()):
        theirs = dict.fromkeys(["__main__", example.stem], EXAMPLE_CLASSES)
        recorder.places = theirs | {module.__name__: OWN_FILE}
    _replace_everywhere(module, recorder.wrappers(module, job.function))
    if not job.example:
        _write_tests(example, vars(module), job.tests, job.tests_line)
    if not (job.tests or job.example):
        _run_main_block(module, original)
    elif job.tests or not _is_named_as_tests(example):
        sys.argv = [str(example)]
        sys.path.insert(0, str(example.parent))
        runpy.run_path(str(example), run_name="__main__")
    if not recorder.log.calls and "def test" in original.read_text() + example.read_text():
        _run_pytest(example, recorder)


def _write_tests(path: Path, namespace: dict[str, Any], tests: str, first_line: int) -> None:
    """Writes a file's own tests as an example, in which each line keeps its number."""
    sys.modules[_SUBJECT] = subject = ModuleType(_SUBJECT)
    vars(subject)["names"] = {k: v for k, v in namespace.items() if not k.startswith("__")}
    gap = "\n" * max(first_line - 1, 1)
    path.write_text(f"globals().update(__import__({_SUBJECT!r}).names){gap}{tests}")


def _replace_everywhere(module: ModuleType, wrappers: dict[str, Any]) -> None:
    """Rebinds the functions in every module, as a package's `__init__` has imported them."""
    replacements = {id(getattr(module, name)): wrapper for name, wrapper in wrappers.items()}
    for holder in list(sys.modules.values()):
        names = vars(holder) if isinstance(holder, ModuleType) else {}
        names.update({k: replacements[id(v)] for k, v in names.items() if id(v) in replacements})


def _run_main_block(module: ModuleType, original: Path) -> None:
    tree = ast.parse(original.read_text())
    branches = (node for node in tree.body if isinstance(node, ast.If))
    tree.body = [branch for branch in branches if "__main__" in ast.unparse(branch.test)]
    sys.argv = [str(original)]
    with patch.object(module, "__name__", "__main__"):
        exec(compile(tree, original, "exec"), vars(module))


def _is_named_as_tests(path: Path) -> bool:
    is_named = path.name.startswith("test_") or path.stem.endswith("_test")
    return is_named and "def test" in path.read_text()


def _run_pytest(path: Path, recorder: Recorder) -> None:
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    import pytest

    class Failures:
        def pytest_exception_interact(self, call: Any) -> None:
            error = call.excinfo.value
            is_wrapped = type(error).__name__ == "CollectError" and error.__cause__
            recorder.errors.append(error.__cause__ if is_wrapped else error)

    Path("pytest.ini").touch()  # Keeps it from searching the folders above.
    options = ["-q", "-s", "--assert=plain", "--tb=no", "-c", "pytest.ini", "--basetemp=pytest"]
    plugins = [f"-pno:{name}" for name in ("cacheprovider", "faulthandler", "logging")]
    pytest.main([*options, *plugins, str(path)], [Failures()])


def _explained(error: BaseException, names: dict[Path, str]) -> ExampleError:
    """`names` are the user's names for the files, the original first."""
    original, name = next(iter(names.items()))
    refusal = as_refusal(error, original)
    where = None
    for path, file in names.items():
        if (placed := as_refusal(error, path)).line:
            refusal, where = placed, f"{file}, line {placed.line}"
            break
    cause = str(error) if isinstance(error, UsageError) else refusal.message
    message = f"{where or name}: {cause[:600].rstrip('.')}."
    if _REMOVED.search(refusal.message):
        message += (
            f" Triton {triton.__version__} no longer has that. Port the kernel, or name a Python "
            "with an older Triton with --python."
        )
        return ExampleError(message, needs_gpu=False)
    if isinstance(error, ModuleNotFoundError):
        user = next((name for path, name in names.items() if line_in(path, error)), name)
        message = f"{user} needs the package {error.name!r}. Install it beside torch."
    return ExampleError(message, needs_gpu=refusal.code == "not_runnable")
