"""A TritonBench or GEAK file: a kernel, a long line of `#`, and tests that call it."""

import ast
from pathlib import Path

from flopsmith.judge.fences import split_tests
from flopsmith.judge.origin import Origin
from flopsmith.judge.parsing import parse_python
from flopsmith.judge.task_sources import ORIGINAL, Pending, TaskSources


def read_tritonbench(path: Path, text: str) -> TaskSources | None:
    kernel, tests = split_tests(text)
    if not tests:
        return None
    kernel += _borrowed_imports(kernel, tests)
    return TaskSources(
        name=path.stem,
        files={ORIGINAL: kernel},
        start=kernel,
        origin=Origin.of("tritonbench", path, tests),
        pending=Pending(format="tritonbench", name=path.name, tests=tests),
    )


def _borrowed_imports(kernel: str, tests: str) -> str:
    """What the kernel uses and only its tests import. A candidate runs without the tests."""
    try:
        nodes, below = list(ast.walk(parse_python(kernel))), parse_python(tests).body
    except SyntaxError:
        return ""
    names = [each for each in nodes if isinstance(each, ast.Name)]
    bound = {_bound_by(each) for each in nodes if isinstance(each, ast.alias)}
    bound |= {each.id for each in names if isinstance(each.ctx, ast.Store)}
    missing = {each.id for each in names} - bound
    imports = [each for each in below if isinstance(each, ast.Import | ast.ImportFrom)]
    needed = [each for each in imports if missing & set(map(_bound_by, each.names))]
    return "".join(f"{ast.unparse(each)}\n" for each in needed)


def _bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]
