import pytest
import torch
import triton

from flopsmith.profiler.cards import card_for_device
from flopsmith.profiler.profile import build_profile
from flopsmith.protocol.machine import Device
from tests.support.dry_runs import dry_run_of, line_of, setup_of, tensor

TARGETS = ["gfx942", pytest.param("sm_90", marks=pytest.mark.slow)]
X = tensor(8192, 8192)
Y = tensor(8192, 8192)
ODD = (tensor(8191, 8193), tensor(8191, 8193))
SQUARES = (tensor(4096, 4096), tensor(4096, 4096))
SKINNY = (tensor(16, 8192), tensor(8192, 8192))
FLOATS = tensor(8192, 4096, dtype=torch.float32)

# The kernel, its inputs and options, the planted bottleneck, and the comment on its line.
PLANTED = [
    ("streaming.add_twice", (X, Y), {}, "unfused", "add: launch"),
    ("streaming.add_after_copy", (X.t(), Y), {}, "unfused", "copy"),
    ("streaming.add", (X, Y), {"block": 64}, "small_tiles", "add: launch"),
    ("streaming.add", ODD, {}, "narrow_loads", "add: load"),
    ("streaming.add", (X, Y), {"block": 512, "num_warps": 16}, "narrow_loads", "add: load"),
    ("streaming.add_by_rows", (X[:256], Y[:256]), {}, "launch_overhead", "row: launch"),
    ("streaming.scale", (X,), {"programs": 16}, "small_grid", "scale: launch"),
    ("streaming.transpose", (X,), {"rows": 1, "cols": 2048}, "strided", "transpose: store"),
    ("streaming.iterate", (FLOATS,), {}, "arithmetic", "iterate"),
    ("reductions.looped_norm", (X,), {}, "passes", "norm: second pass"),
    ("reductions.norm", (tensor(4096, 2**17),), {"warps": 16}, "spills", "norm: launch"),
    ("reductions.line_max", (X,), {"axis": 0}, "strided", "max: load"),
    ("reductions.line_max", (tensor(4, 2**24),), {}, "small_grid", "max: launch"),
    ("reductions.line_max", (X,), {"block": 32}, "small_tiles", "max: launch"),
    ("reductions.column_sum", (FLOATS,), {}, "atomics", "sum: atomic"),
    ("products.gemm", SQUARES, {"tile": (32, 32, 8), "how": "sum"}, "idle_matrix_unit", "by sum"),
    ("products.gemm", SQUARES, {"tile": (64, 64, 16), "how": "fp32"}, "idle_matrix_unit", "upcast"),
    ("products.gemm", SQUARES, {"tile": (32, 32, 32)}, "small_tiles", "by dot"),
    ("products.gemm", (tensor(128, 2**16), tensor(2**16, 256)), {}, "small_grid", "gemm: launch"),
    ("products.gemm", SKINNY, {"tile": (16, 32, 32)}, "small_grid", "gemm: launch"),
]  # fmt: skip


def profile_of(name, inputs, options, target):
    found = dry_run_of(name, *inputs, target=target, **options)
    flops = 2 * inputs[0].numel() * inputs[1].shape[1] if name.startswith("products") else 0
    return build_profile(setup_of(found, target, flops), found, None)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("name", "inputs", "options", "bottleneck", "comment"), PLANTED)
def test_first_finding_names_the_planted_bottleneck(
    name, inputs, options, bottleneck, comment, target
):
    profile = profile_of(name, inputs, options, target)
    if comment == "by sum" and triton.__version__.startswith("3.6."):
        pytest.skip("Triton 3.6 turns this sum into a dot by itself")
    first = profile.findings[0]
    assert (first.bottleneck, first.line) == (bottleneck, line_of(name, comment))
    assert 1 < first.gain <= profile.time_us / profile.floor_us
    assert not profile.at_floor


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("streaming.add", (X, Y)),
        ("streaming.add", (X[:1024], Y[:1024])),
        ("streaming.gather", (tensor(2**18, 4096), tensor(32768, dtype=torch.int64))),
        ("reductions.norm", (tensor(16384, 4096),)),
        ("reductions.line_max", (tensor(32768, 8192),)),
    ],
)
def test_a_kernel_at_the_floor_gets_no_advice(name, inputs, target):
    profile = profile_of(name, inputs, {}, target)
    assert profile.at_floor
    assert profile.findings == []
    assert profile.bound == "memory"


@pytest.mark.slow
def test_a_well_tiled_gemm_is_not_blamed_for_its_tile_rereads():
    profile = profile_of(
        "products.gemm", SQUARES, {"tile": (128, 256, 64), "num_warps": 8}, "sm_90"
    )
    assert profile.bytes_moved > 10 * profile.bytes_needed
    assert profile.bound == "compute"
    assert profile.findings == []


@pytest.mark.slow
def test_a_gemm_without_stages_is_told_to_pipeline():
    options = {"tile": (128, 256, 64), "num_warps": 8, "num_stages": 1}
    profile = profile_of("products.gemm", SQUARES, options, "sm_90")
    assert profile.findings[0].bottleneck == "unpipelined"


@pytest.mark.parametrize(("lanes", "updates"), [(1, "32,768"), (1024, "33,554,432")])
def test_lanes_that_share_an_address_each_make_an_atomic(lanes, updates):
    first = profile_of("reductions.total", (FLOATS,), {"lanes": lanes}, "sm_90").findings[0]
    assert first.bottleneck == "atomics"
    assert f"about {updates} times" in first.evidence


def test_many_short_launches_are_launch_bound():
    profile = profile_of("streaming.add_by_rows", (X[:256], Y[:256]), {}, "gfx942")
    assert (profile.bound, profile.launches, len(profile.kernels)) == ("launch", 256, 1)


@pytest.mark.slow
def test_no_matrix_units_are_promised_where_triton_uses_none(monkeypatch):
    card = card_for_device(Device("Tesla T4", "sm_75", 40, 2**16, 2**22, 2**34))
    monkeypatch.setattr("tests.support.dry_runs.card_for_target", lambda _: card)
    profile = profile_of("products.gemm", SQUARES, {"tile": (64, 64, 32)}, "sm_75")
    assert profile.kernels[0].matrix_instruction is None
    assert "idle_matrix_unit" not in [finding.bottleneck for finding in profile.findings]
    assert any("vector units" in note for note in profile.notes)
