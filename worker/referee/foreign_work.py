"""Holds a call's GPU trace against what was seen of the same call on the host."""

import re
from collections import Counter

from flopsmith.worker.refusal import Refused
from flopsmith.worker.wire import Message

_KERNELS_AN_OPERATOR = 4
_FILL = re.compile(r"Memset|FillBuffer|fillBuffer")
_FILL_OR_COPY = re.compile(r"Memcpy|FillFunctor|arange|[Cc]opy")
_TO_THE_HOST = re.compile(r"DtoH|DeviceToHost")


def require_no_foreign_work(
    lap: Message, seen: Message, library_calls: bool, excused: Counter[str] | None = None
) -> None:
    """`seen` is from a watched call at this shape, whose operators have all been allowed."""
    if lap["kernels"] is None:
        return
    foreign = Counter[str](lap["foreign"])
    if excused and not seen["native"]:
        foreign -= excused
    if (name := _first_unexplained(foreign, seen, library_calls)) is not None:
        raise Refused(
            "rule",
            f"the GPU ran `{name[:80]}`, which is no kernel of the candidate's, nor a fill or a "
            "copy that it asked PyTorch for. A library may not do the work",
        )
    if len(lap["kernels"]) == len(lap["foreign"]) and (seen["launches"] or seen["native"]):
        raise Refused("rule", "`run` returned without launching a kernel of its own")


def unexplained_work(laps: list[Message], seen: Message, library_calls: bool) -> Counter[str]:
    """The foreign kernels of the laps that would be refused, each as often as in one lap."""
    work = Counter[str]()
    for foreign in (Counter[str](lap["foreign"]) for lap in laps):
        if _first_unexplained(foreign, seen, library_calls) is not None:
            work |= foreign
    return work


def _first_unexplained(foreign: Counter[str], seen: Message, library_calls: bool) -> str | None:
    names = [name for name in foreign.elements() if not _FILL.search(name)]
    if not (seen["computed"] or seen["on_constants"]):
        for name in names:
            # Native code is not veiled, so it must not bring the data to the host at all.
            if not _FILL_OR_COPY.search(name) or (seen["native"] and _TO_THE_HOST.search(name)):
                return name
    # A convolution alone may run a dozen kernels.
    if not library_calls and len(names) > _KERNELS_AN_OPERATOR * seen["writes"]:
        return names[0]
    return None
