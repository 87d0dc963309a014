"""Times the host's part of a call, for the candidate and its rivals in turns."""

import secrets
from collections import defaultdict
from collections.abc import Mapping

from flopsmith.worker.referee.checked_call import CheckedCall
from flopsmith.worker.referee.contenders import KernelContender

_TURNS = 6
"""The fewest that give a 95% interval."""
_CALLS_A_TURN = 16
_MATTERS_FROM = 0.5
"""A host time under this share of the device time sets no pace, in any process."""
_random = secrets.SystemRandom()


def time_hosts(
    call: CheckedCall,
    kernels: Mapping[str, KernelContender],
    device_us: Mapping[str, float],
    calls: int,
) -> dict[str, list[float]]:
    """Each kernel's turns. A first, of `calls` calls, is the only one if the GPU sets the pace."""
    first = {name: kernel.host_us(call, calls) for name, kernel in kernels.items()}
    if len(kernels) == 1 or all(us < _MATTERS_FROM * device_us[n] for n, us in first.items()):
        return {name: [us] for name, us in first.items()}
    turns: dict[str, list[float]] = defaultdict(list)
    for _ in range(_TURNS):
        for name in _random.sample(list(kernels), len(kernels)):
            turns[name].append(kernels[name].host_us(call, min(calls, _CALLS_A_TURN)))
    return dict(turns)
