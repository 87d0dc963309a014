"""What the judge decides from a kernel's text alone. All else is found by running it."""

import re
from pathlib import PurePosixPath

from flopsmith.files import MAX_SOURCE_BYTES
from flopsmith.formats.registry import format_of
from flopsmith.formats.task import TaskSources
from flopsmith.profiler.roofline import Setup
from flopsmith.protocol.failures import Failure, Note
from flopsmith.protocol.launches import DryRun, named_precision
from flopsmith.protocol.model import region_in
from flopsmith.pysource.parsing import parse_python
from flopsmith.pysource.protected import violation


def unfit_source(source: str) -> Failure | None:
    try:
        size = len(source.encode())
    except UnicodeEncodeError as error:
        return Failure.of("syntax", f"the source is not valid Unicode: {error.reason}")
    if size > MAX_SOURCE_BYTES:
        message = f"the source is {size // 1024} KB; the limit is {MAX_SOURCE_BYTES // 1024}"
        return Failure.of("source_too_large", message)
    return None


def protected_failure(task: TaskSources, setup: Setup, source: str) -> Failure | None:
    """For a change to tests, signatures or code outside the EVOLVE-BLOCK markers."""
    if region_in(setup.task_source) and source != task.start:
        own = {PurePosixPath(name).with_suffix("").parts[:2][-1] for name in task.files}
        for name in own.intersection(re.findall(r"^\s*(?:from|import)\s+(\w+)", source, re.M)):
            message = (
                f"it imports `{name}`, a file of the task's, which will not be there when the "
                "kernel is in the model. Compute the result with Triton and PyTorch alone"
            )
            return Failure.of("protected_region", message)
    functions = [] if format_of(task).answer_is_added else setup.functions
    problem = violation(task.start, source, functions)
    return Failure.of("protected_region", problem) if problem else None


def precision_warnings(setup: Setup, source: str, dry_run: DryRun) -> list[Note]:
    has_fp32_dot = any(dot.precision == "f32" for one in dry_run.launches for dot in one.dots)
    if setup.tf32 or not has_fp32_dot or named_precision(parse_python(source.encode())):
        return []
    text = (
        "Its fp32 `tl.dot` was judged in full precision, as the task asks, but Triton's own "
        'default is TF32. Pass input_precision="ieee" to get this result elsewhere.'
    )
    return [Note("fp32_dot", text)]
