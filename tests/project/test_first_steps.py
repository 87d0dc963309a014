"""What a new user meets before the first run."""

import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from flopsmith.report.terminal import resume_command
from tests.support.machine import ROOT


def run(*command, cwd=ROOT):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def environment(folder, **modules):
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for name, source in modules.items():
        (packages / name).mkdir()
        (packages / name / "__init__.py").write_text(source)
    return folder / "bin/python"


def torch_for(hip):
    return f"class version:\n    cuda, hip = None, {hip!r}\n"


@pytest.mark.slow
def test_a_python_without_our_packages_is_told_what_to_do(tmp_path):
    done = run(environment(tmp_path), "-E", "-m", "graph.run", "--task", "softmax")
    assert (done.returncode, done.stderr.count("\n")) == (4, 1)
    assert "make run" in done.stderr


def test_the_resume_command_needs_no_activated_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    python, *words = shlex.split(resume_command(tmp_path / "my run"))
    assert Path(python).samefile(sys.executable)
    assert words == ["-m", "flopsmith", "run", "--resume", str(tmp_path / "my run")]


@pytest.mark.slow
@pytest.mark.parametrize(("hip", "chooses_triton"), [(None, True), ("7.0", False)])
def test_triton_is_chosen_only_beside_a_cpu_torch(tmp_path, hip, chooses_triton):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    environment(tmp_path / ".venv", pip="", torch=torch_for(hip))
    next(tmp_path.glob(".venv/lib/*/*/pip")).joinpath("__main__.py").write_text(
        "import sys; print(*sys.argv)"
    )
    asked = run(environment(tmp_path / "bare"), "-E", tmp_path / "scripts/make_venv.py").stdout
    assert asked.split("--editable")[1].split() == [".[cpu]" if chooses_triton else "."]


def test_the_cpu_extra_takes_a_triton_with_block_pointers():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    versions = {wanted.name: wanted.specifier for wanted in map(Requirement, extras["cpu"])}
    assert list(versions["triton"].filter(["3.6.0", "3.8.1", "3.9.0"])) == ["3.6.0", "3.8.1"]


@pytest.mark.slow
def test_a_gpu_torch_is_borrowed_unless_the_venv_would_hide_it(tmp_path):
    gpu = environment(tmp_path / "gpu env", torch=torch_for("7.0"))
    for name, own in (("fresh", {}), ("used", {"torch": torch_for(None)})):
        shutil.copytree(ROOT / "scripts", tmp_path / name / "scripts")
        environment(tmp_path / name / ".venv", pip="", **own)
        next((tmp_path / name).glob(".venv/lib/*/*/pip")).joinpath("__main__.py").touch()

    assert run(gpu, "-E", tmp_path / "fresh/scripts/make_venv.py").returncode == 0
    seen = run(tmp_path / "fresh/.venv/bin/python", "-Ec", "import torch; print(torch.version.hip)")
    assert seen.stdout == "7.0\n"
    refused = run(gpu, "-E", tmp_path / "used/scripts/make_venv.py")
    assert (refused.returncode, "Remove .venv" in refused.stderr) == (1, True)
