"""Lets a CUDA graph notice changed weights, though its replay runs none of the model's code."""

import inspect
from typing import Any

import torch
from torch import Tensor

from flopsmith.worker.export.runtime.op_prepared import PreparedWeights, watch_writes

_Use = tuple[PreparedWeights, list[Tensor]]
_in_this_capture: dict[tuple[int, ...], _Use] = {}


def refresh_before_replays(prepared: PreparedWeights, weights: list[Tensor]) -> None:
    """For the graph that is being captured. PyTorch names it only when the capture ends."""
    if not _in_this_capture:
        kind: Any = torch.cuda.CUDAGraph
        real_end, node = kind.capture_end, _inductors_node()

        def capture_end(graph: Any) -> None:
            kind.capture_end = real_end
            uses = list(_in_this_capture.values())
            _in_this_capture.clear()
            _watch_replays(graph, node, uses)
            real_end(graph)

        kind.capture_end = capture_end
    _in_this_capture[id(prepared), *map(id, weights)] = prepared, weights


def _watch_replays(graph: Any, node: Any, uses: list[_Use]) -> None:
    def refresh() -> None:
        for prepared, weights in uses:
            prepared.of(*weights)

    # An attribute would hold the graph, and so its memory, in a cycle.
    class Refreshing(type(graph)):  # type: ignore[misc]
        def replay(self) -> None:
            refresh()
            super().replay()

    def check_invariants(inputs: Any) -> Any:
        """It asks for each weight's pointer, which looks like a write."""
        refresh()
        result = type(node).check_invariants(node, inputs)
        for _, weights in uses:
            for weight in weights:
                watch_writes(weight)
        return result

    graph.__class__ = Refreshing
    if node is not None:
        node.check_invariants = check_invariants


def _inductors_node() -> Any:
    """The node of Inductor's tree of CUDA graphs that is recording, if one is."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_qualname != "CUDAGraphNode._record":
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None
