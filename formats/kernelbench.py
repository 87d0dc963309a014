"""A KernelBench file: `Model`, `get_inputs` and `get_init_inputs`."""

import re

from flopsmith.formats.imports import Imports
from flopsmith.formats.task import ORIGINAL, Format, Origin, TaskLocation, TaskSources
from flopsmith.protocol.recording import ImportJob

_SIGNS = (r"class\s+Model\b", r"def\s+get_inputs\b", r"def\s+get_init_inputs\b")


def _detect(given: TaskLocation) -> bool:
    return all(re.search(f"^{sign}", given.text, re.MULTILINE) for sign in _SIGNS)


def _read(given: TaskLocation) -> TaskSources:
    """The start is the model itself, in eager PyTorch, under the name that an answer has."""
    start = re.sub(r"\bModel\b", "ModelNew", re.sub(r"\bModelNew\b", "EarlierAnswer", given.text))
    path = given.path.resolve()
    return TaskSources(
        name=given.path.stem,
        files={ORIGINAL: start, **Imports(path, example=path).of(path)},
        start=start,
        origin=Origin.of(FORMAT.name, given.path),
        pending=ImportJob("kernelbench", given.path.name),
    )


FORMAT = Format("kernelbench", _detect, _read, answer_is_added=True)
