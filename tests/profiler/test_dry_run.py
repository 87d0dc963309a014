import pytest
import torch
from triton.compiler.errors import CompilationError

from tests.support.dry_runs import dry_run_of, line_of, tensor

X = tensor(1024, 4096)
SIZE = 2 * X.numel()
SQUARES = (tensor(4096, 4096), tensor(4096, 4096))


def test_a_launch_is_described_as_compiled():
    found = dry_run_of("streaming.add", X, tensor(1024, 4096), waves_per_eu=2)
    (launch,) = found.launches
    assert (launch.name, launch.grid) == ("add_kernel", (2048, 1, 1))
    assert launch.line == line_of("streaming", "add: launch")
    assert launch.constants == {"BLOCK": 2048}
    assert launch.options["waves_per_eu"] == 2
    assert (launch.spills, launch.has_dot, launch.stored_bytes) == (0, False, SIZE)
    assert [found.buffers[a.buffer].role for a in launch.accesses] == ["input", "input", "output"]


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
@pytest.mark.parametrize(("size", "bits"), [(2**20, 128), (2**20 + 1, 16)])
def test_load_width_follows_divisibility_and_masks_are_honoured(size, bits, target):
    found = dry_run_of("streaming.add", tensor(size), tensor(size), target=target)
    assert {access.width_bits for access in found.launches[0].accesses} == {bits}
    assert found.bytes_moved == 3 * 2 * size


@pytest.mark.parametrize("rows", [64, 640_000])
def test_passes_are_counted_at_any_size(rows):
    found = dry_run_of("reductions.looped_norm", tensor(rows, 32768))
    assert found.bytes_moved == 4 * 2 * rows * 32768
    assert [a.revisit for a in found.launches[0].accesses] == [False, True, True, False]


def test_a_while_loop_is_followed_to_its_end():
    found = dry_run_of("streaming.scale", X, programs=16)
    assert found.bytes_moved == 2 * SIZE
    assert found.launches[0].counts.loop_trips == 128


def test_programs_that_return_early_move_nothing():
    assert dry_run_of("wrappers.oversized_grid", X).bytes_moved == pytest.approx(2 * SIZE, rel=0.01)


def test_a_strided_access_has_its_stride_and_waste():
    load = dry_run_of("reductions.line_max", X, axis=0).launches[0].accesses[0]
    assert (load.bytes, load.sector_bytes, load.stride_bytes) == (SIZE, 16 * SIZE, 2 * 4096)


@pytest.mark.parametrize(("how", "share"), [("dot", 1), ("triangular", 65 / 128)])
def test_matrix_flops(how, share):
    launch = dry_run_of("products.gemm", *SQUARES, tile=(64, 64, 32), how=how).launches[0]
    (dot,) = launch.dots
    assert dot.flops == pytest.approx(share * 2 * 4096**3)
    assert (dot.tile, dot.precision) == ((64, 64, 32), "f16")
    assert launch.matrix_instruction.startswith("v_mfma")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_descriptors_are_counted_within_their_bounds(target):
    found = dry_run_of(
        "products.descriptor_gemm", tensor(200, 512), tensor(512, 128), target=target
    )
    moved = {access.argument: access.bytes for access in found.launches[0].accesses}
    assert moved == {"a_desc": 2 * 204_800, "b_ptr": 4 * 131_072, "c_desc": 51_200}


def test_pytorch_work_in_the_wrapper_is_recorded():
    found = dry_run_of("streaming.add_after_copy", tensor(4096, 1024).t(), X)
    (copy,) = found.operators
    assert (copy.name, copy.bytes, copy.line) == ("clone", 2 * SIZE, line_of("streaming", "copy"))
    (fill,) = dry_run_of("reductions.column_sum", tensor(8, 1024, dtype=torch.float32)).operators
    assert (fill.reads, fill.bytes) == ({}, 4096)


@pytest.mark.slow
def test_too_much_shared_memory_is_a_failure_with_figures():
    failure = dry_run_of("products.gemm", *SQUARES, tile=(32, 32, 256), num_stages=4).failure
    assert (failure.kind, failure.line) == ("compile", line_of("products", "gemm: launch"))
    assert "65536" in failure.message
    assert "num_stages" in failure.message
    assert failure.code == "does_not_fit"


def test_an_amd_option_fails_on_nvidia():
    failure = dry_run_of("streaming.add", X, X, target="sm_90", waves_per_eu=2).failure
    assert failure.code == "compile"
    assert "waves_per_eu" in failure.message


def test_autotune_takes_the_first_config_that_fits():
    found = dry_run_of("wrappers.autotuned", X)
    assert [launch.constants for launch in found.launches] == [{"BLOCK": 1024}]
    assert "autotuned" in found.notes[0]


def test_heuristics_and_empty_grids():
    assert dry_run_of("wrappers.by_heuristics", tensor(1000)).launches[0].constants["BLOCK"] == 1024
    assert dry_run_of("wrappers.empty_grid", X).launches == []


def test_without_count_it_only_compiles():
    (launch,) = dry_run_of("streaming.add", X, X, count=False).launches
    assert launch.counts is None
    assert launch.registers > 0


def test_host_code_that_needs_data_is_a_gap():
    found = dry_run_of("wrappers.data_dependent", X)
    assert "needs the values" in found.gap
    assert found.failure is None


def test_endless_launches_are_a_gap(monkeypatch):
    monkeypatch.setattr("flopsmith.worker.analysis.dry_run." + "MAX_LAUNCHES", 50)
    assert "over 50 launches" in dry_run_of("wrappers.endless", X).gap


def test_errors_propagate_even_if_swallowed():
    with pytest.raises(CompilationError):
        dry_run_of("wrappers.swallows_compile_error", X)
    with pytest.raises(RuntimeError, match="own error"):
        dry_run_of("wrappers.raises", X)


@pytest.mark.parametrize(
    ("function", "reason"), [("in_gluon", "Gluon"), ("stored_by_assembly", "inline assembly")]
)
def test_what_cannot_be_counted_is_a_gap_and_no_failure(function, reason):
    found = dry_run_of(f"low_level.{function}", tensor(4096, dtype=torch.float32), target="sm_90")
    assert reason in found.gap
    assert found.launches[0].registers


def test_a_register_in_inline_assembly_is_no_value():
    x = tensor(4096, dtype=torch.float32)
    assert dry_run_of("low_level.lane_numbers", x, target="sm_90").bytes_moved == 4 * 4096


def test_an_address_may_come_from_a_reduction():
    found = dry_run_of("reductions.chosen_row", X, tensor(32, dtype=torch.int32))
    assert (found.gap, found.bytes_moved) == (None, 4 * 32 + 2 * 2 * 4096)
