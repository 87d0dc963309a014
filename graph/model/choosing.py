"""Which regions get a run, and what the step is expected to gain from each."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from flopsmith.protocol.model import Region

LEAST_GAIN = 0.02
"""As a share of the step. A smaller gain would not clear the noise of the step's time."""
_NEARLY_ALL = 0.85
_CHANCE_OF_A_FALLBACK = 0.5


@dataclass(frozen=True)
class Batch:
    """Regions to run side by side."""

    gains: dict[str, float]
    """By region: the microseconds a step that it may save, and that no other one would."""
    reserve: float = 0
    """Likewise for the regions that are to follow."""


def next_batch(
    candidates: Sequence[Region], kept: Sequence[Region], room: int, step_us: float
) -> Batch:
    """At most `room` regions, counting those inner ones for which a place is held."""
    least, taken, gains = LEAST_GAIN * step_us, list(kept), dict[str, float]()
    while left := [region for region in candidates if region.id not in gains]:
        gain = {region.id: _gain(region, taken) for region in left}
        best = _smallest_with_the_gain(max(left, key=lambda region: gain[region.id]), left, gain)
        if gain[best.id] < least:
            break
        gains[best.id] = gain[best.id]
        taken.append(best)
    # An inner region gets its turn only if the one around it gives nothing.
    inner = [one for one in candidates if one.id not in gains and one.inside.keys() & gains.keys()]
    fallbacks = next_batch(inner, kept, len(inner), step_us).gains if inner else {}
    held = {name: _CHANCE_OF_A_FALLBACK * gain for name, gain in fallbacks.items()}
    worth = held | gains
    placed = sorted(worth, key=lambda name: (-worth[name], name in held))[:room]
    return Batch(
        {name: gains[name] for name in placed if name in gains},
        sum(held.get(name, 0) for name in placed),
    )


def named_batch(regions: Sequence[Region], step_us: float) -> Batch:
    """All of them, whether or not they overlap."""
    return Batch({one.id: max(one.headroom_us, LEAST_GAIN * step_us) for one in regions})


def share_inside(region: Region, others: Collection[str]) -> float:
    """The share of its calls that lie inside any of these regions."""
    return min(sum(region.inside.get(other, 0) for other in others) / region.calls, 1)


def estimated_times(
    regions: Sequence[Region], step_us: float, winners: Mapping[str, float]
) -> tuple[float, dict[str, float]]:
    """The step's time and its regions', if a call of each of these winners takes the given time.

    A region that lies wholly inside a winner has none.
    """
    saved = {
        one.id: _share_served(one, winners) * (one.time_us - one.calls * winners[one.id])
        for one in regions
        if one.id in winners
    }
    times = {}
    for region in regions:
        if share := 1 - share_inside(region, winners):
            within = (
                saved[one.id] * share_inside(one, [region.id]) for one in regions if one.id in saved
            )
            times[region.id] = share * region.time_us - saved.get(region.id, sum(within))
    return step_us - sum(saved.values()), times


def _share_served(region: Region, others: Collection[str]) -> float:
    """The share of its calls that its winner would get, beside those of these regions."""
    return region.served * (1 - share_inside(region, others))


def _gain(region: Region, taken: Sequence[Region]) -> float:
    """Its headroom, less what it has in common with regions around it or inside it."""
    own = region.headroom_us * _share_served(region, [other.id for other in taken])
    return own - sum(
        max(other.headroom_us, 0) * share_inside(other, [region.id]) for other in taken
    )


def _smallest_with_the_gain(
    outer: Region, others: Sequence[Region], gain: Mapping[str, float]
) -> Region:
    """An inner region with nearly all of the gain is less to write, and leaves more to compile."""
    inner = (
        region
        for region in others
        if gain[region.id] * share_inside(region, [outer.id]) >= _NEARLY_ALL * gain[outer.id] > 0
    )
    return min(inner, key=lambda region: region.time_us, default=outer)
