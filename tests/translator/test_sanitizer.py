import sys

import pytest

from flopsmith.protocol.runner import SanitizerReport
from flopsmith.worker.native.diagnostics import ORIGIN, sanitize

CLEAN = {
    "memcheck": "ERROR SUMMARY: 0 errors",
    "racecheck": "RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)",
}
OVERRUN = """\
Invalid __global__ write of size 2 bytes
    at void k<__half>(T1 *, long)+0x90 in cuda.cu:3
    by thread (7,0,0) in block (0,0,0)
    Access to 0x7f000000000e is out of bounds

Invalid __global__ read of size 2 bytes
    by thread (8,0,0) in block (0,0,0)

ERROR SUMMARY: 2 errors"""
RACE = """\
Error: Race reported between Write access at k(float *)+0x70 in cuda.cu:2
    and Read access at k(float *)+0x90 in cuda.cu:3 [128 hazards]

RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)"""

STAND_IN = """\
#!{python}
import os, sys, time
assert os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] == "1"
option = lambda name: sys.argv[sys.argv.index(name) + 1]
report = {reports!r}[option("--tool")]
time.sleep(60 * (report is None))
with open(option("--log-file"), "w") as log:
    for line in ["COMPUTE-SANITIZER", *report.split("\\n")]:
        print("=========", line, file=log)
print("the program's last words")
sys.exit({status})
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Under a scripted compute-sanitizer, beside a build whose third line is the file's fifth."""
    cuda = "__global__ void k(float* y) {\n  tile[i] = 0;\n  y[i] = tile[j];\n}"
    build = tmp_path / "native/0"
    build.mkdir(parents=True)
    (build / "cuda.cu").write_text(cuda)
    (build / ORIGIN).write_text(f'import torch\nSOURCE = """\\\n{cuda}\n"""')
    monkeypatch.setenv("PATH", str(tmp_path))

    def run(status=0, timeout=30, **reports):
        tool = tmp_path / "compute-sanitizer"
        script = STAND_IN.format(python=sys.executable, reports=CLEAN | reports, status=status)
        tool.write_text(script)
        tool.chmod(0o755)
        return sanitize(["program"], tmp_path, timeout)

    return run


def test_a_clean_run(run):
    assert run() == SanitizerReport(ran=True)


def test_the_first_report_is_kept_with_its_line(run):
    result = run(memcheck=OVERRUN, status=1)
    assert (result.ran, result.failure.line) == (True, 5)
    assert "in line 5: y[i] = tile[j];" in result.failure.message
    assert result.failure.message.endswith("is out of bounds")


def test_a_race_names_both_accesses(run):
    result = run(racecheck=RACE)
    assert result.failure.line == 4
    assert "in line 5" in result.failure.message


@pytest.mark.parametrize(
    ("script", "named"),
    [
        ({"memcheck": "Error: Device not supported\n\nERROR SUMMARY: 1 error"}, "not supported"),
        ({"status": 1}, "last words"),
        ({"memcheck": ""}, "no verdict"),
        ({"memcheck": None, "timeout": 0.2}, "ran out of time"),
    ],
)
def test_no_verdict_is_a_note_and_never_a_pass(run, script, named):
    result = run(**script)
    assert (result.ran, result.failure) == (False, None)
    assert named in result.gap


def test_memcheck_stands_when_racecheck_fails(run):
    result = run(racecheck="Error: Internal Sanitizer Error")
    assert (result.ran, result.failure) == (True, None)
    assert result.gap.startswith("No racecheck")
