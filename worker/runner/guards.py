"""Buffers that start poisoned and lie between guard bands."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from flopsmith.worker.tensors import flat, span

BAND_BYTES = 16 * 1024

# Each is a NaN in fp16, bf16, fp32 and fp64. They differ from buffer to buffer, so that copying
# one band into another still shows.
_POISONS = itertools.cycle([*range(0x7FF1, 0x7FFF), *range(-15, -1)])


@dataclass(frozen=True)
class Guarded:
    tensor: Tensor
    body: Tensor
    """The tensor's bytes. Writing them does not raise its version, just as a kernel does not."""
    _whole: Tensor
    _band: int

    @classmethod
    def like(cls, model: Tensor, with_values: bool, zero_bands: bool = False) -> "Guarded":
        size = span(model.shape, model.stride()) * model.element_size()
        poison = next(_POISONS)
        halves = BAND_BYTES + (size + 1) // 2
        whole = torch.full((halves,), poison, dtype=torch.int16, device=model.device)
        if zero_bands:
            everything = whole.view(torch.uint8)
            everything[:BAND_BYTES] = everything[BAND_BYTES + size :] = 0
        body = whole.view(torch.uint8)[BAND_BYTES : BAND_BYTES + size]
        # A storage of its own, so that offsets and `as_strided` work as on any new tensor.
        storage = whole.untyped_storage()[BAND_BYTES : BAND_BYTES + size]
        tensor = model.new_empty(0).set_(storage, 0, model.shape, model.stride())
        if with_values:
            flat(tensor).copy_(flat(model))
        return cls(tensor, body, whole, 0 if zero_bands else poison)

    def breach(self) -> str | None:
        """Which band was written, if any."""
        intact = self._whole.new_full((BAND_BYTES,), self._band).view(torch.uint8)
        everything, end = self._whole.view(torch.uint8), BAND_BYTES + self.body.numel()
        if not torch.equal(everything[:BAND_BYTES], intact[:BAND_BYTES]):
            return "before the start"
        if not torch.equal(everything[end : end + BAND_BYTES], intact[end % 2 :][:BAND_BYTES]):
            return "past the end"
        return None
