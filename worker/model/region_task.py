"""Turns the recorded calls of a region into the files of a task folder."""

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import NamedTuple

from flopsmith.worker.model.region_call import RegionCall, Unfit


class RegionTask(NamedTuple):
    files: dict[str, str]
    """`task.py`, `kernel.py`, `binding.py`, and what the first two import, under `project/`."""
    served: list[int]
    """The calls that the binding's guard admits. The first is always among them."""


def write(
    calls: Sequence[RegionCall],
    app: ModuleType | None = None,
    project: Mapping[str, str] | None = None,
    cuda_graphs: bool = False,
) -> RegionTask:
    """`project` has the user's files that `app` imports, as `project/NAME.py`. Raises `Unfit`."""
    raise Unfit("its task cannot be written yet")
