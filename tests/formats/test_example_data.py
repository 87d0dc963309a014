"""Packing an example's tensors, and telling which calls bring something new."""

import pytest
import torch

from flopsmith.protocol.recording import SkippedCall
from flopsmith.worker.capture.example_calls import Coverage
from flopsmith.worker.capture.example_data import least_sizes, pack, put_into, traits_of
from flopsmith.worker.tensors import same_bytes


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def packed(tensor):
    return pack(tensor, (at for at in traits_of(tensor).values() if at is not None), True)


def restored(data, *shapes):
    blank = [
        torch.zeros(s, dtype=getattr(torch, d.dtype)) for d, s in zip(data, shapes, strict=True)
    ]
    put_into(tuple(blank), data, patterns_only=False)
    return blank


@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (5, 7)])
@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "uint16", "int64", "float8_e4m3fn", "bfloat16", "float64"]
)
def test_small_tensors_come_back_bit_for_bit(shape, dtype):
    tensor = (torch.rand(shape, dtype=torch.float64) * 100).to(getattr(torch, dtype))
    assert same_bytes(restored([packed(tensor)], shape)[0], tensor)


def test_large_floats_keep_their_special_values_in_place_and_their_range():
    tensor = 3000 + torch.randn(600, 500)
    tensor[7], tensor[:, 400:], tensor[9, 9], tensor[599, 0] = 0, -torch.inf, torch.nan, 1e6
    data = packed(tensor)
    (back,) = restored([data], tensor.shape)
    special = ~((tensor - 3000).abs() < 10)
    assert same_bytes(back[special], tensor[special])
    assert back[~special].mean() == pytest.approx(3000, abs=0.05)
    assert back[~special].std() == pytest.approx(1, abs=0.1)
    assert len(data.packed) < 20_000


def test_a_smaller_copy_keeps_the_sentinel_the_duplicate_and_the_empty_row():
    slots, mask = torch.randperm(9000)[:5000], torch.ones(5000, 40, dtype=torch.bool)
    slots[4321], slots[77], mask[1234] = -100, slots[3333], False
    data = [packed(tensor) for tensor in (slots, mask, torch.randn(10000, 2))]
    least = least_sizes(data)
    assert least[5000] < 16
    assert least[10000] == slots.max() + 1
    few, rows, _ = restored(data, (16,), (16, 40), (least[10000], 2))
    assert (-100 in few, len(few.unique()), int((~rows.any(1)).sum())) == (True, 15, 1)


def test_data_that_does_not_fit_an_edited_call_is_refused():
    with pytest.raises(ValueError, match=r"float32\[9\] for float32\[4\]"):
        restored([packed(torch.randn(4))], (9,))


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ([4, 9, -1], [4, 9, -100]),
        ([4, 9, -1], [-1, 9, 4]),
        ([4, 9, 6, 8], [4, 9, 6, 4]),
        ([4, 9, 6], [4, 2**31 - 1, 6]),
        ([9, 9, 9], [9, 8, 9]),
        ([[True, False], [True, True]], [[True, False], [False, False]]),
        ([[True, True, False]], [[True, False, True]]),
        ([[0.0, -1e9], [0.0, 0.0]], [[-1e9, 0.0], [0.0, 0.0]]),
        ([0.5, -1.5, 0.7], [0.7, -1.5, 0.7]),
        ([0.5, -1.5, 0.7], [0.5, -1.5, 1e-40]),
    ],
)
def test_an_edge_case_has_a_trait_that_its_neighbour_lacks(earlier, later):
    assert traits_of(torch.tensor(later)).keys() - traits_of(torch.tensor(earlier)).keys()


def test_fresh_random_data_soon_brings_nothing_new():
    seen, news = set(), 0
    for _ in range(300):
        draws = torch.randn(12, 40), torch.randint(1000, (12,))
        traits = {(at, trait) for at, draw in enumerate(draws) for trait in traits_of(draw)}
        news, seen = news + bool(traits - seen), seen | traits
    assert news < 20


def test_thousands_of_calls_with_as_many_signatures_and_reasons_are_named_briefly():
    coverage = Coverage("loop.py", 9000)
    for number in range(1, 9000, 2):
        call = SkippedCall("f", f"f({number})", "", [(number, 7)])
        coverage.add("calls_unchecked", call, f"of reason {number % 100}")
    (note,) = coverage.notes()
    text = note.text
    assert text.startswith("Checked 4500 of the 9000 calls in loop.py: calls 2, 4, 6")
    assert "(line 7), with 90 signatures such as `f(1)`, because of reason 1;" in text
    assert "more up to 8999 (line 7) of `f`, for 42 more reasons" in text
    assert len(text) < 3000
