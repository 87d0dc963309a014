import json
import os
import subprocess
import sys
import zipfile

import pytest

from tests.support.machine import ROOT, sandbox_kind

pytestmark = pytest.mark.slow


def test_a_wheel_from_the_sdist_runs_beside_packages_with_our_folders_names(tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    site, application = tmp_path / "site", tmp_path / "application"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    installed = {path.name for path in site.iterdir() if not path.name.endswith(".dist-info")}
    assert installed == {"flopsmith", "graph"}
    assert [path.name for path in (site / "graph").iterdir()] == ["run.py"]
    assert (site / "flopsmith/sandbox/Dockerfile.rocm").is_file()

    application.mkdir()
    for name in ("agents", "prompts", "sandbox", "worker"):
        (application / f"{name}.py").write_text("raise ImportError('this is not ours')")
    flags = ["--task", "swiglu", "--no-tune", "--sandbox", sandbox_kind(), "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "graph.run", *flags],
        cwd=application,
        env=os.environ | {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["best"]["verdict"]["correct"]
    assert list((site / "flopsmith/cli").glob("__pycache__/app.*")), "the checkout was run"
