"""The commands as users run them, with the real judge and sandbox."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from flopsmith.agents.attempt import HEADINGS
from tests.support.machine import CASES, ROOT, flopsmith, sandbox_kind
from tests.support.model_server import ModelServer, block, calls, prompt_of

pytestmark = pytest.mark.slow

_TASK = """\
import torch

BENCH = [{"n": 2**25}]
CHECK = [{"n": 7}, {"n": 1500}]


def reference(x):
    return torch.relu(x) + 1


def make_inputs(n):
    return (torch.randn(n),)
"""
_START = """\
import torch
import triton
import triton.language as tl


@triton.jit
def step(x_ptr, y_ptr, n, LOW: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offs, mask=offs < n)
    tl.store(y_ptr + offs, tl.where(x < LOW, LOW, x) + ADD, mask=offs < n)


def run(x):
    x = x.contiguous()
    n, y = x.numel(), torch.empty_like(x)
    grid = (triton.cdiv(n, 1024),)
    between = torch.empty_like(x)
    step[grid](x, between, n, 0.0, 0.0, BLOCK=1024)
    step[grid](between, y, n, 0.0, 1.0, BLOCK=1024)
    return y
"""
_LAUNCHES = _START[_START.index("    between =") : _START.index("\n    return y")]
_FUSE = block(_LAUNCHES, "    step[grid](x, y, n, 0.0, 1.0, BLOCK=1024)")
_REPLIES = [
    block("    x = tl.load(x_ptr + offs, mask=offs < n)", "    x = tl.lode(x_ptr + offs)"),
    block("    x = tl.lode(x_ptr + offs)", "    x = tl.load(x_ptr + offs, offs < n, other=0.0)"),
    calls(("apply_diff", {"diff": _FUSE}), ("check", {}), ("profile", {})),
    "Fused the two launches",
]


def model_flags(server):
    place = ["--target", "gfx942", "--sandbox", sandbox_kind()]
    return ["--model", "scripted", "--base-url", server.url, "--evaluator", "builtin", *place]


@pytest.fixture(scope="module")
def three_routes(tmp_path_factory):
    task = tmp_path_factory.mktemp("relu_plus_one")
    (task / "task.py").write_text(_TASK)
    (task / "kernel.py").write_text(_START)
    with ModelServer(_REPLIES) as server:
        flags = [*model_flags(server), "--rounds", 3, "--no-tune"]
        ended = flopsmith("run", "--task", task, *flags, cwd=task)
    assert ended.returncode == 0, ended.stderr
    (folder,) = task.glob("runs/*")
    return ended, folder, [prompt_of(request) for request in server.requests]


def test_three_routes_each_feed_the_next_attempt(three_routes):
    _, folder, prompts = three_routes
    attempts = json.loads((folder / "result.json").read_text())["attempts"]
    assert [(attempt["id"], attempt["parent"], attempt["route"]) for attempt in attempts] == [
        (1, 0, "failed"),
        (2, 1, "slow"),
        (3, 0, "good"),
    ]
    for attempt in attempts:
        assert re.search(".*".join(HEADINGS[attempt["route"]]), attempt["feedback"], re.DOTALL)
    failed, slow, _ = (attempt["feedback"] for attempt in attempts)
    assert "line 9" in failed.lower()
    assert "fusion" in slow
    assert (failed in prompts[1], slow in prompts[2]) == (True, True)


def test_the_folder_holds_the_result_the_kernels_and_a_log(three_routes):
    _, folder, _ = three_routes
    result = json.loads((folder / "result.json").read_text())
    first, _, last = result["attempts"]
    assert (result["format"], result["status"]) == (1, "done")
    assert result["usage"] == {"input_tokens": 400, "output_tokens": 40, "dollars": None}
    assert (first["verdict"]["correct"], first["verdict"]["speed"]) == (False, None)
    assert first["verdict"]["failure"].keys() >= {"kind", "message"}
    verdict = result["best"]["verdict"]
    assert (verdict["correct"], verdict["failure"]) == (True, None)
    assert verdict["speed"].items() >= {"basis": "estimated", "low": None, "high": None}.items()
    assert verdict["speed"]["speedup"] > 1.3
    assert (folder / result["best"]["file"]).read_text() == (folder / last["file"]).read_text()
    assert "-    between = torch.empty_like(x)\n" in (folder / "best.diff").read_text()
    log = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    assert (log[0]["event"], log[-1]["event"]) == ("started", "finished")
    assert all(event.keys() >= {"level", "timestamp"} for event in log)


def test_the_terminal_shows_the_setting_the_progress_and_a_table(three_routes):
    ended, folder, _ = three_routes
    first, *_, last = ended.stdout.splitlines()
    assert re.search(r"model: scripted .* estimates for MI300X .* sandbox: \w+", first)
    assert re.findall(r"Attempt \d, (failed|no gain|faster)", ended.stdout) == [
        "failed",
        "no gain",
        "faster",
    ]
    assert re.search("estimated time.*over start.*over PyTorch", ended.stdout)
    assert re.search(r"best .* µs .*\dx .*\dx", ended.stdout)
    assert (last, ended.stderr) == (f"Best kernel: runs/{folder.name}/best.py", "")


def test_check_exits_1_for_a_refused_kernel():
    kernel = CASES / "relu" / "reject" / "few_wrong.py"
    ended = flopsmith("check", "--task", CASES / "relu", "--kernel", kernel, "--json")
    assert (ended.returncode, json.loads(ended.stdout)["failure"]["kind"]) == (1, "mismatch")


def test_a_broken_task_gets_a_short_message_and_no_folder(tmp_path):
    task = shutil.copytree(CASES / "relu", tmp_path / "task")
    (task / "task.py").write_text("import absent_module\n")
    ended = flopsmith("run", "--task", task, "--json", cwd=tmp_path)
    assert (ended.returncode, "absent_module" in json.loads(ended.stdout)["error"]) == (2, True)
    assert "Traceback" not in ended.stderr
    assert list(tmp_path.iterdir()) == [task]


def descendants(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for file in lists for child in file.read_text().split()]
    return [*children, *(further for child in children for further in descendants(child))]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_ctrl_c_says_how_to_go_on_and_leaves_no_worker(tmp_path):
    asked, released = threading.Event(), threading.Event()

    def never(_):
        asked.set()
        released.wait()
        return ""

    with ModelServer(never) as server:
        flags = ["--task", CASES / "relu", "--out", tmp_path / "out", *model_flags(server)]
        with subprocess.Popen(
            [sys.executable, "-m", "graph.run", *flags, "--json"],
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                assert asked.wait(200)
                workers = descendants(process.pid)
            finally:
                os.killpg(process.pid, signal.SIGINT)
            stdout, stderr = process.communicate(timeout=60)
        released.set()
    assert (process.returncode, json.loads(stdout)["exit_code"]) == (130, 130)
    assert stderr.endswith(f" flopsmith run --resume {tmp_path / 'out'}\n")
    deadline = time.monotonic() + 60
    while any(map(is_running, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert workers
    assert not any(map(is_running, workers))
