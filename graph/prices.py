"""What a reply cost, by the price list that ships with genai-prices. Nothing is fetched."""

from typing import Any

import genai_prices

from flopsmith.agents.access.reply import Reply
from flopsmith.report.result import Spend
from flopsmith.store.settings import MANUAL, REPLAY


def spend_on(model: str, reply: Reply) -> Spend:
    if model == MANUAL or model.startswith(REPLAY):
        return Spend()
    return Spend(**reply.usage.model_dump(), dollars=_dollars(model, reply))


def _dollars(model: str, reply: Reply) -> float | None:
    counts = reply.message.usage_metadata
    if counts is None:
        return None
    details: dict[str, Any] = dict(counts.get("input_token_details", {}))

    def cached(kind: str) -> int:
        """A service tier puts its name first, as in `flex_cache_read`."""
        return sum(count or 0 for name, count in details.items() if name.endswith(kind))

    usage = genai_prices.Usage(
        input_tokens=counts["input_tokens"],
        output_tokens=counts["output_tokens"],
        cache_read_tokens=cached("cache_read"),
        cache_write_tokens=cached("cache_creation"),
    )
    # A router calls a model `provider/name`.
    for name in (model, model.rpartition("/")[2]):
        try:
            return float(genai_prices.calc_price(usage, name).total_price)
        except (LookupError, ValueError):
            continue
    return None
