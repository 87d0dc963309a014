"""How long a verdict takes, and how long twelve runs on one GPU take to reach their first prompts.

Needs a GPU: python benchmarks/throughput.py [verdicts] [runs]
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge
from flopsmith.judge.pool import Pool
from flopsmith.sandbox.choose import choose_sandbox

_ROOT = Path(__file__).parents[1]
_OWN_CODE = _ROOT / "tests" / "own_code"
_FLOPSMITH = [sys.executable, "-m", "flopsmith"]
_SMALL = """flag_causal inplace_backward optional_none ignore_index one_pass_variance wider_rows
    mask_all_true pad_slot int_window noncontiguous""".split()  # noqa: SIM905
_LARGE = ["softmax", "gemm_fp16"]
_WAITS_FOR_A_REPLY = 3
_LARGE_EXAMPLE = """
import torch, ops, shapes
with torch.device("cuda"):
    ops.run(*shapes.make_inputs(**shapes.BENCH[0]))
"""
_HANGS_ON_THE_HOST = """
_run = run
def run(x):
    while not x.is_meta:
        pass
    return _run(x)
"""
_HANGS_ON_THE_GPU = """
@triton.jit
def spin(flag):
    while tl.atomic_add(flag, 0) == 0:
        pass
_run = run
def run(x):
    spin[(1,)](torch.zeros(1, dtype=torch.int32, device=x.device))
    return _run(x)
"""


def arguments_of(case: str) -> list[str]:
    arguments: list[str] = json.loads((_OWN_CODE / case / "case.json").read_text())["args"]
    return arguments


def time_verdicts() -> None:
    began = time.monotonic()
    subprocess.run([*_FLOPSMITH, "check", "--task", "softmax"], check=True, capture_output=True)
    print(f"flopsmith check --task softmax: {time.monotonic() - began:.1f} s")
    seconds: dict[bool, list[float]] = {False: [], True: []}
    with Pool(choose_sandbox("auto")) as pool:
        for name in (*_SMALL[:3], *_LARGE):
            folder = _OWN_CODE / name
            given = [] if name in _LARGE else arguments_of(name)
            task = read_task(folder / given[1], folder / given[3]) if given else read_task(name)
            with SandboxedJudge.of(task, pool) as judge:
                if not judge.setup.has_gpu:
                    sys.exit("This benchmark needs a GPU.")
                for thorough, times in seconds.items():
                    began = time.monotonic()
                    verdict = judge.check(f"{task.start}# {thorough}\n", thorough=thorough)
                    times.append(time.monotonic() - began)
                    assert verdict.correct, verdict.failure
            print(f"{name:18} in a run {seconds[False][-1]:.1f} s, full {seconds[True][-1]:.1f} s")
    in_a_run, full = map(statistics.median, seconds.values())
    print(f"A warm verdict (median): in a run {in_a_run:.1f} s, full {full:.1f} s", flush=True)


def time_runs(scratch: Path) -> None:
    jobs = {name: (_OWN_CODE / name, arguments_of(name)) for name in _SMALL}
    for name in _LARGE:
        (folder := scratch / f"{name}-code").mkdir()
        (folder / "ops.py").write_text(read_task(name).start)
        (folder / "shapes.py").write_text(read_task(name).files["task.py"])
        (folder / "try_it.py").write_text(_LARGE_EXAMPLE)
        jobs[name] = folder, ["--task", "ops.py:run", "--example", "try_it.py"]
    hanging = []
    for number, tail in enumerate((_HANGS_ON_THE_HOST, _HANGS_ON_THE_GPU)):
        (kernel := scratch / f"hangs{number}.py").write_text(read_task("softmax").start + tail)
        command = [*_FLOPSMITH, "check", "--task", "softmax", "--kernel", str(kernel)]
        hanging.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    began = time.monotonic()

    def first_prompt(name: str) -> float:
        command = [*_FLOPSMITH, "run", *jobs[name][1], "--model", "manual"]
        command += ["--out", str(scratch / name)]
        done = subprocess.run(command, cwd=jobs[name][0], capture_output=True, check=False)
        ending = "" if done.returncode == _WAITS_FOR_A_REPLY else f" FAILED: {done.stderr[-400:]!r}"
        print(f"{name:18} {time.monotonic() - began:.0f} s{ending}", flush=True)
        return time.monotonic() - began

    with ThreadPoolExecutor(len(jobs)) as threads:
        print(f"The last of {len(jobs)} took {max(threads.map(first_prompt, jobs)):.0f} s.")
    for process in hanging:
        process.terminate()
        print("Beside them:", process.communicate()[0].strip().rpartition("\n")[2] or "still hung")


def main() -> None:
    parts = sys.argv[1:] or ["verdicts", "runs"]
    if "verdicts" in parts:
        time_verdicts()
    if "runs" in parts:
        with tempfile.TemporaryDirectory() as scratch:
            time_runs(Path(scratch))


if __name__ == "__main__":
    main()
