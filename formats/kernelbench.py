"""A KernelBench file: `Model`, `get_inputs` and `get_init_inputs`."""

import re
from pathlib import Path

from flopsmith.formats.task import ORIGINAL, Origin, TaskSources
from flopsmith.protocol.recording import ImportJob

_SIGNS = (r"class\s+Model\b", r"def\s+get_inputs\b", r"def\s+get_init_inputs\b")


def read_kernelbench(path: Path, text: str) -> TaskSources | None:
    """The start is the model itself, in eager PyTorch, under the name that an answer has."""
    if not all(re.search(f"^{sign}", text, re.MULTILINE) for sign in _SIGNS):
        return None
    start = re.sub(r"\bModel\b", "ModelNew", re.sub(r"\bModelNew\b", "EarlierAnswer", text))
    return TaskSources(
        name=path.stem,
        files={ORIGINAL: start},
        start=start,
        origin=Origin.of("kernelbench", path),
        pending=ImportJob(format="kernelbench", name=path.name),
    )
