"""Runs the user's example, in a runner, and notes the calls that it makes of their code."""

import ast
import base64
import os
import runpy
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from flopsmith.protocol.recording import ExampleReport, ImportJob
from flopsmith.worker.capture.faults import describe_fault
from flopsmith.worker.capture.recorder import Enough, Recorder
from flopsmith.worker.modules import import_bound

_SUBJECT = "_flopsmith_subject"
_TESTS_FILE = "test_of_the_file.py"


def record(original: Path, job: ImportJob, seconds: float, on_gpu: bool) -> ExampleReport:
    for name, encoded in job.example_files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(base64.b64decode(encoded))
    example = Path(job.example or _TESTS_FILE).resolve()
    names = {original: job.name, example: job.example_name or job.name}
    has_own_file = job.example or job.tests
    caller = example if has_own_file else original
    recorder = Recorder(on_gpu, seconds, job.format == "function", caller)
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
    fault = describe_fault(errors[0], names) if errors else None
    ending = recorder.undescribed, recorder.ran_out_of_time, recorder.cut_short
    return ExampleReport(log.calls, log.skipped, log.tensors, log.values, fault, *ending)


def _run(
    module: ModuleType, original: Path, example: Path, job: ImportJob, recorder: Recorder
) -> None:
    _replace_everywhere(module, recorder.stand_ins(module, job.function))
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
    """Each line keeps the number that it has in the user's file."""
    sys.modules[_SUBJECT] = subject = ModuleType(_SUBJECT)
    vars(subject)["names"] = {k: v for k, v in namespace.items() if not k.startswith("__")}
    gap = "\n" * max(first_line - 1, 1)
    path.write_text(f"globals().update(__import__({_SUBJECT!r}).names){gap}{tests}")


def _replace_everywhere(module: ModuleType, stand_ins: dict[str, Any]) -> None:
    """A package's `__init__` has its own name for a function by now."""
    replacements = {id(getattr(module, name)): each for name, each in stand_ins.items()}
    for holder in list(sys.modules.values()):
        names = vars(holder) if isinstance(holder, ModuleType) else {}
        names.update({k: replacements[id(v)] for k, v in names.items() if id(v) in replacements})


def _run_main_block(module: ModuleType, original: Path) -> None:
    tree = ast.parse(original.read_text())
    tree.body = [
        each
        for each in tree.body
        if isinstance(each, ast.If) and "__main__" in ast.unparse(each.test)
    ]
    sys.argv, name = [str(original)], module.__name__
    try:
        module.__name__ = "__main__"
        exec(compile(tree, original, "exec"), vars(module))
    finally:
        module.__name__ = name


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
