"""What a card and a Triton version support, so that prompts offer nothing else."""

import re
from dataclasses import dataclass

from flopsmith.profiler.roofline import Setup


@dataclass(frozen=True)
class Platform:
    amd: bool
    cdna: bool
    """An AMD data-centre card: 64 lanes a wave, and MFMA matrix units."""
    descriptors: bool
    """Tensor descriptors reach a copy engine. Elsewhere they compile to plain loads."""
    flattens_loops: bool
    block_pointers: bool
    fuses_multiply_add: bool

    @classmethod
    def of(cls, setup: Setup) -> "Platform":
        triton = tuple(map(int, re.findall(r"\d+", setup.triton_version)[:2]))
        capability = re.match(r"sm_?(\d+)", setup.card.target)
        return cls(
            amd=setup.card.vendor == "amd",
            cdna=setup.card.target.startswith("gfx9"),
            descriptors=capability is not None and int(capability[1]) >= 90 and triton >= (3, 4),
            flattens_loops=triton >= (3, 3),
            block_pointers=triton < (3, 9),
            fuses_multiply_add=triton < (3, 10),
        )
