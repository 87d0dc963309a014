"""A TritonBench or GEAK file: a kernel, a long line of `#`, and tests that call it."""

import ast
from pathlib import Path

from flopsmith.formats.task import ORIGINAL, Origin, TaskSources
from flopsmith.protocol.recording import ImportJob
from flopsmith.pysource.parsing import bound_by, parse_python, unbound
from flopsmith.pysource.protected import split_tests


def read_tritonbench(path: Path, text: str) -> TaskSources | None:
    kernel, tests = split_tests(text)
    if not tests:
        return None
    tests_line = kernel.count("\n") + 1
    kernel += _borrowed_imports(kernel, tests)
    return TaskSources(
        name=path.stem,
        files={ORIGINAL: kernel},
        start=kernel,
        origin=Origin.of("tritonbench", path, tests),
        pending=ImportJob(format="tritonbench", name=path.name, tests=tests, tests_line=tests_line),
    )


def _borrowed_imports(kernel: str, tests: str) -> str:
    """What the kernel uses and only its tests import. A candidate runs without the tests."""
    try:
        missing, below = unbound(parse_python(kernel)), parse_python(tests).body
    except SyntaxError:
        return ""
    imports = [each for each in below if isinstance(each, ast.Import | ast.ImportFrom)]
    needed = [each for each in imports if missing & set(map(bound_by, each.names))]
    return "".join(f"{ast.unparse(each)}\n" for each in needed)
