"""Divides one budget among the runs of a model's regions."""

from collections.abc import Mapping


def allowances(
    total: float, spent: Mapping[str, float], gains: Mapping[str, float], reserve: float
) -> dict[str, float]:
    """What each run in `gains` may have spent in the end, in proportion to its expected gain.

    `spent` has all runs. What those that are over have left goes to these.
    """
    left = total - sum(amount for name, amount in spent.items() if name not in gains)
    weight = sum(gains.values()) + reserve
    shares = {name: left * gain / weight for name, gain in gains.items()}
    over = {name: spent[name] for name in gains if spent.get(name, 0) > max(shares[name], 0)}
    others = {name: gain for name, gain in gains.items() if name not in over}
    return over | allowances(total, spent, others, reserve) if over else shares


def time_shares(gains: Mapping[str, float], reserve: float, jobs: int) -> dict[str, float]:
    """Each run's share of the time that is left. Runs that go side by side use the same time."""
    now = sum(gains.values())
    at_once = len(gains) <= jobs
    return {
        name: (now if at_once else min(jobs * gain, now)) / (now + reserve)
        for name, gain in gains.items()
    }
