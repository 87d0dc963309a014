"""Follows what PyTorch makes from the inputs alone, with no kernel's help."""

from collections.abc import Iterable

import torch
from torch import Tensor

from flopsmith.worker.operators import Role
from flopsmith.worker.tensors import address, raw_bytes, same_bytes


class Provenance:
    """A buffer is untouched while it holds the very bytes that it was given, or PyTorch left."""

    def __init__(self, inputs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Each input as the kernel gets it, and a copy that it does not get."""
        self._untouched = {address(live): raw_bytes(given) for live, given in inputs}
        self._made: list[Tensor] = []
        self._constant: set[int] = set()
        """The buffers that owe nothing to the inputs, for as long as they are untouched."""

    def untouched(self, tensors: Iterable[Tensor]) -> set[int]:
        return {
            address(each)
            for each in tensors
            if address(each) in self._untouched
            and torch.equal(_storage(each), self._untouched[address(each)])
        }

    def constant(self, operands: list[Tensor], clean: set[int]) -> bool:
        return (self._constant & clean).issuperset(map(address, operands))

    def note_constants(
        self, role: Role, operands: list[Tensor], results: list[Tensor], clean: set[int]
    ) -> None:
        written = set(map(address, results))
        is_new = role in ("allocate", "fill") and written.isdisjoint(map(address, operands))
        if is_new or self.constant(operands, clean):
            self._constant |= written
        else:
            self._constant -= written

    def note(
        self, role: Role, sources: list[Tensor], results: list[Tensor], clean: set[int]
    ) -> None:
        """After an operator. `clean` is what was untouched before it ran, and its new buffers."""
        unaided = role in ("allocate", "fill") or clean.issuperset(map(address, sources))
        for result in results:
            self._untouched.pop(address(result), None)
            if not unaided or result.is_meta or not result.numel():
                continue
            pieces = [result.clone()]
            if address(result) in clean:
                self._untouched[address(result)] = whole = _storage(result).clone()
                pieces.append(whole.view(result.dtype))
            if role in ("copy", "compute"):
                self._made += pieces

    def made(self, output: Tensor) -> bool:
        """Whether PyTorch had these values ready by itself."""
        wanted = output.contiguous()
        return any(
            same_bytes(each.reshape(wanted.shape).to(wanted).contiguous(), wanted)
            for each in self._made
            if each.numel() == wanted.numel()
        )


def _storage(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
