"""What a search takes from the searches at a smaller and a larger shape."""

import pytest

from flopsmith.protocol.referee import BenchWorkload, Work
from flopsmith.tuner.neighbours import Searched, head_start
from flopsmith.tuner.search import TriedConfig


def workload(**shape):
    return BenchWorkload(shape, Work())


def searched(times, **shape):
    trials = [TriedConfig(config={"B": b}, time_us=us, basis="measured") for b, us in times.items()]
    return Searched(workload(**shape), trials)


SMALL = {32: 10.0, 64: 11.0, 128: 20.0, 256: 30.0, 512: None}
LARGE = {128: 80.0, 64: 90.0, 32: 200.0, 256: 300.0, 512: None}


def test_a_shape_with_one_neighbour_gets_a_whole_search():
    assert head_start(workload(m=8), [searched(SMALL, m=4)]) is None


def test_only_what_lost_at_both_neighbours_is_skipped():
    found = head_start(workload(m=16), [searched(SMALL, m=4), searched(LARGE, m=64)])
    assert found.seeds[:2] == [{"B": 32}, {"B": 128}]
    assert found.losers == [{"B": 256}, {"B": 512}]


def test_neighbours_that_are_far_apart_rule_nothing_out():
    assert not head_start(workload(m=64), [searched(SMALL, m=1), searched(LARGE, m=4096)]).losers


@pytest.mark.parametrize(("m", "least_us"), [(5, 10.0), (32, 40.0)])
def test_a_search_may_end_at_the_time_that_its_neighbours_allow(m, least_us):
    found = head_start(workload(m=m), [searched(SMALL, m=4), searched(LARGE, m=64)])
    assert least_us <= found.enough_us < 1.05 * least_us


@pytest.mark.parametrize("shape", [{"m": 16, "k": 4}, {"m": 16, "k": "fp8"}, {"m": 16}])
def test_calls_that_do_not_grow_into_each_other_only_lend_their_seeds(shape):
    found = head_start(workload(**shape), [searched(SMALL, m=4, k=8), searched(LARGE, m=64, k=8)])
    assert found.seeds
    assert (found.losers, found.enough_us) == ((), 0)
