"""A TritonBench or GEAK file: a kernel, a long line of `#`, and tests that call it."""

import ast

from flopsmith.formats.task import ORIGINAL, Format, Origin, TaskLocation, TaskSources
from flopsmith.protocol.recording import ImportJob
from flopsmith.pysource.parsing import bound_by, parse_python, unbound
from flopsmith.pysource.protected import split_tests


def _read(given: TaskLocation) -> TaskSources:
    """The tests are recorded as the example of a function is."""
    kernel, tests = split_tests(given.text)
    job = ImportJob("function", given.path.name, tests=tests, tests_line=kernel.count("\n") + 1)
    kernel += _borrowed_imports(kernel, tests)
    origin = Origin.of(FORMAT.name, given.path, tests)
    return TaskSources(
        name=given.path.stem, files={ORIGINAL: kernel}, start=kernel, origin=origin, pending=job
    )


def _borrowed_imports(kernel: str, tests: str) -> str:
    """What the kernel uses and only its tests import. A candidate runs without the tests."""
    try:
        missing, below = unbound(parse_python(kernel)), parse_python(tests).body
    except SyntaxError:
        return ""
    imports = [node for node in below if isinstance(node, ast.Import | ast.ImportFrom)]
    needed = [node for node in imports if missing & set(map(bound_by, node.names))]
    return "".join(f"{ast.unparse(node)}\n" for node in needed)


FORMAT = Format("tritonbench", lambda given: bool(split_tests(given.text)[1]), _read)
