"""Intervals on simulated times, whose noise has the sizes that were measured on an H100."""

import random

import pytest

from flopsmith.protocol.measurements import Measurement, Sample
from flopsmith.protocol.objective import device_times, overall_speedup, speedup

LAUNCH_GAPS_US = (0.96, 1.18)


def process(noise, busy_us, launches, gap_us=None, wait_us=0):
    """It has a launch gap and a small bias of its own. So has each of its turns."""
    gap_us, own = gap_us or noise.choice(LAUNCH_GAPS_US), noise.gauss(1, 0.003)

    def sample(of_the_turn):
        gaps = [gap_us + noise.uniform(-0.1, 0.1) for _ in range(launches - 1)] + [wait_us] * bool(
            wait_us
        )
        return Sample(busy_us * own * of_the_turn * noise.gauss(1, 0.02) + sum(gaps), gaps)

    turns = [noise.gauss(1, 0.005) for _ in range(12)]
    return Measurement([[sample(turn) for _ in range(4)] for turn in turns])


def ratio(mine, start):
    times = device_times({"mine": mine, "start": start})
    return speedup(times["mine"], over=times["start"])


@pytest.mark.parametrize(("busy_us", "launches"), [(3, 1), (4, 3), (11.5, 7), (2000, 1)])
def test_a_kernel_is_never_promoted_over_itself(busy_us, launches):
    noise = random.Random(1)
    ratios = [ratio(*(process(noise, busy_us, launches) for _ in range(2))) for _ in range(200)]
    assert max(found.low for found in ratios) < 1.01
    assert sum(found.low <= 1 <= found.high for found in ratios) >= 190
    assert max(abs(found.median - 1) for found in ratios) < 0.025


@pytest.mark.parametrize("launches", [1, 4])
def test_a_true_gain_of_five_percent_is_found_in_the_slower_process(launches):
    noise = random.Random(2)
    mine = 10 - 1.07 * (launches - 1)
    ratios = [
        ratio(process(noise, mine, launches, 1.18), process(noise, mine + 0.5, launches, 0.96))
        for _ in range(100)
    ]
    assert sum(found.low > 1.01 for found in ratios) >= 95


def test_a_slower_process_that_lengthens_its_memcpys_too_promotes_nothing():
    def norms(busy_us, gap_us):
        return Measurement([[Sample(busy_us + 9 * gap_us, [gap_us] * 9, copies=3)]] * 12)

    found = ratio(norms(24.74, 0.96), norms(25.41, 1.22))
    assert found.low < 1 < 1.015 < found.median


def test_a_launch_that_is_saved_counts_with_its_gap():
    noise = random.Random(3)
    found = ratio(process(noise, 4, 1), process(noise, 4, 3, gap_us=0.96))
    assert found.median == pytest.approx(1.48, abs=0.02)
    assert found.low < (4 + 2 * 1.07) / 4 < found.high


def test_a_wait_for_the_host_counts_in_full_but_is_trusted_less():
    noise = random.Random(4)
    slightly, much = (
        ratio(process(noise, 10, 6, wait_us=wait), process(noise, 10, 6, wait_us=40))
        for wait in (36, 10)
    )
    assert slightly.low < 1 < 1.05 < slightly.median
    assert much.low > 1.7


def test_over_one_workload_the_overall_speedup_is_that_workloads_own():
    noise = random.Random(5)
    times = device_times({name: process(noise, 10, 3) for name in "ab"})
    assert overall_speedup([(times["a"], times["b"])], [7]) == speedup(times["a"], times["b"])


def test_over_several_workloads_a_kernel_is_never_promoted_over_itself():
    noise = random.Random(6)

    def pair(busy_us):
        return tuple(device_times({name: process(noise, busy_us, 2) for name in "ab"}).values())

    found = [overall_speedup([pair(3), pair(40), pair(2000)], [9, 1, 1]) for _ in range(100)]
    assert max(interval.low for interval in found) < 1.01
    assert sum(interval.low <= 1 <= interval.high for interval in found) >= 95
