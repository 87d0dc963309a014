"""What the page claims, and where its charts put it."""

import io
import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from flopsmith.judge.verdict import Ratio
from flopsmith.report.page.charts import Scale, roofline_chart, roofline_points, speedup_chart
from flopsmith.report.page.render import diff_of, render_page
from flopsmith.report.terminal import show_summary, show_verdict
from tests.report.pages import headline_in, make_record, text_of

NO_PYTORCH = {"torch_us": None, "over_torch": None}


def printed(show, *arguments):
    console = Console(file=io.StringIO(), width=120)
    show(*arguments, console)
    return console.file.getvalue()


def test_a_measured_run_has_intervals_its_error_and_its_spend():
    page = render_page(make_record())
    assert headline_in(page) == "3.00x faster than the original"
    assert "3.00x 2.97 to 3.03 (95%)" in text_of(page, "verdict")
    assert "best 44 0.75 of 3 1.25 of 3" in text_of(page, "error")
    assert "Tokens 12,345 of 1,000,000 Cost $0.42 estimated" in text_of(page, "spend")
    assert "line 9: x = tl.load(" in text_of(page, "attempts")
    for section in ("verdict", "speedup", "attempts"):
        assert "estimate" not in text_of(page, section)


def test_an_estimate_is_marked_wherever_it_stands():
    page = render_page(make_record(basis="estimated"))
    assert headline_in(page) == "3.00x faster than the original, estimated"
    for section in ("verdict", "speedup", "roofline", "attempts"):
        assert "estimated" in text_of(page, section)
    assert "95%" not in text_of(page)


@pytest.mark.parametrize(
    ("ratio", "standing"),
    [
        ((0.8, 0.7, 0.9), "slower than"),
        ((1.03, 0.99, 1.1), "level with"),
        ((2, 1.9, 2.1), "faster"),
    ],
)
def test_the_verdict_says_how_the_winner_stands_against_pytorch(ratio, standing):
    over_torch = Ratio(**dict(zip(("speedup", "low", "high"), ratio, strict=True)))
    page = render_page(make_record(speed={"over_torch": over_torch}))
    assert f"It is {standing}" in text_of(page, "verdict")


def test_an_unfinished_run_claims_no_proof():
    page = render_page(make_record(status="running", stopped=None))
    assert headline_in(page) == "Not finished"
    assert "has not been confirmed" in text_of(page, "verdict")
    assert "judged again" not in text_of(page)


def test_an_error_that_is_not_against_float64_says_so():
    record = make_record()
    record.result.best.verdict.unchecked = ["Races.", "Error against float64: it has no such run."]
    error = text_of(render_page(record), "error")
    assert ("it has no such run" in error, "Races" in error) == (True, False)


def test_a_task_with_no_pytorch_time_has_no_such_peer(tmp_path):
    record = make_record(speed=NO_PYTORCH)
    assert "eager" not in text_of(render_page(record))
    assert "PyTorch" not in printed(show_summary, record.result, tmp_path, True).split("Stopped")[0]


def test_an_eager_start_and_the_library_share_are_said_everywhere(tmp_path):
    record = make_record(speed={"library_share": 0.62}, starts_from_eager=True)
    page, summary = render_page(record), printed(show_summary, record.result, tmp_path, True)
    assert headline_in(page) == "3.00x faster than eager PyTorch"
    assert "library calls 62%" in text_of(page, "verdict")
    assert text_of(page, "verdict").count("Over eager PyTorch") == 1
    assert ("over eager" in summary, "over start" in summary) == (True, False)
    for text in (summary, printed(show_verdict, record.result.best.verdict, "")):
        assert "Library calls: 62%" in text


def test_a_winner_with_no_time_and_no_background_still_has_a_page():
    record = replace(make_record(()), background=None)
    record.result.best.verdict.speed = None
    page = render_page(record)
    assert headline_in(page) == "Nothing faster was found"
    assert "does not hold the card's limits" in text_of(page, "roofline")


def test_speedups_lie_between_their_intervals_and_beside_the_peers():
    plot = speedup_chart(make_record((2, None, 4)))
    heights = {mark.attempt: mark.place[1] for mark in plot.marks}
    lines = {stroke.kind: stroke for stroke in plot.strokes}
    assert heights[1] == lines["eager"].start[1]
    assert heights[1] == pytest.approx((lines["start"].start[1] + heights[3]) / 2, abs=0.1)
    assert lines["interval best"].start[1] > heights[None] > lines["interval best"].end[1]
    assert heights[2] > plot.height


def test_a_kernel_at_the_floor_touches_the_roof():
    record = make_record((5,))
    plot = roofline_chart(record.background.roof, roofline_points(record))
    under_roof = next(stroke.end for stroke in plot.strokes if stroke.kind == "guide")
    assert [label.text for label in plot.labels] == ["original", "eager PyTorch", "best"]
    assert plot.marks[-1].place == under_roof


def test_a_task_that_only_moves_data_is_held_to_the_memory_roof():
    record = make_record((4,))
    record.background.roof.flops = 0
    roofline = text_of(render_page(record), "roofline")
    assert "only roof is the memory's 3.0 TB/s" in roofline
    assert "best 25.0 µs 2.4 TB/s 80%" in roofline


@given(st.lists(st.floats(1e-6, 1e16) | st.sampled_from([0, math.inf, math.nan]), max_size=4))
def test_any_axis_has_a_few_ticks_inside_it(values):
    axis = Scale.log_around(values)
    assert 2 <= len(axis.ticks()) <= 7
    assert all(0 <= axis.share(value) <= 1 for value in (*axis.ticks(), *values))


@given(*[st.lists(st.sampled_from(["a", "b", "c\f", ""]), max_size=30)] * 2)
def test_a_diff_numbers_lines_as_the_new_file_does(old, new):
    diff = diff_of(*("".join(f"{line}\n" for line in lines) for lines in (old, new)))
    assert diff.added - diff.removed == len(new) - len(old)
    assert all(new[line.number - 1] == line.text for line in diff.lines if line.number)
    assert bool(diff.lines) == (old != new)


@pytest.mark.slow
def test_a_huge_diff_is_cut_and_says_so():
    before, after = ("".join(f"{n % step}\n" for n in range(50_000)) for step in (997, 991))
    diff = diff_of(before, "x" * 9_000 + after)
    assert (len(diff.lines), diff.left_out > 90_000) == (400, True)
    assert diff_of("", "x" * 9_000).lines[0].text.endswith("x [and 8,500 more characters]")
