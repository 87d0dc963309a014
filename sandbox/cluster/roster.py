"""Which of a cluster's nodes get workers, and what can be said of their isolation."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence

from flopsmith.protocol.codec import Message
from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.sandbox.interface import Isolation

Examine = Callable[[list[str]], list[Message]]
"""From the ids of nodes to their reports."""

_CPUS_A_WORKER = 2


class Roster:
    """The first look settles what is promised. A node that joins later must keep that promise."""

    def __init__(self, nodes: Sequence[Message], examine: Examine) -> None:
        self._resource = "gpus" if any(node["gpus"] for node in nodes) else "cpus"
        self._alive: list[Message] = []
        self._left_out: dict[str, str] = {}
        self._admitted: set[str] = set()
        found = self._examine_new(nodes, examine)
        if not found:
            raise EnvironmentFault(f"No node of the Ray cluster can run a worker. {self.reasons()}")
        able = [each for each in found.values() if each.admits_model_code] or [*found.values()]
        self.isolation = _weakest(able, left_out=len(self._alive) - len(able))
        self._open_gaps = {gap for each in able for gap in each.gaps}
        self._admit(found)
        smallest = min(node["cpus"] for node in self._usable())
        self._share = 1 if self._resource == "gpus" else min(smallest, _CPUS_A_WORKER)

    def update(self, nodes: Sequence[Message], examine: Examine) -> None:
        self._admit(self._examine_new(nodes, examine))

    def ids(self) -> list[str]:
        return [node["id"] for node in self._usable()]

    def needs(self) -> Message:
        """What one worker reserves, as Ray's options."""
        return {"num_cpus": 0, f"num_{self._resource}": self._share}

    def capacity(self) -> int:
        return sum(node[self._resource] // self._share for node in self._usable())

    def keeps_promise(self, isolation: Isolation) -> bool:
        return set(isolation.gaps) <= self._open_gaps

    def leave_out(self, node: str, reason: str) -> None:
        name = next((each["name"] for each in self._alive if each["id"] == node), "")
        self._left_out[node] = f"Node {node[:8]} ({name}) is left out: {reason}"
        logging.getLogger(__name__).warning("%s", self._left_out[node])

    def reasons(self) -> str:
        none = f"None that is alive has {self._resource[:3].upper()}s. Check `ray status`."
        return "\n".join(list(self._left_out.values())[-3:]) or none

    def _usable(self) -> list[Message]:
        usable = self._admitted - self._left_out.keys()
        return [node for node in self._alive if node["id"] in usable]

    def _examine_new(self, nodes: Sequence[Message], examine: Examine) -> dict[str, Isolation]:
        self._alive = [node for node in nodes if node[self._resource]]
        known = self._admitted | self._left_out.keys()
        new = [node["id"] for node in self._alive if node["id"] not in known]
        found = {}
        for node, report in zip(new, examine(new), strict=True):
            if trouble := report.get("place_lost") or report.get("worker_lost"):
                self.leave_out(node, trouble)
            elif missing := ", ".join(report["reply"]["missing"]):
                self.leave_out(node, f"it lacks {missing}. Install that there, or pass --python.")
            else:
                found[node] = Isolation(**report["isolation"])
        return found

    def _admit(self, found: dict[str, Isolation]) -> None:
        for node, isolation in found.items():
            if self.keeps_promise(isolation):
                self._admitted.add(node)
            else:
                self.leave_out(node, f"it has {isolation.means}, which is less than the others.")


def _weakest(nodes: Sequence[Isolation], left_out: int) -> Isolation:
    weakest = max(nodes, key=lambda each: len(each.gaps))
    count = f"{len(nodes)} node{'s' * (len(nodes) > 1)}"
    count += f", {left_out} left out" if left_out else ""
    gaps = tuple(
        gap if number == len(nodes) else f"On {number} of {len(nodes)} nodes: {gap}"
        for gap, number in Counter(gap for each in nodes for gap in each.gaps).items()
    )
    return Isolation("ray", f"{count}; {weakest.means}", gaps, weakest.admits_model_code)
