"""Lets a runner compile on while another job times on the GPU. Any other runner is frozen then.

The runner's word is taken for it, which can cost only other jobs' timings some noise: before its
own referee times anything, it is frozen whatever it says.
"""

import mmap
import time
from collections.abc import Iterator
from contextlib import contextmanager

_PAUSED, _COMPILING = 0, 1
_POLL_SECONDS = 0.005

_flags = mmap.mmap(-1, 2)
"""Shared across a fork. Each side writes its own flag before it reads the other's."""


def renew() -> None:
    """A supervisor calls it before it forks its runner."""
    global _flags
    _flags = mmap.mmap(-1, 2)


def pause() -> bool:
    """In the supervisor. False if the runner has to be frozen, as it will not wait by itself."""
    _flags[_PAUSED] = True
    return bool(_flags[_COMPILING])


def resume() -> None:
    _flags[_PAUSED] = False


def set_compiling(is_compiling: bool) -> None:
    """In the runner. On its way back to the GPU, it waits for a pause to end."""
    _flags[_COMPILING] = is_compiling
    while not is_compiling and _flags[_PAUSED]:
        time.sleep(_POLL_SECONDS)


@contextmanager
def compiling(is_compiling: bool = True) -> Iterator[None]:
    """With False, it is for the GPU's work in the midst of a compile."""
    before = bool(_flags[_COMPILING])
    set_compiling(is_compiling)
    try:
        yield
    finally:
        set_compiling(before)
