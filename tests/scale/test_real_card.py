import json
import os
import subprocess
import sys

import pytest

from tests.support.machine import ROOT


@pytest.mark.gpu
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
    turns = one["turns"] + other["turns"]
    timings = [turn for turn in turns if turn["mode"] == "alone"]
    assert len({turn["card"] for turn in turns}) == 1
    assert len(timings) >= 12
    for timing in timings:
        during = [t for t in turns if t["from"] < timing["to"] and timing["from"] < t["to"]]
        assert during == [timing]
    # One run did want the card while the other had it.
    assert any(a["asked"] < b["to"] < a["from"] for a in one["turns"] for b in other["turns"])
    # Each kernel is the starting one, so any other figure is a disturbance.
    speedups = [each["speed"]["speedup"] for each in one["verdicts"] + other["verdicts"]]
    assert speedups == pytest.approx([1.0] * 12, rel=0.05)
