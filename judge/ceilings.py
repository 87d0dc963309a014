"""Remembers each card's measured ceilings between runs."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from flopsmith.judge.cards import Card, Ceilings


def cached_ceilings(card: Card, torch_version: str, measure: Callable[[], Ceilings]) -> Ceilings:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flopsmith"
    name = re.sub(r"[^\w.]+", "-", f"ceilings {card.name} {card.units} {torch_version}")
    path = cache / f"{name}.json"
    with suppress(OSError, ValueError):
        return Ceilings.model_validate_json(path.read_bytes())
    ceilings = measure()
    with suppress(OSError):  # A home that cannot be written only costs the next run a second.
        cache.mkdir(parents=True, exist_ok=True)
        path.write_text(ceilings.model_dump_json())
    return ceilings
