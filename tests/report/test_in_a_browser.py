"""The page as Chromium shows it."""

from dataclasses import replace

import pytest

from flopsmith.report.page.render import render_page
from tests.report.pages import make_record
from tests.support.scripted_judge import make_finding, make_profile

pytestmark = pytest.mark.slow

HOSTILE = (
    "</title></style></pre></svg>--><script>document.title = 'ran'</script>"
    "<img src=canary.png onerror=\"document.title = 'ran'\">\"' autofocus {{ 7 * 7 }} &lt;"
    "<meta http-equiv=refresh content='0; url=canary.html'>"
)
UNRULY = HOSTILE + "\N{RIGHT-TO-LEFT OVERRIDE}\0\x1b" + "W" * 600


@pytest.fixture
def saved(tmp_path):
    def save(record):
        (tmp_path / "report.html").write_text(render_page(record), encoding="utf-8")
        return tmp_path / "report.html"

    return save


def hostile_record():
    """Every text that a model, a candidate or a task's author can choose."""
    texts = dict.fromkeys(("run", "task", "model", "stopped"), UNRULY)
    record = make_record(**texts, notes=[UNRULY], waiting_for=[UNRULY])
    best, background = record.result.best, record.background
    best.tuning = record.result.device.name = background.signature = UNRULY
    best.verdict.warnings = best.verdict.unchecked = [UNRULY]
    finding = make_finding("strided").model_copy(update={"evidence": UNRULY, "technique": UNRULY})
    background.shapes, background.profile = [{UNRULY: UNRULY}], make_profile(finding, card=UNRULY)
    for attempt in record.result.attempts:
        attempt.summary = attempt.file = UNRULY
        attempt.feedback = f"{UNRULY}\nWHY: {UNRULY}"
        if attempt.verdict.failure:
            attempt.verdict.failure = replace(attempt.verdict.failure, message=UNRULY)
    entries = [replace(entry, source=f"{UNRULY}\n" * 9) for entry in record.entries]
    return replace(record, best=UNRULY, entries=entries)


def long_record():
    return make_record([None if n % 7 == 0 else 1 + n / 50 - n % 3 / 4 for n in range(200)])


def test_hostile_text_stays_text(browser, saved):
    browser.open(saved(make_record()))
    usual = set(browser.values("*", "e.localName"))
    browser.open(page := saved(hostile_record()))
    browser.unfold()
    assert set(browser.values("*", "e.localName")) == usual
    assert (browser.requests, browser.complaints) == ([page.as_uri()], [])
    assert browser.value("document.title").startswith(HOSTILE)
    for place in (".idea", ".failure", ".feedback dd", ".diff .added", ".remark"):
        texts = browser.values(place, "e.textContent")
        assert any(HOSTILE + r"\u202e\u0000\u001b" in text for text in texts), place
    assert all(link[0] == "#" for link in browser.values("[href]", "e.getAttribute('href')"))


def test_the_policy_would_stop_a_script_that_got_in(browser, saved):
    page = saved(make_record())
    page.write_bytes(page.read_bytes().replace(b"<main>", b"<script>window.ran = 1</script><main>"))
    browser.open(page)
    assert browser.value("window.ran") is None
    assert any("Content Security Policy" in text for text in browser.complaints)


@pytest.mark.parametrize("width", [320, 700, 1400])
@pytest.mark.parametrize("record", [make_record, hostile_record, long_record])
def test_nothing_sticks_out_sideways(browser, saved, record, width):
    browser.open(saved(record()), width)
    browser.unfold()
    assert browser.value("document.documentElement.scrollWidth") == width
    boxes = browser.values("main *", "(r => [r.left, r.right])(e.getBoundingClientRect())")
    assert [box for box in boxes if box[0] < 0 or box[1] > width] == []
    assert browser.complaints == []


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_can_be_read_in_both_schemes(browser, saved, scheme):
    def luminance(colour):
        shares = [int(channel) / 255 for channel in colour[4:-1].split(",")]
        linear = [c / 12.92 if c < 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in shares]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05

    browser.open(saved(make_record(basis="estimated")), scheme=scheme)
    paper = luminance(browser.value("getComputedStyle(document.body).backgroundColor"))
    assert (paper > 0.5) == (scheme == "light")
    for ink in map(luminance, set(browser.values("main *", "getComputedStyle(e).color"))):
        assert max(ink, paper) / min(ink, paper) >= 4.5


def test_a_long_run_opens_on_its_verdict_and_a_point_leads_to_its_attempt(browser, saved):
    browser.open(page := saved(long_record()), width=375)
    assert page.stat().st_size < 1_000_000
    assert browser.values("#verdict .tiles", "e.getBoundingClientRect().bottom < innerHeight") == [
        True
    ]
    assert browser.values("details[open]", "1") == []
    click = "e.dispatchEvent(new MouseEvent('click', {bubbles: true}))"
    browser.values("#speedup a[href='#attempt-150']", click)
    assert browser.values("details[open] .number", "e.textContent") == ["150"]
