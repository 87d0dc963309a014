import json
import venv
from importlib.metadata import version

import pytest
import typer
from typer.testing import CliRunner

from flopsmith.cli.doctor import doctor
from flopsmith.judge.doctor import _cards_in_use
from flopsmith.worker.isolation import limits


@pytest.fixture
def ask_doctor(monkeypatch, folder):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "OPENAI_API_BASE", "FLOPSMITH_MODEL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/absent.sock")
    app = typer.Typer()
    app.command()(doctor)
    return lambda *flags: CliRunner().invoke(app, list(map(str, flags)), catch_exceptions=False)


@pytest.fixture
def bare_python(tmp_path):
    venv.create(tmp_path, symlinks=True)
    return tmp_path / "bin/python"


@pytest.mark.slow
def test_it_reports_everything_and_never_the_key(ask_doctor, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-private")
    result = ask_doctor("--json", "--model", "m", "--base-url", "http://me:private@localhost:9/v1")
    findings = {finding["name"]: finding for finding in json.loads(result.stdout)["findings"]}
    assert result.exit_code == 0
    assert "private" not in result.output
    assert {"gpu", "triton", "cc", "nvcc", "hipcc", "ncu", "rocprofv3", "ray"} < {*findings}
    assert findings["isolation"]["found"]
    assert findings["torch"]["found"].startswith(version("torch"))
    assert findings["model"]["found"].startswith("m at localhost:9, with a key")
    assert findings["engine"]["found"] == "none"
    assert all(finding["remedy"] for finding in findings.values() if finding["status"] != "ok")


@pytest.mark.slow
def test_a_python_without_torch_cannot_run(ask_doctor, bare_python):
    result = ask_doctor("--python", bare_python, "--model", "[bold]m")
    words = " ".join(result.stdout.split())
    assert result.exit_code == 4
    assert "torch broken ModuleNotFoundError" in words
    assert "flopsmith[cpu]" in words
    assert "The model [bold]m needs a key" in words


def test_it_says_how_many_gpus_a_run_uses(monkeypatch):
    monkeypatch.setattr(limits, "machine_memory", lambda: 64 * limits.GB)
    assert _cards_in_use(["A", "B", "A"]).startswith("2 x A, 1 x B; a run uses up to 2 of")
