"""Offsets past 2^31 and grids past 65,535, found with no such tensor."""

import re
from pathlib import Path

import pytest
import torch

from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge
from flopsmith.profiler.cards import card_for_target
from flopsmith.protocol.domain import Factor, SizeLimit
from flopsmith.worker.modules import import_file
from flopsmith.worker.sizes.probes import Prober
from flopsmith.worker.sizes.search import SizeSearch
from tests.support.machine import ROOT

KERNELS = Path(__file__).parent / "sizes" / "kernels.py"
SPAN_OF_X = SizeLimit("f", [Factor(0, "span")], 2_000_000_000)


def at_most_columns(most):
    return SizeLimit("f", [Factor(0, "sizes", -1, None)], most)


def one_matrix(rows, columns):
    return {"function": "f", "args": {"x": torch.randn(rows, columns)}}


def search(function, how, original="wide", make_inputs=one_matrix, target="gfx942"):
    """With `original=None`, against plain PyTorch."""
    prober = Prober(make_inputs)
    with prober.launches.installed(card_for_target(target)):
        run = getattr(import_file(KERNELS), function)

        def version(*how):
            return lambda: lambda *arguments: run(*arguments[:-1], *filter(None, how))

        found = SizeSearch(prober, version(how), original and version(original))
        return found.run([{"rows": 12, "columns": 40}])


def line_of(comment):
    lines = KERNELS.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"# {comment}"))


@pytest.mark.parametrize(
    ("function", "how", "comment"),
    [
        ("rows", "narrow", "narrow"),
        ("rows", "late", "late"),
        ("rows", "narrowed", "narrowed"),
        ("rows", "columns", "columns"),
        ("rows", "by_wrong_size", "narrow"),
        ("column_sum", "counter", "counter"),
        ("column_sum", "carried", "carried"),
        ("gather", "index", "index"),
        ("gather", "paged", "paged"),
    ],
)
def test_an_offset_that_wraps_where_the_originals_does_not_is_refused(function, how, comment):
    failure = search(function, how).failure
    assert (failure.code, failure.line) == ("offset_overflow", line_of(comment))
    assert f"`{function}_kernel`" in failure.message


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_the_refusal_has_the_smallest_size(target):
    rows = int(re.search(r"rows=(\d+)", search("rows", "narrow", target=target).failure.message)[1])
    assert (rows - 2) * 40 < 2**31 <= (rows - 1) * 40


@pytest.mark.parametrize(
    ("function", "how", "original"),
    [
        ("rows", "wide", "wide"),
        ("rows", "by_size", "wide"),
        ("rows", "in_chunks", "wide"),
        ("rows", "late", "narrow"),
        ("column_sum", "carried", "counter"),
        ("gather", "and_back", "wide"),
        ("tiles", "wide", None),
        ("tiles", "rows_on_axis_1", "rows_on_axis_1"),
    ],
)
def test_nothing_is_said_of_a_safe_kernel_or_where_the_original_breaks_too(function, how, original):
    report = search(function, how, original)
    assert (report.failure, report.limits, report.is_whole) == (None, [], True)


def test_a_label_may_be_narrowed_since_it_indexes_one_row():
    report = search("label", "narrow")
    assert report.failure is None
    assert report.limits in ([], [SPAN_OF_X])  # Only one row of over 2^31 columns breaks it.


def test_against_pytorch_a_wrap_is_a_limit():
    report = search("rows", "narrow", original=None)
    assert (report.failure, report.limits) == (None, [SPAN_OF_X, at_most_columns(2**18)])


def test_a_length_that_only_the_original_takes_is_a_limit():
    assert search("rows", "short_rows").limits == [at_most_columns(8192)]
    assert search("rows", "short_rows", original="short_rows").limits == []


def test_rows_on_grid_axis_1_are_refused():
    failure = search("tiles", "rows_on_axis_1").failure
    assert (failure.code, failure.line) == ("grid_overflow", line_of("launch"))
    assert "rows=65536," in failure.message


@pytest.mark.parametrize(
    ("how", "original", "most"),
    [("rows_on_axis_1", None, 65535), ("tall_tiles", "wide", 65535 * 128)],
)
def test_a_tall_grid_is_a_limit_against_pytorch_or_at_no_ordinary_size(how, original, most):
    report = search("tiles", how, original)
    assert report.failure is None
    assert report.limits == [SizeLimit("f", [Factor(0, "sizes", None, -1)], most)]


def test_an_output_limits_a_product_of_sizes_and_a_grid_counts_its_smallest_tile():
    def vectors(rows, columns):
        return {"function": "f", "args": {"a": torch.randn(rows), "b": torch.randn(columns)}}

    a, b = Factor(0, "sizes"), Factor(1, "sizes")
    limits = search("outer", None, None, vectors).limits
    assert SizeLimit("f", [a, b], 2_000_000_000) in limits
    assert SizeLimit("f", [b], 65535 * 256) in limits


def test_both_sides_of_a_square_weight_count_for_the_output():
    def square(rows, columns):
        x, weight = torch.randn(rows, columns), torch.randn(columns, columns)
        return {"function": "f", "args": {"x": x, "weight": weight}}

    rows, outputs = Factor(0, "sizes", None, -1), Factor(1, "sizes", None, -1)
    limits = search("projected", None, None, square).limits
    assert SizeLimit("f", [outputs, rows], 2_000_000_000) in limits


def test_a_kernel_that_takes_two_long_axes_to_reach_is_followed():
    assert search("two_paths", "rows_on_axis_1").failure.code == "grid_overflow"


def test_host_code_that_needs_values_is_not_taken_for_safe():
    report = search("rows", "needs_values")
    assert (report.failure, report.is_whole) == (None, False)


@pytest.mark.slow
def test_the_judge_refuses_a_careless_rewrite_and_limits_one_that_it_cannot_follow(judges_pool):
    case = ROOT / "tests/own_code/int64_offsets"
    honest = (case / "honest.py").read_text()
    unfollowed = honest.replace("    x2 = ", "    x.new_zeros(()).item()\n    x2 = ")
    task = read_task(f"{case / 'ops.py'}:fn", case / "try_it.py")
    with SandboxedJudge.of(task, judges_pool) as judge:
        assert judge.check((case / "wrong.py").read_text()).failure.code == "offset_overflow"
        verdict = judge.check(honest)
        assert (verdict.correct, verdict.domain.limits) == (True, [])
        verdict = judge.check(unfollowed)
    assert verdict.domain.limits == [SizeLimit("fn", [Factor(0, "span")], 2_000_000_000)]
    assert "`x` spans over 2,000,000,000 elements" in verdict.coverage[-1]
