import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flopsmith.graph.model.budget import allowances, time_shares
from flopsmith.graph.model.choosing import Batch, estimated_times, next_batch
from tests.support.toy_model import REGIONS, region

BLOCK, ATTENTION, MLP, HEAD, _ = REGIONS


@pytest.mark.parametrize(
    ("room", "batch"),
    [
        (1, Batch({"Block": 600})),
        (2, Batch({"Block": 600}, reserve=175)),
        (3, Batch({"Block": 600, "Head": 100}, reserve=175)),
        (9, Batch({"Block": 600, "Head": 100}, reserve=275)),
    ],
)
def test_no_time_is_paid_for_twice_and_a_place_is_held_for_an_inner_region(room, batch):
    assert next_batch(REGIONS, [], room, 1000) == batch


def test_an_inner_region_follows_only_an_outer_one_that_is_not_kept():
    assert next_batch([ATTENTION, MLP], [], 2, 1000) == Batch({"Attention": 350, "Mlp": 200})
    assert next_batch([ATTENTION, MLP], [BLOCK], 2, 1000) == Batch({})


def test_only_the_calls_outside_a_chosen_region_count():
    norm = region("Norm", 200, 0, calls=8, Block=6)
    assert next_batch([BLOCK, norm], [], 3, 1000).gains == {"Block": 600, "Norm": 50}


def test_an_inner_region_with_nearly_all_the_gain_is_preferred():
    mixer = region("Mixer", 740, 170, Block=4)
    scan = region("scan", 600, 60, Block=4, Mixer=4)
    assert next_batch([BLOCK, mixer, scan], [], 1, 1000) == Batch({"scan": 540})


def test_an_estimate_counts_each_saving_once():
    step, times = estimated_times(REGIONS, 1000, {"Attention": 50, "Head": 100})
    assert (step, times["Block"], times["Attention"], times["Mlp"]) == (700, 550, 200, 300)
    step, times = estimated_times(REGIONS, 1000, {"Attention": 50, "Block": 100})
    assert (step, times) == (600, {"Block": 400, "Head": 150, "Embedding": 15})


def test_a_budget_is_shared_by_expected_gain():
    assert allowances(100, {}, {"a": 6, "b": 2}, reserve=2) == {"a": 60, "b": 20}
    assert allowances(100, {"a": 10}, {"b": 2, "c": 1}, reserve=0) == {"b": 60, "c": 30}
    assert allowances(100, {"a": 70}, {"a": 1, "b": 1}, reserve=0) == {"a": 70, "b": 30}
    assert time_shares({"a": 6, "b": 2}, reserve=2, jobs=1) == {"a": 0.6, "b": 0.2}
    assert time_shares({"a": 6, "b": 2}, reserve=2, jobs=2) == {"a": 0.8, "b": 0.8}


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(
    st.dictionaries(st.sampled_from("abcd"), st.floats(0, 25)),
    st.dictionaries(st.sampled_from("abcd"), st.floats(1, 1000), min_size=1),
    st.floats(0, 1000),
)
def test_the_shares_never_add_up_to_more_than_the_budget(spent, gains, reserve):
    shares = allowances(100, spent, gains, reserve)
    assert all(shares[name] >= spent.get(name, 0) - 1e-9 for name in gains)
    assert sum((spent | shares).values()) <= 100 + 1e-9
