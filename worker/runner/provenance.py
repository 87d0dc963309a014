"""Knows which of a call's buffers PyTorch filled by itself, with no help from a launch."""

from collections.abc import Iterable

import torch
from torch import Tensor

from flopsmith.worker.operators import Role
from flopsmith.worker.tensors import address, raw_bytes, same_bytes

_MOST_COPIED_BYTES = 2**25
_WORDS_A_ROW = 1024
_SAMPLES = 2**16
_INDICES = (torch.int32, torch.int64)


class _Values:
    """A tensor's values at one moment. Of a large one, only checksums and a sample are kept."""

    def __init__(self, tensor: Tensor, may_change: bool = True) -> None:
        self._count, self._dtype = tensor.numel(), tensor.dtype
        self._sums: Tensor | None = None
        if may_change and tensor.nbytes > _MOST_COPIED_BYTES:
            self._sums, tensor = _checksums(tensor), _spread(tensor)
        self._kept = tensor.clone() if may_change else tensor

    def are_in(self, tensor: Tensor) -> bool:
        """In whatever shape, and after a cast to its dtype."""
        if tensor.numel() != self._count:
            return False
        if self._sums is not None and tensor.dtype == self._dtype:
            return torch.equal(_checksums(tensor), self._sums)
        wanted = tensor.contiguous() if self._sums is None else _spread(tensor).contiguous()
        return same_bytes(self._kept.reshape(wanted.shape).to(wanted).contiguous(), wanted)


def _spread(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1)[:: tensor.numel() // _SAMPLES | 1]


def _checksums(tensor: Tensor) -> Tensor:
    """Sums along both axes, so that values which only change places show too."""
    data = raw_bytes(tensor.contiguous())
    data = data.clone() if data.storage_offset() % 8 else data
    end = len(data) - len(data) % (8 * _WORDS_A_ROW)
    words = data[:end].view(torch.int64).view(-1, _WORDS_A_ROW)
    return torch.cat([words.sum(0), words.sum(1), data[end:].long()])


class Provenance:
    """A buffer is untouched while it holds the very bytes that it was given, or PyTorch left."""

    def __init__(self, inputs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Each input as the kernel gets it, and a copy that it does not get."""
        pairs = list(inputs)
        self._untouched = {
            address(live): _Values(raw_bytes(given), may_change=False) for live, given in pairs
        }
        self._made: list[_Values] = []
        self._constant: set[int] = set()
        """The buffers that owe nothing to the data, for as long as they are untouched."""
        # Beside floats, wide integers are lengths and indices, from which host code plans a launch.
        if any(live.is_floating_point() for live, _ in pairs):
            self._constant = {address(live) for live, _ in pairs if live.dtype in _INDICES}

    def untouched(self, tensors: Iterable[Tensor]) -> set[int]:
        return {
            address(tensor)
            for tensor in tensors
            if address(tensor) in self._untouched
            and self._untouched[address(tensor)].are_in(_storage(tensor))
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

    def note_literal(self, tensor: Tensor) -> None:
        """Indices that `torch.tensor` made of a list. A tensor from NumPy may be an input's own."""
        if tensor.dtype in _INDICES and tensor.untyped_storage().resizable():
            self._constant.add(address(tensor))
            self.note("fill", [], [tensor], {address(tensor)})

    def note(
        self, role: Role, sources: list[Tensor], results: list[Tensor], clean: set[int]
    ) -> None:
        """After an operator. `clean` is what was untouched before it ran, and its new buffers."""
        unaided = role in ("allocate", "fill") or clean.issuperset(map(address, sources))
        for result in results:
            self._untouched.pop(address(result), None)
            if not unaided or result.is_meta or not result.numel():
                continue
            pieces = [result]
            if address(result) in clean:
                self._untouched[address(result)] = _Values(whole := _storage(result))
                is_whole = result.is_contiguous() and result.nbytes == len(whole)
                pieces += [] if is_whole else [whole.view(result.dtype)]
            if role in ("copy", "compute"):
                self._made += map(_Values, pieces)

    def made(self, output: Tensor) -> bool:
        """Whether PyTorch had these values ready by itself."""
        wanted = output.contiguous()
        return any(made.are_in(wanted) for made in self._made)


def _storage(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
