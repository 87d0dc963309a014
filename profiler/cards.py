"""Datasheet figures of the cards we know."""

import re
from dataclasses import replace
from typing import Literal, NamedTuple

from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.machine import Card, Ceilings, Device

_KIB = 2**10
_MIB = 2**20


# Name, target, units, shared KiB, cache MiB, GB, TB/s, fp16 TFLOP/s, fp32 TFLOP/s, GHz, and the
# names that a driver gives the card. The first row of a target stands for it. An MI250X shows as
# two devices, so its row is one die.
_TABLE = (
    ("MI300X", "gfx942", 304, 64, 256, 192, 5.3, 1307.4, 163.4, 2.1, r"\bMI300X\b"),
    ("MI325X", "gfx942", 304, 64, 256, 256, 6.0, 1307.4, 163.4, 2.1, r"\bMI325X\b"),
    ("MI355X", "gfx950", 256, 160, 256, 288, 8.0, 2516.6, 157.3, 2.4, r"\bMI355X\b"),
    ("MI250X", "gfx90a", 110, 64, 8, 64, 1.6384, 191.5, 47.9, 1.7, r"\bMI250X\b"),
    ("A100", "sm_80", 108, 163, 40, 80, 2.039, 312.0, 19.5, 1.41, r"\bA100-SXM4-80GB$"),
    ("A100 40GB", "sm_80", 108, 163, 40, 40, 1.555, 312.0, 19.5, 1.41, r"\bA100-(SXM4|PCIE)-40GB$"),
    ("H100", "sm_90", 132, 227, 50, 80, 3.352, 989.4, 66.9, 1.755, r"\bH100 80GB HBM3$"),
    ("H200", "sm_90", 132, 227, 50, 141, 4.8, 989.4, 66.9, 1.755, r"\bH200$"),
)

# Some builds of ROCm call every card so. The fastest row with its target and units stands for it.
_GENERIC_NAMES = ("AMD Radeon Graphics", "")
_WITHOUT_MATRIX_DOTS = re.compile(r"sm_7\d|gfx90[06]|gfx10\d\d")

# The shares of the datasheet's peaks that a good kernel reaches.
_MEMORY_SHARE = {"amd": 0.8, "nvidia": 0.9}
_MATRIX_SHARE = {"amd": 0.5, "nvidia": 0.75}
_VECTOR_SHARE = 0.8
# What one unit of a card without a datasheet is taken to reach, until its ceilings are measured.
_UNKNOWN_UNIT = Ceilings(bytes_per_s=1e10, matrix_flops=2e12, vector_flops=3e11, measured=False)
# No card's peak should be this far above what a copy and a library's product reach on it.
_MEMORY_MARGIN, _MATRIX_MARGIN = 2, 4
_LARGEST_CACHE = 256 * _MIB


class Peaks(NamedTuple):
    """What no kernel can beat on a card."""

    bytes_per_s: float
    matrix_flops: float
    cache_bytes: int
    source: str


def card_for_target(target: str) -> Card:
    """The card that stands for a compiler target when no GPU is present."""
    cards = _known_cards().values()
    for card in cards:
        if card.target == target:
            return card
    known = ", ".join(dict.fromkeys(card.target for card in cards))
    raise UsageError(f"Unknown target {target!r}. Give --target one of: {known}.")


def card_for_device(device: Device) -> Card:
    """The card that is present. Its rates are None unless the table has this very variant."""
    target = device.target.split(":")[0]
    found = {key: getattr(device, key) for key in ("name", "units", "shared_bytes", "cache_bytes")}
    relatives = {name: card for name, card in _known_cards().items() if card.target == target}
    if _vendor(target) == "amd":
        # torch reports one die's L2, not the cache behind it.
        sizes = [card.cache_bytes for card in relatives.values()]
        found["cache_bytes"] = max([found["cache_bytes"], *sizes])
    is_unnamed = device.name.strip() in _GENERIC_NAMES
    fitting = [
        card
        for name, card in relatives.items()
        if card.units == device.units and (is_unnamed or re.search(name, device.name.strip()))
    ]
    if fitting:
        return replace(max(fitting, key=lambda card: card.bytes_per_s or 0), **found)
    return Card(
        **found,
        target=target,
        vendor=_vendor(target),
        bytes_per_s=None,
        matrix_flops=None,
        vector_flops=None,
    )


def datasheet_ceilings(card: Card) -> Ceilings:
    """An estimate of what the card reaches, for when it cannot be measured."""
    if card.bytes_per_s is None or card.matrix_flops is None or card.vector_flops is None:
        return Ceilings(
            bytes_per_s=_UNKNOWN_UNIT.bytes_per_s * card.units,
            matrix_flops=_UNKNOWN_UNIT.matrix_flops * card.units,
            vector_flops=_UNKNOWN_UNIT.vector_flops * card.units,
            measured=False,
        )
    return Ceilings(
        bytes_per_s=card.bytes_per_s * _MEMORY_SHARE[card.vendor],
        matrix_flops=card.matrix_flops * _MATRIX_SHARE[card.vendor],
        vector_flops=card.vector_flops * _VECTOR_SHARE,
        measured=False,
    )


def peaks_of(card: Card, ceilings: Ceilings) -> Peaks:
    """The datasheet's, or for a card outside the table its measured ceilings with a margin."""
    if card.bytes_per_s and card.matrix_flops:
        return Peaks(card.bytes_per_s, card.matrix_flops, card.cache_bytes, "datasheet")
    # torch does not report the cache behind an AMD card's L2.
    cache_bytes = max(card.cache_bytes, _LARGEST_CACHE * (card.vendor == "amd"))
    rates = (_MEMORY_MARGIN * ceilings.bytes_per_s, _MATRIX_MARGIN * ceilings.matrix_flops)
    return Peaks(*rates, cache_bytes, "measured speed")


def dots_use_matrix_units(card: Card) -> bool:
    """False where Triton compiles every `tl.dot` to vector instructions, whatever the card has."""
    return not _WITHOUT_MATRIX_DOTS.fullmatch(card.target)


def _vendor(target: str) -> Literal["amd", "nvidia"]:
    return "amd" if target.startswith("gfx") else "nvidia"


def _known_cards() -> dict[str, Card]:
    """By the pattern of their device names."""
    return {
        pattern: Card(
            name=name,
            target=target,
            vendor=_vendor(target),
            units=units,
            shared_bytes=shared * _KIB,
            cache_bytes=cache * _MIB,
            bytes_per_s=rate * 1e12,
            matrix_flops=matrix * 1e12,
            vector_flops=vector * 1e12,
            clock_hz=clock * 1e9,
            memory_bytes=gb * 10**9,
        )
        for name, target, units, shared, cache, gb, rate, matrix, vector, clock, pattern in _TABLE
    }
