"""How many workers this machine has room for, and which card each of them gets."""

import os

from flopsmith.sandbox.interface import Cards, Place
from flopsmith.worker.isolation import limits

_MOST_WITHOUT_GPU = 8
_MEMORY_WITHOUT_GPU = 2 * limits.GB
# With a GPU a worker compiles for many shapes at once, and each of its runners loads the driver.
_CORES_WITH_GPU = 4
_MEMORY_WITH_GPU = 8 * limits.GB


def local_places(cards: Cards | None) -> list[Place]:
    return share_out(cards, len(os.sched_getaffinity(0)), limits.machine_memory())


def share_out(cards: Cards | None, cores: int, memory: int) -> list[Place]:
    """Every card gets a worker before any gets a second."""
    if cards is None:
        count = min(cores, memory // _MEMORY_WITHOUT_GPU, _MOST_WITHOUT_GPU)
        return [Place(seat=seat) for seat in range(max(count, 1))]
    places = [
        Place(card, seat, _showing_only(card, cards.are_amd))
        for seat in range(cards.workers_each)
        for card in cards.numbers
    ]
    count = min(max(len(cards.numbers), cores // _CORES_WITH_GPU), memory // _MEMORY_WITH_GPU)
    return places[: max(count, 1)]


def _showing_only(card: int, is_amd: bool) -> dict[str, str]:
    """`card` counts within the user's own choice. So does HIP's list within ROCR's, which stays."""
    names = ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"] if is_amd else ["CUDA_VISIBLE_DEVICES"]
    chosen = next(filter(None, map(os.environ.get, names)), None)
    return dict.fromkeys(names, chosen.split(",")[card].strip() if chosen else str(card))
