"""What a reader who has only the page learns first."""

from dataclasses import replace

import pytest

from flopsmith.judge.verdict import Ratio
from flopsmith.protocol.failures import Note
from flopsmith.report.advice import advice_on
from flopsmith.report.page.render import render_page
from flopsmith.report.text import printable
from tests.report.pages import make_record, text_of
from tests.support.toy_judge import rewrite

BEHIND = {"over_torch": Ratio(speedup=0.8, low=0.78, high=0.82)}


def noting(code, **fields):
    record = make_record(**fields)
    record.result.best.verdict = record.result.best.verdict.noting(Note(code, "As noted."))
    return record


def pinned():
    record = make_record((), speed={"over_torch": None})
    record.result.best.tuning = "pinned"
    return record


@pytest.mark.parametrize(
    ("record", "answer", "reason"),
    [
        (make_record(), "Ship it", "measurably faster than the original"),
        (make_record(basis="estimated"), "Do not ship it yet", "never run on a GPU"),
        (make_record(status="running"), "Do not ship it yet", "has not ended"),
        (make_record(speed=BEHIND), "Use eager PyTorch instead", "1.25x faster still"),
        (make_record((0.9,)), "Nothing to ship", "eager PyTorch, which is 2.00x faster."),
        (make_record((), speed={"over_torch": None}), "Nothing to ship", "Keep the original."),
        (noting("example_failed"), "Do not ship it yet", "example itself failed"),
        (noting("too_small_to_time"), "Do not ship it yet", "too small"),
        (noting("fp32_dot"), "Ship it with care", "Read the warning first"),
        (noting("no_float64"), "Ship it", "correct"),
        (pinned(), "No need to ship it", "no faster"),
    ],
)
def test_the_page_says_whether_to_ship_and_why(record, answer, reason):
    advice = advice_on(record.result)
    assert advice.answer == answer
    assert reason in " ".join(advice.reasons)
    assert f"{answer} {advice.reasons[0]}" in text_of(render_page(record), "verdict")


def test_the_faster_of_two_faster_peers_is_the_one_to_use():
    both = BEHIND | {"over_compiled": Ratio(speedup=0.5, low=0.49, high=0.51)}
    assert advice_on(make_record(speed=both).result).answer == "Use torch.compile instead"


def test_it_opens_with_the_calls_the_rival_and_the_diff_unfolded():
    record = replace(make_record(), file="lib/ops.py")
    record.background.shapes = [{"n": 8}, {"n": 16}]
    record.background.signatures = ["f(float16[8])", "f(bfloat16[16])"]
    opening = render_page(record).partition("</header>")[0]
    assert "<details" not in opening
    text = text_of(f"{opening}</header>", "verdict")
    parts = ["lib/ops.py", "The original kernel", "f(float16[8]) at n=8", "f(bfloat16[16]) at n=16"]
    places = [text.index(part) for part in (*parts, "From the original to best.py", "131")]
    assert places == sorted(places)


def test_with_nothing_faster_the_original_is_not_compared_with_itself():
    text = text_of(render_page(make_record((0.9, None))), "verdict")
    assert "In 2 attempts, no kernel proved" in text
    assert ("Worst error" in text, "Over the original" in text) == (False, False)


def test_a_small_gain_is_tagged_as_a_gain_and_never_slow():
    page = render_page(make_record((1.1, 1.2, 1.0, 0.5)))
    for tagged in ("1 faster 1.10x", "2 winner 1.20x", "3 no gain 1.00x", "4 slower 0.50x"):
        assert tagged in text_of(page, "attempts")
    assert "slow" not in text_of(page).split()


def test_no_proof_is_claimed_beyond_the_calls_that_were_made():
    text = text_of(render_page(noting("example_failed", basis="estimated")), "verdict")
    assert "right in 44 calls in Triton's interpreter" in text
    assert "every check" not in text


def test_the_heading_names_what_errors_were_measured_against():
    assert "Error against float64" in text_of(render_page(make_record()))
    record = noting("no_float64", speed={"torch_us": None, "over_torch": None})
    assert text_of(render_page(record), "error").startswith("Error against the original")


def test_an_edited_winner_is_not_passed_off_as_judged(toy, monkeypatch):
    monkeypatch.setattr(toy.judge, "has_gpu", True)
    assert "Ship it: It is correct" in toy.run([rewrite(3)]).stderr
    (toy.out / "best.py").write_text(toy.read("best.py").replace("2.0", "3.0"))
    toy.flopsmith("report", toy.out)
    assert "Do not ship it yet best.py was edited" in text_of(toy.read("report.html"))


def test_the_terminal_shows_the_nearest_lines_and_no_direction_override(toy):
    edit = "<<<<<<< SEARCH\n{}\n=======\npass\n>>>>>>> REPLACE"
    searches = ["    double[(triton.cdiv(n, 64),)](x, n)", "\u202eq"]
    shown = toy.run([edit.format(search) for search in searches]).stderr
    assert "are:\n        double[(triton.cdiv(n, 128),)](x, n, BLOCK=128)\n" in shown
    assert (r"`\u202eq`" in shown, "\u202e" in shown) == (True, False)


@pytest.mark.parametrize("mark", "\u202e\u2066\u200f\u200b\u2028\x1b\x9b\r\ufeff\U000e0041")
def test_marks_that_hide_or_reorder_text_are_spelt_out(mark):
    assert printable(f"é\tµ{mark}界\n") == f"é\tµ\\u{ord(mark):04x}界\n"
