"""The module that applies winners, as its user gets it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from flopsmith.export.model import export_model
from flopsmith.worker.modules import write_files
from tests.applied.toy_regions import sources

pytestmark = pytest.mark.slow


def test_the_module_and_its_test_file_work_without_flopsmith(tmp_path, winners, machine):
    decoding = export_model(sources(False), [winners["Mlp"], winners["Memory"]], machine)
    training = export_model(sources(True), [winners["gate"]], machine)
    write_files(tmp_path, decoding.files)
    write_files(tmp_path, {"decoding.py": decoding.module, "training.py": training.module})
    for name, trains in (("decoder.py", False), ("trainer.py", True)):
        write_files(tmp_path, {name: sources(trains).files["project/toy_app.py"]})
    shutil.copy(Path(__file__).with_name("as_a_user.py"), tmp_path / "test_as_a_user.py")
    python = os.environ.get("PYTHON_OF_THE_USER", sys.executable)
    done = subprocess.run(
        [python, "-m", "pytest", "-q", "--tb=short", "--show-capture=no"],
        env=os.environ | {"TRITON_INTERPRET": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "11 passed, 2 skipped" in done.stdout
