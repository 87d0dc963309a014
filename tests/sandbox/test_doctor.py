import json
import venv
from importlib.metadata import version

import pytest

from flopsmith.judge import doctor
from flopsmith.judge.doctor import MachineReport, check_machine
from flopsmith.judge.verdict import Speed, Verdict
from flopsmith.sandbox import environment
from flopsmith.sandbox.choose import choose_sandbox
from flopsmith.worker.isolation import landlock, limits
from tests.judge.test_benchmark import TASK, kernel
from tests.sandbox.old_landlock import cap_landlock
from tests.support.machine import flopsmith
from tests.support.simulated import WORKERS, SimulatedGpu


@pytest.fixture(autouse=True)
def _no_engine(monkeypatch, folder):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/absent.sock")


def by_name(report):
    return {finding.name: finding for finding in report.findings}


@pytest.fixture
def bare_python(tmp_path):
    venv.create(tmp_path, symlinks=True)
    return tmp_path / "bin/python"


@pytest.mark.slow
def test_it_judges_a_kernel_and_reports_everything_but_keys_and_home(tmp_path):
    variables = {"OPENAI_API_KEY": "sk-private", "HIP_API_KEY": "private", "HSA_XNACK": "1"}
    variables |= {"HOME": str(tmp_path), "CPATH": f"{tmp_path}/include:/home/private/include"}
    model = ["--model", "m", "--base-url", "http://me:private@localhost:9/v1"]
    result = flopsmith("doctor", "--json", *model, env=variables)
    report = json.loads(result.stdout)
    findings = {finding["name"]: finding for finding in report["findings"]}
    assert (result.returncode, report["can_run"], report["verdict"]["correct"]) == (0, True, True)
    assert "private" not in result.stdout + result.stderr
    assert str(tmp_path) not in result.stdout
    assert report["variables"].items() >= {("HSA_XNACK", "1"), ("CPATH", "~/include:~/include")}
    assert report["system"]["landlock"] == str(landlock.abi())
    assert report["verdict"]["speed"]["time_us"] > 0
    assert {"gpu", "triton", "cc", "nvcc", "hipcc", "ncu", "rocprofv3", "ray"} < {*findings}
    assert findings["isolation"]["found"]
    assert findings["torch"]["found"].startswith(version("torch"))
    assert findings["model"]["found"].startswith("m at localhost:9, with a key")
    assert findings["engine"]["found"] == "none"
    assert all(finding["remedy"] for finding in findings.values() if finding["status"] != "ok")


@pytest.mark.slow
def test_a_python_without_torch_cannot_run(bare_python):
    result = flopsmith("doctor", "--python", bare_python, "--model", "[bold]m")
    words = " ".join(result.stdout.split())
    assert result.returncode == 4
    assert "torch broken ModuleNotFoundError" in words
    assert "flopsmith[cpu]" in words
    assert "The model [bold]m needs a key" in words


def test_a_sandbox_that_cannot_be_had_is_a_finding():
    report = check_machine("docker")
    assert not report.can_run
    assert "No Docker engine answers" in by_name(report)["sandbox"].remedy


@pytest.mark.slow
@pytest.mark.usefixtures("sealed")
def test_it_fails_where_nothing_compiles_and_finds_that_the_sandbox_is_why(monkeypatch):
    cap_landlock(monkeypatch, 1)
    files = environment.worker_files()
    for name in [name for name in files if "sitecustomize" in name and "flopsmith" not in name]:
        del files[name]
    report = check_machine("local")
    assert (report.can_run, report.verdict) == (False, None)
    assert "Invalid cross-device link" in by_name(report)["judge"].found
    assert "the sandbox is the cause" in by_name(report)["judge"].remedy


@pytest.mark.slow
def test_on_a_gpu_the_kernel_is_timed_against_itself(monkeypatch, tmp_path):
    (tmp_path / "task").mkdir()
    (tmp_path / "task/task.py").write_text(TASK % "x * 2")
    (tmp_path / "task/kernel.py").write_text(kernel())
    monkeypatch.setattr(doctor, "_TASK", tmp_path / "task")
    monkeypatch.setenv("PYTHONPATH", str(WORKERS))
    for name in ("FLOPSMITH_LOCK_DIR", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    doctor._check_a_kernel(report := MachineReport(findings=[]), SimulatedGpu(tmp_path), None)
    assert [finding.status for finding in report.findings] == ["ok", "ok"]
    assert "(measured), and 1.000x" in by_name(report)["timing"].found

    (tmp_path / "lose").write_text("1000")
    doctor._check_a_kernel(report := MachineReport(findings=[]), SimulatedGpu(tmp_path), None)
    assert report.findings[-1].status != "ok"
    assert "trace" in report.findings[-1].found


@pytest.mark.gpu
@pytest.mark.slow
def test_a_real_gpu_is_level_with_itself():
    report = check_machine()
    assert [by_name(report)[name].status for name in ("gpu", "judge", "timing")] == ["ok"] * 3
    assert report.verdict.speed.basis == "measured"


@pytest.mark.parametrize(("speedup", "status"), [(1.002, "ok"), (1.2, "limited"), (0.8, "limited")])
def test_a_kernel_that_is_not_level_with_itself_is_pointed_out(monkeypatch, speedup, status):
    interval = {"speedup": speedup, "low": speedup - 0.005, "high": speedup + 0.005}
    speed = Speed(**interval, basis="measured", time_us=100, start_us=100 * speedup)
    monkeypatch.setattr(doctor, "_judge_a_kernel", lambda _: Verdict(correct=True, speed=speed))
    doctor._check_a_kernel(report := MachineReport(findings=[]), choose_sandbox("process"), None)
    assert by_name(report)["timing"].status == status


def test_it_says_how_many_gpus_a_run_uses(monkeypatch):
    monkeypatch.setattr(limits, "machine_memory", lambda: 64 * limits.GB)
    found = doctor._cards_in_use(["A", "B", "A"], choose_sandbox("process"))
    assert found.startswith("2 x A, 1 x B; a run uses up to 2 of")
