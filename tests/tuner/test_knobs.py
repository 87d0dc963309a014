from pathlib import Path

import pytest

from flopsmith.pysource.dataflow import Code
from flopsmith.tuner.space import Space
from tests.support.surface_judge import SurfaceJudge
from tests.support.tuner_kernels import COPY, GEMM, GROUPED_GEMM, ROW_SUM, WHOLE_ROW, file_of

ROOT = Path(__file__).parents[2]
N = 2**20 + 1


class Reading:
    def __init__(self, source, *inputs, target="sm_90"):
        self.judge = SurfaceJudge(None, *(inputs or [N]), target=target)
        self.space = Space(Code(source), self.judge.dry_run(source), self.judge.setup.card, [])
        self.knobs = {knob.label: knob for knob in self.space.knobs}
        self.free = {label for label, knob in self.knobs.items() if not knob.is_option}

    def source(self, **values):
        changes = {self.knobs[label]: value for label, value in values.items()}
        return self.space.source(self.space.set(self.space.start, changes))

    def launches(self, **values):
        return self.judge.launches(self.source(**values))


WAYS_TO_WRITE = {
    "repeated literal": ("copy[(triton.cdiv(n, 1024),)](0, n, B=1024)", ""),
    "by position": ("copy[(triton.cdiv(n, 1024),)](0, n, 1024)", ""),
    "after a star": ("copy[triton.cdiv(n, 1024),](*(0, n), 1024)", ""),
    "rounded up by hand": ("copy[((n + 1023) // 1024,)](0, n, B=1024)", ""),
    "rounded up in two terms": ("copy[((n + 1024 - 1) // 1024,)](0, n, B=1024)", ""),
    "negated floor": ("copy[(-(-n // 1024),)](0, n, B=1024)", ""),
    "math.ceil": ("copy[(math.ceil(n / 1024),)](0, n, B=1024)", ""),
    "shift": ("b = 1 << 10\ncopy[((n + b - 1) // b,)](0, n, b)", ""),
    "lambda": ('copy[lambda m: (triton.cdiv(n, m["B"]),)](0, n, B=1024)', ""),
    "module name": ("copy[(triton.cdiv(n, SIZE),)](0, n, SIZE)", "SIZE: int = 1024"),
    "name in the grid only": ("copy[(triton.cdiv(n, SIZE),)](0, n, 1024)", "SIZE = 1024"),
    "tuple": ("w, b = 4, 1024\ncopy[(triton.cdiv(n, b),)](0, n, b, num_warps=w)", ""),
    "reassigned": ("b = 7\nb = 1024\ng = 3\ng = (triton.cdiv(n, b),)\ncopy[g](0, n, b)", ""),
    "branch": ("b = 1024 if n > 99 else 32\ncopy[(triton.cdiv(n, b),)](0, n, b)", ""),
    "dict": ('copy[(triton.cdiv(n, C["B"]),)](0, n, **C)', 'C = {"B": 1024, "num_warps": 4}'),
    "dict call": ("c = dict(B=1024)\ncopy[(triton.cdiv(n, 1024),)](0, n, **c)", ""),
    "function result": (
        "b, w = pick(n)\ncopy[(triton.cdiv(n, b),)](0, n, b, num_warps=w)",
        "def pick(n):\n    if n < 99:\n        return 32, 1\n    return 1024, 4",
    ),
    "own rounding function": (
        "copy[(blocks(n, 1024),)](0, n, 1024)",
        "def blocks(a, b):\n    return (a + b - 1) // b",
    ),
    "host default": ("go(n)", "def go(n, b=1024):\n    copy[(triton.cdiv(n, b),)](0, n, b)"),
    "host argument": ("go(n, 1024)", "def go(n, b):\n    copy[(triton.cdiv(n, b),)](0, n, b)"),
    "attribute": (
        "Model().forward(n)",
        "class Model:\n    def __init__(self):\n        self.b = 1024\n"
        "    def forward(self, n):\n        copy[(triton.cdiv(n, self.b),)](0, n, self.b)",
    ),
    "stored launcher": ("go = copy[(triton.cdiv(n, 1024),)]\ngo(0, n, 1024)", ""),
    "cap": ("b = min(triton.next_power_of_2(n), 1024)\ncopy[(triton.cdiv(n, b),)](0, n, b)", ""),
}


