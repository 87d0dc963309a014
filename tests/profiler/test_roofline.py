from dataclasses import replace

import pytest
import torch

from flopsmith.profiler.cards import card_for_device, card_for_target, datasheet_ceilings
from flopsmith.profiler.cost import occupancy
from flopsmith.profiler.roofline import bytes_needed, estimate_us, floor_us
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.machine import Device
from tests.support.dry_runs import dry_run_of, setup_of, tensor

X, Y = tensor(8192, 8192), tensor(8192, 8192)
SQUARES = (tensor(4096, 4096), tensor(4096, 4096))
FLOPS = 2 * 4096**3


def estimate(name, *inputs, target="sm_90", **options):
    card = card_for_target(target)
    found = dry_run_of(name, *inputs, target=target, **options)
    return estimate_us(found, card, datasheet_ceilings(card))


def floor(found, target, flops):
    setup = setup_of(found, target, flops)
    return floor_us(setup.work, found, setup.card, setup.ceilings)


def device(name, target, units, cache_mib=50):
    return card_for_device(Device(name, target, units, 65536, cache_mib * 2**20, 2**36))


@pytest.mark.slow
def test_gemm_estimates_are_near_times_measured_on_an_h100():
    assert estimate("products.gemm", *SQUARES, tile=(32, 32, 32)) == pytest.approx(1131, rel=0.2)
    large = estimate("products.gemm", *SQUARES, tile=(128, 256, 64), num_warps=8)
    assert large == pytest.approx(202, rel=0.2)


@pytest.mark.slow
def test_a_gemm_on_amd_is_best_with_two_stages_and_a_warp_for_each_simd():
    def time(**options):
        return estimate("products.gemm", *SQUARES, target="gfx942", **options)

    usual = time(num_warps=4, num_stages=2)
    assert 1.01 * usual < time(num_warps=4, num_stages=1)
    assert 1.01 * usual < time(num_warps=2, num_stages=2)


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_fusion_fewer_passes_and_larger_blocks_are_gains(target):
    add = estimate("streaming.add", X, Y, target=target)
    assert estimate("streaming.add_twice", X, Y, target=target) > 1.8 * add
    assert estimate("streaming.add", X, Y, target=target, block=64) > 2.5 * add
    one_pass = estimate("reductions.norm", X, target=target)
    assert estimate("reductions.looped_norm", X, target=target) > 1.3 * one_pass


def test_the_floor_counts_only_the_rows_that_are_gathered():
    found = dry_run_of("streaming.gather", tensor(2**18, 4096), tensor(64, dtype=torch.int64))
    assert bytes_needed(setup_of(found).work, found) == 64 * (8 + 2 * 8192)


def test_the_floor_follows_the_precision_and_the_work_skipped():
    tile = (64, 64, 32)
    half = floor(dry_run_of("products.gemm", *SQUARES, tile=tile), "gfx942", FLOPS)
    triangular = dry_run_of("products.gemm", *SQUARES, tile=tile, how="triangular")
    assert floor(triangular, "gfx942", FLOPS) == pytest.approx(half / 2, rel=0.02)
    floats = [square.float() for square in SQUARES]
    assert (
        floor(dry_run_of("products.gemm", *floats, tile=(64, 64, 16), how="fp32"), "gfx942", FLOPS)
        > 4 * half
    )


@pytest.mark.parametrize(
    ("target", "registers", "shared", "share"),
    [
        ("gfx942", 64, 0, 1),
        ("gfx942", 130, 0, 3 / 8),
        ("gfx942", 8, 40000, 1 / 8),
        ("sm_90", 32, 0, 1),
        ("sm_90", 168, 0, 12 / 64),
        ("sm_90", 32, 98304, 8 / 64),
    ],
)
def test_occupancy(target, registers, shared, share):
    launch = dry_run_of("streaming.add", X, Y, target=target, count=False).launches[0]
    launch = replace(launch, registers=registers, shared_bytes=shared)
    assert occupancy(launch, card_for_target(target)).share == share


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(UsageError, match=r"gfx942.*sm_90"):
        card_for_target("gfx1")


def test_only_the_very_variant_gets_datasheet_rates():
    assert device("NVIDIA H200", "sm_90", 132).bytes_per_s == 4.8e12
    assert device("NVIDIA H100 80GB HBM3", "sm_90", 132).bytes_per_s == 3.352e12
    for name in ("NVIDIA H100 NVL", "NVIDIA GH200", "NVIDIA H100 80GB HBM3 MIG 1g.10gb"):
        card = device(name, "sm_90", 132)
        assert card.bytes_per_s is None
        assert datasheet_ceilings(card).bytes_per_s > 0


def test_amd_gets_its_last_level_cache():
    card = device("AMD Instinct MI300X", "gfx942:sramecc+:xnack-", 304, cache_mib=4)
    assert (card.target, card.cache_bytes, card.bytes_per_s) == ("gfx942", 2**28, 5.3e12)


@pytest.mark.parametrize(
    ("target", "units", "bytes_per_s"),
    [("gfx942", 304, 6e12), ("gfx950", 256, 8e12), ("gfx942", 38, None), ("gfx1100", 48, None)],
)
def test_a_card_without_a_name_is_known_by_its_target_and_units(target, units, bytes_per_s):
    card = device("AMD Radeon Graphics", target, units)
    assert (card.name, card.bytes_per_s) == ("AMD Radeon Graphics", bytes_per_s)
