"""Untimed calls of a kernel, and what was seen during them. The referee draws the conclusions."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flopsmith.worker.arena import encode
from flopsmith.worker.refusal import Refused
from flopsmith.worker.runner.guards import Guarded
from flopsmith.worker.runner.provenance import Provenance
from flopsmith.worker.runner.unwrap import unwrapped
from flopsmith.worker.runner.watch import Watch
from flopsmith.worker.tensors import (
    Arguments,
    describe,
    map_tensors,
    raw_bytes,
    same_bytes,
    structure,
    tensors_in,
    views_of,
)
from flopsmith.worker.wire import Message


class WatchedCalls:
    def __init__(
        self,
        function: Callable[..., Any],
        path: Path,
        on_gpu: bool,
        surroundings: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self._function, self._path, self._on_gpu = unwrapped(function), path, on_gpu
        self._surroundings = surroundings
        self._inputs: list[Guarded] = []
        self._earlier: list[tuple[Tensor, Tensor]] = []

    def call(
        self,
        arguments: Arguments,
        mutated: list[int] | None,
        veiled: bool,
        same_address: bool,
        zero_bands: bool,
    ) -> tuple[list[Tensor], Message]:
        """Without `mutated`, any input that the call changes is a result."""
        placed = self._place(arguments, same_address, zero_bands)
        live, given = tensors_in(placed), tensors_in(arguments)
        provenance = Provenance(zip(live, given, strict=True))
        watch = Watch(self._inputs, provenance, self._path, self._on_gpu, veiled, zero_bands)
        with watch.watching(), self._surroundings():
            result = self._function(*placed)
        if self._on_gpu:
            torch.cuda.synchronize()
        outputs = tensors_in(result)
        for output in outputs:
            require_plain(output, self._on_gpu)
        watch.note_outputs(outputs)
        pairs = enumerate(zip(live, given, strict=True))
        changed = [index for index, pair in pairs if not same_bytes(*pair)]
        mutated = changed if mutated is None else mutated
        written = [live[index] for index in mutated]
        results, aliases = [*outputs, *written], views_of(live, outputs)
        seen = {
            "structure": structure(result),
            "layouts": [{"shape": each.shape, "strides": each.stride()} for each in outputs],
            "launches": watch.launches,
            "computed": watch.computed,
            "on_constants": sorted(watch.on_constants),
            "copies": watch.copies,
            "writes": watch.writes,
            "by_pytorch": [index for index, each in enumerate(results) if provenance.made(each)],
            "aliases": aliases,
            "in_place": views_of(written, outputs),
            "overrun": next(filter(None, map(_overrun, watch.buffers)), None),
            "mutated": mutated,
            "changed": [index for index in changed if index not in mutated],
            "clobbered": not all(torch.equal(now, then) for now, then in self._earlier),
        }
        kept = [raw_bytes(each) for i, each in enumerate(outputs) if i not in aliases]
        self._earlier = [(each, each.clone()) for each in kept]
        return results, seen

    def forget(self) -> None:
        """Frees the last call's buffers."""
        self._inputs, self._earlier = [], []

    def _place(self, arguments: Arguments, same_address: bool, zero_bands: bool) -> Arguments:
        given = tensors_in(arguments)
        if same_address and encode(given) == encode([each.tensor for each in self._inputs]):
            for guarded, tensor in zip(self._inputs, given, strict=True):
                guarded.body.copy_(raw_bytes(tensor))
        else:
            # Made before the last ones are freed, so that their addresses differ.
            self._inputs = [
                Guarded.like(each, with_values=True, zero_bands=zero_bands) for each in given
            ]
        places = iter(self._inputs)
        placed: Arguments = map_tensors(lambda _: next(places).tensor, arguments)
        return placed


def require_plain(output: Tensor, on_gpu: bool) -> None:
    if type(output) is not Tensor:
        raise Refused(
            "rule",
            f"`run` returned a {type(output).__name__}, a tensor subclass, which could put work "
            "off until its values are read. Return a plain torch.Tensor.",
        )
    if output.is_neg() or output.is_conj() or output.layout != torch.strided:
        raise Refused("rule", "`run` returned a lazy or sparse tensor. Return a plain one.")
    if output.device.type != ("cuda" if on_gpu else "cpu"):
        raise Refused("mismatch", f"an output is on {output.device}, not on the inputs' device")


def _overrun(buffer: Guarded) -> str | None:
    side = buffer.breach()
    return side and f"{side} of a {describe(buffer.tensor).partition('[')[0]} buffer"
