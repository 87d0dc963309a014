"""Which of an example's calls are timed, what their axes are called, and what `--shape` does."""

import pytest

from flopsmith.formats.registry import read_task, timed_at
from flopsmith.formats.task import recorded_calls
from flopsmith.judge.client import SandboxedJudge
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.failures import Note
from flopsmith.worker.capture.bench import bench_at
from tests.formats.judges import judge_of, note, own_verdict, pool
from tests.formats.samples import write
from tests.formats.test_example_calls import judge_of_script
from tests.serving.test_workloads import DECODE_AND_PREFILL

OPS = """
import torch
import triton
import triton.language as tl

@triton.jit
def _scale(X, W, Y, stride, width, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(X + row * stride + cols, cols < width) * tl.load(W + cols, cols < width)
    tl.store(Y + row * width + cols, x, cols < width)

def scale(x, w):
    return scale_heads(x, w, x.shape[1])

def scale_heads(x, w, head_size):
    y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    _scale[(len(x),)](x, w, y, x.stride(0), head_size, triton.next_power_of_2(head_size))
    return y

def square(x, w):
    return scale_heads(x, w, len(x))

@triton.jit
def _halve(X, Y, N: tl.constexpr):
    tl.store(Y + tl.arange(0, N), tl.load(X + tl.arange(0, N)) / 2)

def one_program(x):
    _halve[(1,)](x, y := torch.empty_like(x), len(x))
    return y
"""


def timed(judge, name):
    return {at.shape.get(name, 1): at.weight for at in judge.setup.workloads}


@pytest.mark.slow
def test_every_batch_size_is_listed_timed_and_weighted_and_a_large_one_is_added(tmp_path):
    script = """
        for batch, count in ((1, 3), (4, 40), (9, 2), (20, 1)):
            for _ in range(count):
                ops.scale(torch.randn(batch, 64), torch.randn(64))
    """
    with judge_of_script(tmp_path, OPS, "scale", script) as judge:
        assert timed(judge, "x_0") == {1: 3, 4: 40, 9: 2, 20: 1, 131072: 43}
        assert "x_0=131072,x_1=64" in note(judge, "larger_bench")
        assert note(judge, "calls_untimed") is None
        assert "too_small_to_time" not in own_verdict(judge).codes
        (most_frequent, count), *others = recorded_calls(judge.task).items()
    assert most_frequent.endswith("x_0=4,x_1=64")
    assert (count, len(others)) == (40, 3)


@pytest.mark.slow
def test_shapes_past_the_limit_are_named(tmp_path):
    kept = Note("calls_unchecked", "Checked 1 of 2 calls.")
    script = """
        for batch in range(2, 12):
            ops.scale(torch.randn(batch, 64), torch.randn(64))
    """
    with judge_of_script(tmp_path, OPS, "scale", script) as judge:
        assert set(range(2, 12)) - timed(judge, "x_0").keys() == {9, 10}
        assert "float32[9, 64]" in note(judge, "calls_untimed")
        assert "float32[10, 64]" in note(judge, "calls_untimed")
        stored = judge.task.model_copy(update={"notes": [*judge.task.notes, kept]})
    with SandboxedJudge.of(timed_at(stored, [{"x_0": 64}]), pool()) as judge:
        assert judge.task.notes == [kept]


@pytest.mark.slow
def test_a_call_that_no_batch_would_spread_over_the_card_is_not_grown(tmp_path):
    with judge_of_script(tmp_path, OPS, "one_program", "ops.one_program(torch.randn(64))") as judge:
        assert judge.setup.bench == [{"x_0": 64}]
        assert "too_small_to_time" in own_verdict(judge).codes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "sizes"),
    [
        ("scale_heads(torch.randn(16, 16), torch.randn(16), 16)", {"x_0": 16, "head_size": 16}),
        ("scale(torch.randn(16, 48)[:, :16], torch.randn(16))", {"x_0": 16, "x_1": 16}),
        ("scale(torch.randn(1, 16), torch.randn(16))", {"x_0": 1, "x_1": 16}),
        ("square(torch.randn(16, 16), torch.randn(16))", {"x_0": 16}),
    ],
)
def test_two_axes_are_one_only_if_the_original_needs_that(tmp_path, call, sizes):
    with judge_of_script(tmp_path, OPS, call.partition("(")[0], f"ops.{call}") as judge:
        assert judge.setup.bench[0] == sizes
        assert bool(note(judge, "equal_axes")) is (len(sizes) == 1)
        assert own_verdict(judge).correct
        if "head_size" in sizes:
            mixed_up = judge.task.start.replace("_scale[(len(x),)]", "_scale[(head_size,)]")
            assert judge.check(mixed_up).failure


