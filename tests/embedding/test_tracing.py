"""Each test has a process of its own, since LangSmith's client reads the environment once."""

import json
import os
import socket
import subprocess
import sys
from base64 import b64encode
from urllib.parse import urlsplit

import pytest

from tests.embedding.stand_ins import START, TASK, answer
from tests.embedding.trace_server import LANGSMITH_KEY, TraceServer, tracing_to
from tests.support.machine import CASES, ROOT, sandbox_kind
from tests.support.model_server import ModelServer, calls, http_error

pytestmark = pytest.mark.slow

KEY = "sk-made-up-for-tests-0123456789"
RUN = ("cli", "run", "--task", TASK["task"], "--no-tune", "--sandbox", "process", "--json")


@pytest.fixture
def host(tmp_path):
    """Runs host.py, which may reach the servers at `urls` and nothing else."""

    def run(*arguments, urls, env=None):
        report = tmp_path / "report.json"
        own = {
            "PYTHONPATH": str(ROOT),
            "ALLOWED_PORTS": " ".join(str(urlsplit(url).port) for url in urls),
            "HOST_REPORT": str(report),
            "OPENAI_API_KEY": KEY,
            "NO_PROXY": "*",
            "no_proxy": "*",
        }
        done = subprocess.run(
            [sys.executable, "-m", "tests.embedding.host", *map(str, arguments)],
            env=os.environ | own | (env or {}),
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=240,
            check=False,
        )
        return done, json.loads(report.read_text()) if report.exists() else None

    return run


@pytest.fixture
def traces():
    with TraceServer() as server:
        yield server


def metadata(run):
    return {
        name: run["extra"]["metadata"].get(name) for name in ("task", "target", "speedup", "basis")
    }


def test_a_command_sends_one_whole_trace_before_it_exits(host, traces):
    traces.takes_zstd = True
    script = [answer("broken"), answer("same"), calls(("check", {})), answer()]
    with ModelServer(script) as model:
        flags = ("--model", "m", "--base-url", model.url, "--evaluator", "builtin", "--rounds", 3)
        done, report = host(*RUN, *flags, urls=[model.url, traces.url], env=tracing_to(traces.url))
    assert done.returncode == 0, done.stderr
    assert not report["refused"]
    (root,) = traces.named("flopsmith")
    assert {run["trace_id"] for run in traces.runs.values()} == {root["id"]}
    assert all(run.get("end_time") for run in traces.runs.values())
    assert root["session_name"] == "kernels"
    assert metadata(root) == {
        "task": "relu",
        "target": "gfx942",
        "speedup": 2,
        "basis": "estimated",
    }
    inside = [
        "diagnose",
        "find_bottleneck",
        "push_further",
        "optimize/ChatOpenAI",
        "optimize/check",
    ]
    inside += ["baseline/sandbox.check", "judge/sandbox.check", "confirm/sandbox.confirm"]
    assert {f"flopsmith/{span}" for span in inside} <= traces.paths()
    assert [run["run_type"] for run in traces.named("check")] == ["tool"]


def test_an_embedded_run_nests_in_its_parents_trace(host, traces):
    with ModelServer([answer(), answer("same")]) as model:
        settings = {"model": "m", "base_url": model.url, "evaluator": "builtin"}
        settings |= {"rounds": 1, "sandbox": "process"}
        arguments = ("parent", json.dumps(settings), TASK["task"], "softmax")
        done, _ = host(*arguments, urls=[model.url, traces.url], env=tracing_to(traces.url))
    assert done.returncode == 0, done.stderr
    (root,) = traces.named("LangGraph")
    assert {run["trace_id"] for run in traces.runs.values()} == {root["id"]}
    assert "LangGraph/speed_up/flopsmith/tune/tuner" in traces.paths()
    found = {metadata(run)["task"]: metadata(run)["speedup"] for run in traces.named("flopsmith")}
    assert found == {"relu": 2, "softmax": 1}
    assert not any(
        value for run in (root, *traces.named("review")) for value in metadata(run).values()
    )


@pytest.mark.parametrize("password", [None, "pass-word-in-the-url"])
def test_no_key_is_in_a_trace_even_if_the_server_echoes_it(host, traces, password):
    secrets = [KEY, LANGSMITH_KEY]
    if password:
        secrets += [password, b64encode(f"me:{password}".encode()).decode()]

    def echo(_):
        said = f"you sent {model.keys[-1]}"
        return f"{said}\n{answer()}" if len(model.keys) == 1 else http_error(401, said)

    with ModelServer(echo) as model:
        url = model.url.replace("//", f"//me:{password}@") if password else model.url
        flags = ("--model", "m", "--base-url", url, "--evaluator", "builtin")
        done, _ = host(*RUN, *flags, urls=[model.url, traces.url], env=tracing_to(traces.url))
    assert done.returncode == 4, done.stderr
    assert any("you sent" in (run.get("error") or "") for run in traces.named("ChatOpenAI"))
    leaks = [
        (run["name"], field, secret)
        for run in traces.runs.values()
        for field, value in run.items()
        for secret in secrets
        if secret in json.dumps(value)
    ]
    assert not leaks


def test_a_langsmith_that_never_answers_neither_fails_nor_holds_a_command(host):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"http://127.0.0.1:{mute.getsockname()[1]}"
        done, _ = host(*RUN, "--model", "builtin", urls=[url], env=tracing_to(url))
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["status"] == "done"
    assert "the trace is incomplete" in done.stderr


def test_without_tracing_a_real_run_reaches_only_the_model_and_changes_no_setting(host, tmp_path):
    faster = f"```python\n{START.replace('BLOCK=1024', 'BLOCK=1024, num_warps=8')}```"
    with ModelServer([faster]) as model:
        # A name with a list price, and with a tokenizer that could be downloaded.
        settings = {"model": "gpt-4o", "base_url": model.url, "rounds": 1, "tune": False}
        settings |= {"sandbox": sandbox_kind(), "target": "gfx942"}
        arguments = ("library", json.dumps(settings), CASES, tmp_path / "run")
        done, report = host(*arguments, urls=[model.url], env={"LANGSMITH_API_KEY": LANGSMITH_KEY})
    assert done.returncode == 0, done.stderr
    assert (done.stdout, done.stderr) == ("", "")
    assert report["reached"]
    assert not report["refused"]
    assert report["verdict"]["failure"]["kind"] == "mismatch"
    assert report["result"] == json.loads((tmp_path / "run" / "result.json").read_text())
    assert report["result"]["attempts"][0]["verdict"]["correct"]
    assert report["result"]["usage"]["dollars"] > 0
    assert report["loaded by import"] == report["loaded"] == report["children"] == []
    assert report["logging"] == [30, 0]
