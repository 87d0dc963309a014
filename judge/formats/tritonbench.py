"""A TritonBench or GEAK file: a kernel, a long line of `#`, and tests that call it."""

from pathlib import Path

from flopsmith.judge.fences import split_tests
from flopsmith.judge.origin import Origin
from flopsmith.judge.task_sources import ORIGINAL, Pending, TaskSources


def read_tritonbench(path: Path, text: str) -> TaskSources | None:
    kernel, tests = split_tests(text)
    if not tests:
        return None
    return TaskSources(
        name=path.stem,
        files={ORIGINAL: kernel},
        start=kernel,
        origin=Origin.of("tritonbench", path, tests),
        pending=Pending(format="tritonbench", name=path.name, tests=tests),
    )
