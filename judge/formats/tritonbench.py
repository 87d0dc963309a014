"""A TritonBench or GEAK file: a kernel, a long line of `#`, and tests that call it."""

import ast
from pathlib import Path

from flopsmith.judge.fences import split_tests
from flopsmith.judge.names import bound_by, unbound
from flopsmith.judge.origin import Origin
from flopsmith.judge.parsing import parse_python
from flopsmith.judge.task_sources import ORIGINAL, Pending, TaskSources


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
        pending=Pending(format="tritonbench", name=path.name, tests=tests, tests_line=tests_line),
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
