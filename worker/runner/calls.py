"""Untimed calls of a kernel, and what was seen during them. The referee draws the conclusions."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flopsmith.protocol.failures import Refused
from flopsmith.protocol.runner import Call, CallReport, Execution
from flopsmith.worker.arena import layout_of, outline
from flopsmith.worker.runner.provenance import Provenance
from flopsmith.worker.runner.watch import Guarded, Watch, unwrapped
from flopsmith.worker.runtime.backward import upstream_places
from flopsmith.worker.tensors import (
    Arguments,
    describe,
    floats_in,
    map_tensors,
    raw_bytes,
    same_bytes,
    structure,
    tensors_in,
    views_of,
)
from flopsmith.worker.triton_api.execution import Follower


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
        self, inputs: Arguments, prepared: Arguments, request: Call
    ) -> tuple[list[Tensor], CallReport]:
        """The call's results, and a report that still lacks what only the runner knows."""
        mutated, zero_bands = request.mutated, request.zero_bands
        arguments = (*inputs, *prepared)
        placed = self._place(arguments, request.same_address, zero_bands)
        live, given = tensors_in(placed), tensors_in(arguments)
        provenance = Provenance(zip(live, given, strict=True))
        watch = Watch(
            self._inputs, provenance, self._path, self._on_gpu, request.scrambled, zero_bands
        )
        follower = request.follow and Follower(
            request.follow, self._path, live, lambda: [held.tensor for held in watch.buffers]
        )
        following = follower.following() if follower else nullcontext()
        with watch.watching(request.lean), following, self._surroundings():
            result = self._function(*placed)
        if self._on_gpu:
            torch.cuda.synchronize()
        outputs = tensors_in(result)
        for output in outputs:
            require_plain(output, self._on_gpu)
        watch.note_outputs(outputs)
        pairs = enumerate(zip(live, given, strict=True))
        changed = [index for index, pair in pairs if not same_bytes(*pair)]
        upstream = upstream_places(inputs)
        overwrites_upstream = not set(changed).isdisjoint(upstream)
        changed = [index for index in changed if index not in upstream]
        mutated = changed if mutated is None else mutated
        written = [live[index] for index in mutated]
        results, aliases = [*outputs, *written], views_of(live, outputs)
        handed_on = views_of([live[index] for index in upstream], outputs)
        report = CallReport(
            results=[],
            structure=structure(result),
            floats=floats_in(result),
            layouts=[layout_of(output) for output in outputs],
            launches=watch.launches,
            native=False,
            trace=None,
            computed=watch.computed,
            on_constants=sorted(watch.on_constants),
            copies=watch.copies,
            writes=watch.writes,
            by_pytorch=[at for at, tensor in enumerate(results) if provenance.made(tensor)],
            aliases=[at for at in aliases if at not in handed_on],
            in_place=views_of(written, outputs),
            mutated=mutated,
            changed=[index for index in changed if index not in mutated],
            overrun=next(filter(None, map(_overrun, watch.buffers)), None),
            clobbered=not all(same_bytes(now, then) for now, then in self._earlier),
            configs=1,
            overwrites_upstream=overwrites_upstream,
            execution=follower.result() if follower else Execution(),
        )
        kept = [raw_bytes(output) for i, output in enumerate(outputs) if i not in aliases]
        self._earlier = [(data, data.clone()) for data in kept]
        return results, report

    def forget(self) -> None:
        """Frees the last call's buffers."""
        self._inputs, self._earlier = [], []

    def _place(self, arguments: Arguments, same_address: bool, zero_bands: bool) -> Arguments:
        given = tensors_in(arguments)
        if same_address and outline(given) == outline([guarded.tensor for guarded in self._inputs]):
            for guarded, tensor in zip(self._inputs, given, strict=True):
                guarded.body.copy_(raw_bytes(tensor))
        else:
            # Made before the last ones are freed, so that their addresses differ.
            new = [Guarded.like(one, with_values=True, zero_bands=zero_bands) for one in given]
            heirs = list(map(Guarded.with_id_of, new, self._inputs))
            self._inputs = heirs + new[len(heirs) :]
        places = iter(self._inputs)
        placed: Arguments = map_tensors(lambda _: next(places).tensor, arguments)
        return placed


def require_plain(output: Tensor, on_gpu: bool) -> None:
    if type(output) is not Tensor:
        raise Refused(
            "lazy_output",
            f"`run` returned a {type(output).__name__}, a tensor subclass, which could put work "
            "off until its values are read. Return a plain torch.Tensor.",
        )
    if output.is_neg() or output.is_conj() or output.layout != torch.strided:
        raise Refused("lazy_output", "`run` returned a lazy or sparse tensor. Return a plain one.")
    if output.device.type != ("cuda" if on_gpu else "cpu"):
        raise Refused(
            "wrong_structure", f"an output is on {output.device}, not on the inputs' device"
        )


def _overrun(buffer: Guarded) -> str | None:
    side = buffer.breach()
    return side and f"{side} of a {describe(buffer.tensor).partition('[')[0]} buffer"
