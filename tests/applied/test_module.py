"""The module that applies winners, as its user gets it."""

import builtins
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from flopsmith.export.model import export_model
from flopsmith.export.outcome import VerifiedMachine
from flopsmith.pysource.statements import File, names_bound, names_imported, names_used
from flopsmith.worker.modules import write_files
from tests.applied.toy_regions import sources


def test_both_files_define_all_that_they_use():
    machine = VerifiedMachine.of("H100", "2.11.0", "3.6.0", "run")
    export = export_model(sources(False), [], machine)
    for name in ("toy_kernels.py", "test_toy_kernels.py"):
        body = File.of(export.files[name]).body
        assert names_used(body) - names_bound(body) - {"__file__"} <= set(dir(builtins))
        assert "flopsmith" not in {to.partition(".")[0] for to in names_imported(body).values()}


@pytest.mark.slow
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
    assert "12 passed, 1 skipped" in done.stdout