@pytest.mark.slow
def test_a_square_product_has_three_axes(tmp_path):
    source = (DECODE_AND_PREFILL / "ops.py").read_text()
    script = "ops.project(torch.randn(32, 32).half(), torch.randn(32, 32).half())"
    with judge_of_script(tmp_path, source, "project", script) as judge:
        assert list(judge.setup.bench[0]) == ["a_0", "a_1", "b_1"]


@pytest.mark.slow
def test_a_shape_is_changed_for_both_dtypes_with_no_new_recording(tmp_path):
    script = """
        for dtype in (torch.float16, torch.float32, torch.float32):
            ops.scale(torch.randn(6, 64).to(dtype), torch.randn(64).to(dtype))
    """
    with judge_of_script(tmp_path, OPS, "scale", script) as judge:
        write(tmp_path / "task", judge.task.files | {"kernel.py": judge.task.start})
    (tmp_path / "try_it.py").unlink()
    assert sum(recorded_calls(read_task(tmp_path / "task")).values()) == 3
    with judge_of(tmp_path / "task", x_0=4096) as judge:
        assert [(at.shape["x_0"], at.weight) for at in judge.setup.workloads] == [(4096, 1)] * 2
        assert len({shape["call"] for shape in judge.setup.bench}) == 2


def test_a_shape_applies_to_each_kind_of_call_that_has_the_same_sizes():
    own = [
        {"call": "f_1", "m": 8, "n": 4},
        {"call": "f_1", "m": 2, "n": 4},
        {"call": "f_2", "m": 8, "n": 6},
        {"call": "f_3", "m": 8},
    ]
    assert bench_at(own, [{"m": 1}]).shapes == [own[0] | {"m": 1}, own[2] | {"m": 1}]
    assert bench_at(own, [{"call": "f_3", "m": 1}]).shapes == [{"call": "f_3", "m": 1}]
    with pytest.raises(UsageError, match="34 shapes to time, and the limit is 32"):
        bench_at(own, [{"m": m} for m in range(17)])


SCATTER = """
import torch
import triton
import triton.language as tl

@triton.jit
def _put(TABLE, SLOTS, ROWS, width, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(ROWS + row * width + cols, cols < width)
    tl.store(TABLE + tl.load(SLOTS + row) * width + cols, values, cols < width)

def put(table, slots, rows):
    _put[len(rows), triton.cdiv(rows.shape[1], 128)](table, slots, rows, rows.shape[1], 128)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("slots", "grows"),
    [
        ("torch.tensor([19, 2, 30, 7])", True),
        ("torch.randperm(20)", True),
        ("torch.tensor([19, 2, 19, 7])", False),
    ],
)
def test_a_scatter_grows_with_its_table_only_if_its_indices_stay_distinct(tmp_path, slots, grows):
    script = f"""
        slots = {slots}
        ops.put(torch.randn(40, 16), slots, torch.randn(len(slots), 16))
    """
    with judge_of_script(tmp_path, SCATTER, "put", script) as judge:
        own, *larger = judge.setup.bench
        assert ("too_small_to_time" not in own_verdict(judge).codes) == grows == bool(larger)
    for shape in larger:
        assert shape["table_0"] * own["slots_0"] == own["table_0"] * shape["slots_0"]
        assert shape["table_1"] == 16


GATHER = """
import triton
import triton.language as tl

@triton.jit
def rows(table_ptr, ids_ptr, out_ptr, width, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    found = tl.load(table_ptr + tl.load(ids_ptr + row) * width + cols, mask=cols < width)
    tl.store(out_ptr + row * width + cols, found, mask=cols < width)

def look_up(ids, table, out):
    width = table.shape[1]
    rows[(len(ids),)](table, ids, out, width, BLOCK=triton.next_power_of_2(width))
"""


@pytest.mark.slow
def test_a_gather_into_a_given_buffer_grows_with_its_indices(tmp_path):
    script = (
        "ops.look_up(torch.tensor([3, 9, 3, 30, 7, 0]), torch.randn(40, 16), torch.zeros(6, 16))"
    )
    with judge_of_script(tmp_path, GATHER, "look_up", script) as judge:
        own, larger = judge.setup.bench
    assert larger == own | {"ids_0": larger["ids_0"]}
    assert larger["ids_0"] > 10_000
