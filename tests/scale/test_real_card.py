import json
import os
import subprocess
import sys

import pytest

from tests.support.machine import ROOT


@pytest.mark.gpu
@pytest.mark.slow
def test_two_runs_on_one_card_never_disturb_each_others_timings():
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    runs = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.scale.wide_run"],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": card},
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for _ in range(2)
    ]
    try:
        assert all(run.stdout.readline() for run in runs)
        for run in runs:
            print(file=run.stdin, flush=True)
        one, other = (json.loads(run.communicate(timeout=300)[0]) for run in runs)
    finally:
        for run in runs:
            run.kill()
    leases = one["leases"] + other["leases"]
    timings = [lease for lease in leases if lease["mode"] == "alone"]
    assert len({lease["card"] for lease in leases}) == 1
    assert len(timings) >= 12
    for timing in timings:
        during = [t for t in leases if t["from"] < timing["to"] and timing["from"] < t["to"]]
        assert during == [timing]
    # One run did want the card while the other had it.
    assert any(a["asked"] < b["to"] < a["from"] for a in one["leases"] for b in other["leases"])
    # Each kernel is the starting one, so any other figure is a disturbance.
    speedups = [verdict["speed"]["speedup"] for verdict in one["verdicts"] + other["verdicts"]]
    assert speedups == pytest.approx([1.0] * 12, rel=0.05)
