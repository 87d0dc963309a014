"""The profilers are scripted stand-ins; their reports have the real columns and made-up rows."""

import sys
from dataclasses import asdict

import pytest

from flopsmith.worker.analysis.counters import collect

NCU_REPORT = """==PROF== Connected to process 7 (python)
"ID","Process ID","Process Name","Host Name","Kernel Name","Context","Stream","Block Size",\
"Grid Size","Device","CC","dram__bytes_read.sum","dram__bytes_write.sum","gpu__time_duration.sum",\
"launch__registers_per_thread","sm__warps_active.avg.pct_of_peak_sustained_active",\
"smsp__warp_issue_stalled_barrier_per_warp_active.pct",\
"smsp__warp_issue_stalled_long_scoreboard_per_warp_active.pct",\
"smsp__warp_issue_stalled_wait_per_warp_active.pct"
"","","","","","","","","","","","byte","byte","ns","register/thread","%","%","%","%"
"0","7","python","box","mine","1","7","(128, 1, 1)","(64, 1, 1)","0","9.0","2,000,000","500,000",\
"91,500","26","87.50","12.50","75","n/a"
"""
OLD_TRACE = """"Kind","Agent_Id","Queue_Id","Kernel_Id","Kernel_Name","Correlation_Id",\
"Start_Timestamp","End_Timestamp","Private_Segment_Size","Group_Segment_Size","Workgroup_Size_X",\
"Workgroup_Size_Y","Workgroup_Size_Z","Grid_Size_X","Grid_Size_Y","Grid_Size_Z"
"KERNEL_DISPATCH",1,1,3,"mine(float*, int)",2,9000,12000,0,0,256,1,1,4096,1,1
"KERNEL_DISPATCH",1,1,4,"other",3,20000,21000,0,0,256,1,1,4096,1,1
"KERNEL_DISPATCH",1,1,3,"mine.kd",1,1000,3500,0,0,256,1,1,4096,1,1
"""
NEW_TRACE = """"Kind","Agent_Id","Queue_Id","Stream_Id","Thread_Id","Dispatch_Id","Kernel_Id",\
"Kernel_Name","Correlation_Id","Start_Timestamp","End_Timestamp","LDS_Block_Size","Scratch_Size",\
"VGPR_Count","Accum_VGPR_Count","SGPR_Count","Workgroup_Size_X","Workgroup_Size_Y",\
"Workgroup_Size_Z","Grid_Size_X","Grid_Size_Y","Grid_Size_Z"
"KERNEL_DISPATCH","Agent 2",1,1,70,1,3,"mine",1,1000,3500,0,0,96,32,16,256,1,1,4096,1,1
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("flopsmith.worker.vendor_tool.USUAL_FOLDERS", ())

    def run(vendor, script=None, timeout=30):
        if script:
            program = tmp_path / ("rocprofv3" if vendor == "amd" else "ncu")
            program.write_text(
                f"#!{sys.executable} -S\nimport pathlib, sys, time\n"
                "after = lambda flag: sys.argv[sys.argv.index(flag) + 1]\n"
                f"assert sys.argv[-1] == 'workload'\n{script}\n"
            )
            program.chmod(0o755)
        return collect(["workload"], tmp_path, vendor, ["mine"], timeout)

    return run


def ncu_writing(text):
    return (
        "assert after('--clock-control') == 'none'\n"
        f"pathlib.Path(after('--log-file')).write_text({text!r})"
    )


def rocprof_writing(text):
    return (
        "folder = pathlib.Path(after('-d'), 'box'); folder.mkdir()\n"
        f"(folder / '70_kernel_trace.csv').write_text({text!r})"
    )


def test_ncu(run):
    (kernel,) = run("nvidia", ncu_writing(NCU_REPORT)).kernels
    assert asdict(kernel) == {
        "name": "mine",
        "time_us": 91.5,
        "registers": 26,
        "achieved_occupancy": 0.875,
        "dram_bytes": 2_500_000,
        "stalls": {"global memory": 0.75, "barriers": 0.125},
    }


@pytest.mark.parametrize(
    ("trace", "expected"),
    [
        (OLD_TRACE, [(2.5, None), (3.0, None)]),
        (NEW_TRACE, [(2.5, 128)]),
        (NEW_TRACE.replace("VGPR_Count", "Vgpr_Count"), [(2.5, 128)]),
    ],
    ids=["old", "new", "other case"],
)
def test_rocprof(run, trace, expected):
    kernels = run("amd", rocprof_writing(trace)).kernels
    assert [(kernel.time_us, kernel.registers) for kernel in kernels] == expected


@pytest.mark.parametrize(
    ("vendor", "script", "timeout", "reason"),
    [
        ("nvidia", None, 30, "ncu is not installed"),
        (
            "nvidia",
            ncu_writing("==ERROR== ERR_NVGPUCTRPERM") + "; sys.exit(1)",
            30,
            "not permitted",
        ),
        ("nvidia", ncu_writing("==WARNING== No kernels were profiled."), 30, "saw none"),
        ("nvidia", "time.sleep(60)", 0.1, "did not finish"),
        ("amd", "sys.exit('no agent found')", 30, "status 1 (no agent found)"),
        ("amd", rocprof_writing("a,b\n1,2\n"), 30, "no readable report"),
    ],
    ids=["missing", "forbidden", "empty", "slow", "crashed", "garbled"],
)
def test_trouble_is_a_note(run, vendor, script, timeout, reason):
    result = run(vendor, script, timeout)
    assert result.kernels == []
    assert reason in result.gap
