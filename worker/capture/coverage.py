"""Says which of an example's calls a task leaves out, or holds only in part, and why."""

import itertools
from collections.abc import Iterable
from typing import Literal

from flopsmith.protocol.recording import RecordedCall, SkippedCall

_Call = RecordedCall | SkippedCall
Gap = Literal["unchecked", "partly", "untimed"]

_MOST_SIGNATURES = 8
_MOST_REASONS = 8
_MOST_RANGES = 12


class Coverage:
    def __init__(self, example: str, count: int) -> None:
        """`count` is of all the calls that `example` made."""
        self._example, self._count = example, count
        self._gaps: dict[Gap, dict[tuple[str, str], list[_Call]]] = {}

    def add(self, gap: Gap, call: _Call, reason: str) -> None:
        self._gaps.setdefault(gap, {}).setdefault((call.function, reason), []).append(call)

    def notes(self) -> list[str]:
        unchecked = self._gaps.get("unchecked", {}).values()
        left_out = {number for calls in unchecked for call in calls for number, _ in call.sites}
        checked = set(range(1, self._count + 1)) - left_out
        # The others may be too scattered to list in full.
        which = f": {_counted('call', checked, 4 * _MOST_RANGES)}" * (len(left_out) > _MOST_RANGES)
        heads: dict[Gap, str] = {
            "unchecked": f"Checked {len(checked)} of the {self._count} calls in {self._example}"
            f"{which}. Not checked",
            "partly": "Checked in part",
            "untimed": "Not timed",
        }
        return [f"{head}: {self._listed(gap)}." for gap, head in heads.items() if gap in self._gaps]

    def _listed(self, gap: Gap) -> str:
        groups = sorted(self._gaps[gap].items(), key=lambda pair: _first(*pair[1]))
        parts = [f"{_by_signature(calls)}, because {reason}" for (_, reason), calls in groups]
        if len(groups) > _MOST_REASONS:
            rest = [call for _, calls in groups[_MOST_REASONS:] for call in calls]
            functions = ", ".join(dict.fromkeys(f"`{call.function}`" for call in rest))
            more = f"for {len(groups) - _MOST_REASONS} more reasons"
            parts[_MOST_REASONS:] = [f"{_where(rest)} of {functions}, {more}"]
        return "; ".join(parts)


def _by_signature(calls: list[_Call]) -> str:
    alike: dict[str, list[_Call]] = {}
    for call in sorted(calls, key=_first):
        alike.setdefault(call.signature, []).append(call)
    if len(alike) > _MOST_SIGNATURES:
        return f"{_where(calls)}, with {len(alike)} signatures such as `{next(iter(alike))}`"
    return ", and ".join(f"{_where(group)}, `{signature}`" for signature, group in alike.items())


def _first(*calls: _Call) -> int:
    return min(call.sites[0][0] for call in calls)


def _where(calls: list[_Call]) -> str:
    sites = [site for call in calls for site in call.sites]
    lines = _counted("line", (line for _, line in sites if line))
    return _counted("call", (number for number, _ in sites)) + f" ({lines})" * bool(lines)


def _counted(noun: str, numbers: Iterable[int], most: int = _MOST_RANGES) -> str:
    """Such as "calls 2, 5-9"."""
    ordered = sorted(set(numbers))
    by_run = itertools.groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in by_run]
    ranges = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:most]]
    rest = sum(map(len, runs[most:]))
    more = f" and {rest} more up to {ordered[-1]}" if rest else ""
    return f"{noun}{'s' * (len(ordered) > 1)} {', '.join(ranges)}{more}" if ordered else ""