@pytest.mark.parametrize(("body", "top"), WAYS_TO_WRITE.values(), ids=WAYS_TO_WRITE)
def test_the_grid_follows_the_block_however_it_is_written(body, top):
    source = file_of(COPY, body, top)
    reading = Reading(source)
    assert reading.free == {"B"}
    assert reading.source() == source
    for size in (256, 4096):
        [launch] = reading.launches(B=size, num_warps=8)
        assert (launch.constants["B"], launch.options["num_warps"]) == (size, 8)
        assert launch.grid[0] == -(-N // size)


@pytest.mark.parametrize(
    ("kernel", "top", "size"),
    [
        (COPY.replace("constexpr", "constexpr = 1024"), "", "1024"),
        (COPY.replace(", B: tl.constexpr", ""), "B = tl.constexpr(1024)", "B.value"),
        (COPY.replace(", B: tl.constexpr", ""), "B: tl.constexpr = 1024", "1024"),
        (COPY.replace(", B: tl.constexpr):", "):\n    B: tl.constexpr = 1024"), "", "1024"),
        ('@triton.heuristics({"B": lambda args: 1024})' + COPY, "", "1024"),
    ],
    ids=["default", "global", "annotated global", "in the body", "heuristic"],
)
def test_a_block_that_the_launch_does_not_pass(kernel, top, size):
    source = file_of(kernel, f"copy[(triton.cdiv(n, {size}),)](0, n)", top)
    assert Reading(source).source(B=2048) == source.replace("1024", "2048")


@pytest.mark.parametrize(
    ("kernel", "body", "grid"),
    [
        (GEMM, "gemm[triton.cdiv(n, 64), triton.cdiv(m, 64)](0, m, n, k, 64, 64, 64)", (64, 8, 1)),
        (
            GROUPED_GEMM,
            "gemm[(triton.cdiv(m, 64) * ((n + 63) // 64),)](0, m, n, k, 64, 64, 64, 8)",
            (512, 1, 1),
        ),
    ],
    ids=["two axes", "one axis"],
)
def test_equal_tiles_each_move_their_own_part_of_the_grid(kernel, body, grid):
    reading = Reading(file_of(kernel, body, signature="m, n, k"), 1024, 2048, 512)
    [launch] = reading.launches(P=128, Q=32, R=16)
    assert launch.grid == grid
    assert "cdiv(m, 128)" in reading.source(P=128)
    assert min(reading.knobs["R"].choices) == 16
    assert ("G" in reading.knobs) == (kernel is GROUPED_GEMM)


def test_a_flag_computed_from_a_repeated_number_follows_it():
    kernel = GEMM.replace("R: tl.constexpr", "R: tl.constexpr, EVEN: tl.constexpr")
    body = "gemm[triton.cdiv(n, 64), triton.cdiv(m, 64)](0, m, n, k, 64, 64, 32, k % 32 == 0)"
    reading = Reading(file_of(kernel, body, signature="m, n, k"), 512, 512, 96)
    assert reading.free == {"P", "Q", "R"}
    assert reading.launches(R=64)[0].constants["EVEN"] is False


def test_a_buffer_sized_by_the_grid_follows_too():
    body = "sums = [0] * triton.cdiv(n, 1024)\ncopy[(triton.cdiv(n, 1024),)](sums, n, 1024)"
    source = file_of(COPY, body)
    assert Reading(source).source(B=512) == source.replace("1024", "512")


@pytest.mark.parametrize(
    ("kernel", "body"),
    [
        (WHOLE_ROW, "whole_row[(8,)](0, n, 1024)"),
        (WHOLE_ROW, "whole_row[(8,)](0, n, min(triton.next_power_of_2(n), 4096))"),
        (COPY, "copy[(n,)](0, n, B=128)"),
        (ROW_SUM, "row_sum[(8,)](0, n, B=n)"),
        (COPY + WHOLE_ROW, "b = 1024\ncopy[(n // b,)](0, n, b)\nwhole_row[(8,)](0, n, b)"),
        (
            """
            @triton.jit
            def heads(x, H: tl.constexpr, MODE: tl.constexpr, PACK: tl.constexpr):
                for i in range(tl.program_id(0) // H):
                    if MODE == 2:
                        tl.store(x + i // PACK, 0)
            """,
            "heads[(n * 32,)](0, 32, 2, 8)",
        ),
    ],
    ids=["row", "capped row", "head size", "problem size", "shared with a row", "flags"],
)
def test_what_is_no_knob(kernel, body):
    assert Reading(file_of(kernel, body), 1000).free == set()


def test_a_computed_step_gains_a_cap():
    reading = Reading(file_of(ROW_SUM, "row_sum[(8,)](0, n, triton.next_power_of_2(n))"), 5000)
    assert max(reading.knobs["B"].choices) == 8192
    assert "(0, n, min(triton.next_power_of_2(n), 2048))" in reading.source(B=2048)


def test_a_tile_does_not_outgrow_its_axis():
    body = "gemm[triton.cdiv(n, 16), triton.cdiv(m, 16)](0, m, n, k, 16, 16, 16)"
    reading = Reading(file_of(GEMM, body, signature="m, n, k"), 24, 4096, 4096)
    assert reading.knobs["P"].choices == {16, 32}


def test_persistent_programs_and_loop_stages():
    kernel = """
    @triton.jit
    def walk(x, n, B: tl.constexpr, PROGRAMS: tl.constexpr):
        for block in tl.range(tl.program_id(0), tl.cdiv(n, B), PROGRAMS, num_stages=2):
            tl.store(x + block * B + tl.arange(0, B), 0)
    """
    reading = Reading(file_of(kernel, "walk[(min(132, n),)](0, n, 512, 132)"))
    assert set(reading.knobs) == {"B", "PROGRAMS", "loop stages", "num_warps"}
    assert reading.launches(PROGRAMS=264)[0].grid[0] == 264


def test_a_while_loop_steps_like_a_for_loop():
    kernel = """
    @triton.jit
    def fill(x, n, B: tl.constexpr):
        start = 0
        while start < n:
            tl.store(x + start + tl.arange(0, B), 0)
            start += B
    """
    assert Reading(file_of(kernel, "fill[(1,)](0, n, 512)")).free == {"B"}


def test_launches_have_their_own_knobs_unless_they_share_a_number():
    apart = "copy[(triton.cdiv(n, 64),)](0, n, 64)\ncopy[(triton.cdiv(n, 64),)](0, n, 64)"
    reading = Reading(file_of(COPY, apart))
    first, _ = sorted(reading.free)
    assert [launch.constants["B"] for launch in reading.launches(**{first: 128})] == [128, 64]

    shared = "grid = (triton.cdiv(n, 64),)\ncopy[grid](0, n, 64)\ncopy[grid](0, n, 64)"
    source = file_of(COPY, shared)
    assert Reading(source).source(B=128) == source.replace("64", "128")


def test_a_launch_that_is_never_reached_has_no_knobs_but_stays_right():
    body = """
    b = 256
    if n < 9:
        copy[(triton.cdiv(n, 256),)](0, n, b)
        copy[(triton.cdiv(n, 32),)](0, n, 32)
    else:
        copy[(triton.cdiv(n, b),)](0, n, b)
    """
    source = file_of(COPY, body)
    reading = Reading(source)
    assert set(reading.knobs) == {"B", "num_warps"}
    assert reading.source(B=512) == source.replace("256", "512")


@pytest.mark.parametrize(
    ("target", "with_dot", "without"),
    [
        ("sm_90", set(), set()),
        ("gfx942", {"waves_per_eu", "matrix_instr_nonkdim", "kpack"}, {"waves_per_eu"}),
        ("gfx950", {"waves_per_eu", "matrix_instr_nonkdim"}, {"waves_per_eu"}),
    ],
)
def test_options_are_offered_where_they_can_matter(target, with_dot, without):
    gemm = Reading(file_of(GEMM, "gemm[1, 1](0, n, n, n, 64, 64, 64)"), target=target)
    assert gemm.knobs.keys() - gemm.free == {"num_warps", "num_stages", *with_dot}
    rows = Reading(file_of(ROW_SUM, "row_sum[(8,)](0, n, 64)"), target=target)
    assert rows.knobs.keys() - rows.free == {"num_warps", *without}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("(0, n, 64)  # why", "(0, n, 64, num_warps=8)  # why"),
        ("(0, n, 64, num_warps=max(n // 2**18, 1))", "(0, n, 64, num_warps=8)"),
        ("(\n    0, n, 64\n)", "(\n    0, n, 64,\n    num_warps=8\n)"),
        ("(0, n,\n        B=64)", "(0, n,\n        B=64, num_warps=8)"),
        (
            "(\n    0,\n    n,  # length\n    B=64,  # why\n)",
            "(\n    0,\n    n,  # length\n    B=64,  # why\n    num_warps=8,\n)",
        ),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_option_is_written_in_the_layout_of_its_call(before, after, newline):
    before, after = (
        file_of(ROW_SUM, f"row_sum[(8,)]{call}").replace("\n", newline) for call in (before, after)
    )
    assert Reading(before).source(num_warps=8) == after


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "inputs", "free"),
    [
        ("tasks/gemm_fp16/kernel.py", 2, {"BLOCK_M", "BLOCK_N", "BLOCK_K"}),
        ("tasks/softmax/kernel.py", 1, {"BLOCK"}),
        ("tasks/swiglu/kernel.py", 2, {"BLOCK"}),
        ("tests/cases/matmul/accept/helper_functions.py", 2, {"TILE", "STEP"}),
        ("tests/cases/matmul/accept/split_k_atomics.py", 2, {"TILE", "STEP", "grid[2]", "BLOCK"}),
        (
            "tests/cases/softmax/accept/two_kernels.py",
            1,
            {"stats_kernel.BLOCK", "scale_kernel.BLOCK"},
        ),
    ],
)
def test_whole_files(path, inputs, free):
    import torch  # Only here, so that the quick tests do without it.

    tensors = [torch.empty(4096, 4096, device="meta")] * inputs
    reading = Reading((ROOT / path).read_text(), *tensors)
    assert reading.free == free
    if "TILE" in free:
        assert reading.launches(TILE=128, STEP=16)[0].grid[:2] == (32, 32)
