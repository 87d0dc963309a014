"""A card's ceilings: measured once for each card and version of torch, and kept in a cache."""

import re
from collections.abc import Callable
from contextlib import suppress

from pydantic import TypeAdapter

from flopsmith.files import cache_folder, write_atomically
from flopsmith.protocol.machine import Card, Ceilings, Machine


def stored_ceilings(card: Card, machine: Machine, measure: Callable[[], Ceilings]) -> Ceilings:
    name = f"ceilings {card.name} {card.units} {machine.torch}"
    path = cache_folder() / (re.sub(r"[^\w.]+", "-", name) + ".json")
    stored = TypeAdapter(Ceilings)
    with suppress(OSError, ValueError):
        return stored.validate_json(path.read_bytes())
    ceilings = measure()
    with suppress(OSError):  # A home that cannot be written only costs the next run a second.
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, stored.dump_json(ceilings))
    return ceilings
