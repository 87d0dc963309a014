import json

import pytest

from tests.support.machine import flopsmith, sandbox_kind
from tests.support.model_server import ModelServer, block

LAUNCH = "    gemm_fp16_kernel[grid](a, b, c, m, n, k, BLOCK_M={0}, BLOCK_N={0}, BLOCK_K=32)".format


@pytest.mark.gpu
def test_a_scripted_run_takes_all_three_routes_on_measured_times(tmp_path):
    product = "        acc = tl.dot(a, b, acc)"
    replies = [
        block(product, f"{product} * tl.float32(1)"),
        block(f"{product} * tl.float32(1)", "        acc += tl.dot(a, b)"),
        block(LAUNCH(32), LAUNCH(128)),
    ]
    with ModelServer(replies) as server:
        model = ["--model", "scripted", "--base-url", server.url, "--evaluator", "builtin"]
        place = ["--task", "gemm_fp16", "--out", tmp_path / "run", "--sandbox", sandbox_kind()]
        done = flopsmith("run", *place, *model, "--rounds", 3, "--no-tune", "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert [attempt["route"] for attempt in result["attempts"]] == ["failed", "slow", "good"]
    assert "line 30" in result["attempts"][0]["feedback"]
    speed = result["best"]["verdict"]["speed"]
    assert speed["basis"] == "measured"
    assert 1.3 < speed["low"] <= speed["speedup"] <= speed["high"]
