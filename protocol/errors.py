"""Errors that end a command. None of them is a candidate's fault."""

import traceback
from typing import Self


class FlopsmithError(Exception):
    """A problem that is not a candidate's. The message names the cause and the remedy."""

    exit_code = 4


class UsageError(FlopsmithError):
    """Bad flags, a bad file or a bad task."""

    exit_code = 2


class EnvironmentFault(FlopsmithError):
    """Something outside flopsmith is missing or broken: an engine, a key, a GPU."""


class InternalError(FlopsmithError):
    """A bug in flopsmith."""

    @classmethod
    def of(cls, error: BaseException, process: str) -> Self:
        where = "".join(traceback.format_exception(error, limit=-4)[1:]).rstrip()
        return cls(
            f"flopsmith's own code failed in {process}. This is a bug in flopsmith, not in the "
            f"kernel: please report it with these lines.\n{where}"
        )


class Disturbed(Exception):
    """A request could not be answered, but may be in a new referee."""


def is_out_of_memory(cause: object) -> bool:
    """Whether an error or its text says that the GPU was full, which other jobs may have caused.

    PyTorch, Triton and the driver each have their own type for it, and none crosses a process.
    """
    return "out of memory" in str(cause)
