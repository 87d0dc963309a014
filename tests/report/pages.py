"""Records to make pages from, and what a page says when it is read."""

import html
import re

from flopsmith.judge.verdict import Ratio
from flopsmith.protocol.referee import Accuracy
from flopsmith.report.page.record import Allowance, AttemptRecord, Background, PageRecord, Roof
from flopsmith.report.result import Best, Result, RunDevice, Spend
from tests.support.scripted_judge import KERNEL, failed, make_attempt, make_profile, passed

FEEDBACK = "Facts.\n\nWHAT WORKED: Tiles.\n\nCURRENT BOTTLENECK: Loads.\n\nNEXT OPPORTUNITY: Fuse."


def text_of(page: str, section: str = "") -> str:
    """`section` is the id of a part of the page."""
    pattern = rf'id="{section}">(.*?)</(?:section|header)>' if section else "<main>(.*)"
    text = re.sub(r"<[^>]*>", " ", re.search(pattern, page, re.DOTALL)[1])
    return " ".join(html.unescape(text).split())


def headline_in(page: str) -> str:
    return html.unescape(re.search(r"<h1[^>]*>(.*)</h1>", page)[1])


def verdict_of(speedup, basis="measured", **fields):
    """Eager PyTorch is twice as fast as the start. No speedup is a failure."""
    if speedup is None:
        return failed("mismatch", "3 of 77 values are off", line=9)
    peer = {"torch_us": 50, "over_torch": Ratio(speedup=speedup / 2)}
    verdict = passed(speedup, basis, **peer | fields)
    verdict.accuracy = Accuracy(max_units=0.75, l2_units=1.25, calls=44)
    return verdict


def make_record(speedups=(1.1, None, 3), basis="measured", speed=None, **fields) -> PageRecord:
    """`speed` holds fields of the winner's speed, and `fields` those of the result."""
    entries, best, fastest = [], 0, 1
    for number, speedup in enumerate(speedups, start=1):
        facts = {"parent": best, "feedback": FEEDBACK, "file": f"attempts/{number:03}.py"}
        attempt = make_attempt(number, verdict_of(speedup, basis), **facts)
        if (speedup or 0) > fastest:
            attempt.promoted, best, fastest = True, number, speedup
        entries.append(AttemptRecord(attempt, KERNEL.replace("128", str(128 + number)), KERNEL))
    device = RunDevice(
        name="H100", target="sm_90", present=basis == "measured", torch="2", triton="3"
    )
    defaults = {
        **{"run": "first", "task": "doubling", "model": "scripted", "device": device},
        **{"status": "done", "stopped": "the budget is spent"},
        "best": Best(
            file="best.py", verdict=verdict_of(fastest, basis, **speed or {}), attempt=best
        ),
        "attempts": [entry.attempt for entry in entries],
        "usage": Spend(input_tokens=12_000, output_tokens=345, dollars=0.42),
    }
    rates = {"bytes_per_s": 3e12, "flops_per_s": 5e13, "measured": device.present}
    roof = Roof(bytes_needed=60_000_000, flops=3e7, has_products=False, floor_us=20, **rates)
    task = {"signature": "run(float16[16777216])", "shapes": [{"n": 2**24}]}
    return PageRecord(
        result=Result(**defaults | fields),
        optimizes=True,
        allowance=Allowance(rounds=200, minutes=60, tokens=1_000_000, dollars=5),
        seconds=75,
        start=KERNEL,
        best=entries[best - 1].source if best else KERNEL,
        entries=entries,
        background=Background(device=device, roof=roof, profile=make_profile(), **task),
    )
