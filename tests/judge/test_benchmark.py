"""The judge's GPU path from end to end, on the simulated GPU of `tests/support/workers`."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

import pytest

from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge
from flopsmith.judge.pool import Pool
from flopsmith.protocol.errors import EnvironmentFault, InternalError
from flopsmith.protocol.machine import LeaseRequest
from flopsmith.sandbox.gpu_lock import GpuLock
from tests.judge import test_large_weights as large
from tests.sandbox.strings import eventually
from tests.support.simulated import WORKERS, SimulatedGpu

pytestmark = pytest.mark.slow

TASK = """
import torch

BENCH = [{"n": 8192}]
CHECK = [{"n": 100}, {"n": 300}]

def reference(x):
    return %s

def make_inputs(n):
    return (torch.randn(n),)
"""
KERNEL = """
import pathlib, sys, time
import torch
import triton
import triton.language as tl

calls = 0

@triton.jit
def double(x_ptr, y_ptr, n, READS: tl.constexpr, SLOW: tl.constexpr):
    i = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    x = tl.load(x_ptr + i, mask=i < n, other=0.0)
    for _ in range(READS - 1):
        x = tl.load(x_ptr + i, mask=i < n, other=0.0)
    if tl.max(x, 0) > 8:
        for _ in range(SLOW):
            x = tl.load(x_ptr + i, mask=i < n, other=0.0)
    tl.store(y_ptr + i, x * 2, mask=i < n)

def is_timed():
    frame = sys._getframe()
    while frame and frame.f_code.co_name != "take_turn":
        frame = frame.f_back
    return frame is not None

def run(x):
    global calls
    y, timed = torch.empty_like(x), is_timed()
    calls += timed
    for _ in range({launches}):
        double[(triton.cdiv(x.numel(), 4096),)](x, y, x.numel(), READS={reads}, SLOW={slow})
    {then}
    return y
"""


def kernel(reads=6, launches=3, slow=0, then="pass"):
    return KERNEL.format(reads=reads, launches=launches, slow=slow, then=then)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(WORKERS))
        for name in ("FLOPSMITH_LOCK_DIR", "XDG_CACHE_HOME"):
            patch.setenv(name, str(folder))
        with Pool(SimulatedGpu(folder)) as pool:
            yield pool


def open_judge(pool, folder, reference="x * 2", start=None):
    (folder / "task.py").write_text(TASK % reference)
    (folder / "kernel.py").write_text(start or kernel())
    return SandboxedJudge.of(read_task(folder), pool)


@pytest.fixture(scope="module")
def judge(pool, tmp_path_factory):
    with open_judge(pool, tmp_path_factory.mktemp("task")) as judge:
        assert judge.setup.has_gpu
        yield judge


@contextmanager
def another_timing():
    lock = GpuLock(threading.Event())
    lock.grant(LeaseRequest("simulated", "alone"))
    try:
        yield
    finally:
        lock.release()


def test_a_kernel_is_level_with_itself_whatever_launch_gap_its_process_has(judge):
    for trial in range(4):
        verdict = judge.check(kernel(then=f"pass  # {trial}"), thorough=False)
        assert verdict.speed.speedup == pytest.approx(1)
        assert not verdict.beats_best


def test_a_winner_gets_every_check_and_is_timed_on_larger_data(judge):
    quick, thorough = (judge.check(kernel(launches=n), thorough=n == 2) for n in (1, 2))
    for verdict in (quick, thorough):
        assert verdict.beats_best
        assert "plain_calls_only" not in verdict.codes
        assert verdict.speed.stress.speedup == pytest.approx(verdict.speed.speedup, rel=0.05)
    assert quick.accuracy.calls == thorough.accuracy.calls > 40
    assert [one.name for one in thorough.speed.kernels] == ["Memset", "double", "double"]


def test_a_loser_gets_only_plain_calls_unless_all_are_asked_for(judge):
    wrong_when_large = kernel(launches=4).replace("x * 2", "tl.minimum(x, 30) * 2")
    verdict = judge.check(wrong_when_large, thorough=False)
    assert (verdict.correct, verdict.accuracy.calls) == (True, 5)
    assert "plain_calls_only" in verdict.codes
    assert judge.check(wrong_when_large).failure.kind == "mismatch"


def test_the_gain_is_over_the_best_kernel(judge):
    verdict = judge.check(kernel(launches=2, reads=5), best=kernel(launches=1), thorough=False)
    assert verdict.speed.standing == "faster"
    assert verdict.speed.over_best.standing == "slower"
    assert not verdict.beats_best


def test_a_kernel_that_is_fast_only_on_small_values_does_not_win(judge):
    verdict = judge.check(kernel(launches=1, slow=20))
    assert verdict.correct
    assert verdict.speed.standing == "faster"
    assert "data_dependent_speed" in verdict.codes
    assert not verdict.beats_best


@pytest.mark.parametrize(
    ("then", "code"),
    [
        ("y.fill_(0) if calls == 17 else 0", "wrong_when_timed"),
        ("y[5000:5001].fill_(99) if timed else 0", "wrong_when_timed"),
        ("y = vars(run).setdefault('y', y) if timed else y", "wrong_when_timed"),
        ("x.fill_(1) if calls == 9 else 0", "changed_input"),
        ("sys.modules['__main__'].run('cublas_gemm', 1)", "library_kernel"),
        ("torch.cuda._sleep(1)", "broken_trace"),
        ("sys.modules['__main__'].gpu.trace.clear() if calls > 3 else 0", "broken_trace"),
    ],
)
def test_what_only_the_timed_calls_do_is_refused(judge, then, code):
    assert judge.check(kernel(then=then)).failure.code == code
    assert judge.check(judge.task.start).correct


def test_a_hang_in_a_timed_call_holds_the_gpu_for_seconds_only(judge):
    began = time.monotonic()
    assert judge.check(kernel(then="time.sleep(99 * (calls == 9))")).failure.kind == "timeout"
    assert time.monotonic() - began < 60


def test_memory_that_runs_out_once_is_not_held_against_the_kernel(judge, tmp_path):
    def greedy(once):
        mark = f"pathlib.Path({str(tmp_path / 'full')!r})"
        return kernel(
            then=f"if not (x.is_meta or ({once} and {mark}.exists())): {mark}.touch(); "
            "raise torch.OutOfMemoryError('CUDA out of memory')"
        )

    assert judge.check(greedy(once=True), thorough=False).correct
    assert "out of memory" in judge.check(greedy(once=False)).failure.message


@pytest.mark.parametrize(
    ("reference", "when"),
    [
        ("x * 2", "not x.is_meta"),
        ("x * 2", "timed"),
        ("exec('raise RuntimeError(\"CUDA error: out of memory\")')", "False"),
    ],
)
def test_a_full_gpu_is_no_fault_of_the_start_or_the_task(pool, tmp_path, reference, when):
    start = kernel(then=f"if {when}: raise torch.OutOfMemoryError('CUDA out of memory')")
    with (
        open_judge(pool, tmp_path, reference, start) as judge,
        pytest.raises(EnvironmentFault, match="free memory"),
    ):
        judge.check(start)


def test_a_trace_that_loses_a_marker_is_taken_again_and_is_never_the_kernels_fault(judge, pool):
    lose = pool.sandbox.folder / "lose"
    try:
        lose.write_text("3")
        assert judge.check(kernel(then="pass  # late records")).correct
        lose.write_text("9999")
        with pytest.raises(EnvironmentFault, match="lost records"):
            judge.check(kernel(then="pass  # no whole trace"))
    finally:
        lose.unlink()


def test_variants_are_ranked_and_a_wrong_or_crashing_one_costs_only_itself(judge):
    variants = [kernel(reads=9), kernel(then="y.fill_(0)"), kernel(reads=1)]
    crashing = kernel(then="__import__('os')._exit(1) if timed else 0")
    slow, wrong, fast, crashed = judge.time_quickly([*variants, crashing])
    assert slow.time_us > 1.4 * fast.time_us
    assert wrong.dropped == "wrong output"
    assert "exited with status 1" in crashed.dropped


def test_a_variant_cannot_pass_on_the_output_of_the_one_before_it(judge):
    reuses = "y = vars(torch).setdefault('shared_output', y) if timed else y"
    right, idle = judge.time_quickly([kernel(reads=3, then=reuses), kernel(slow=1, then=reuses)])
    assert right.time_us > 0
    assert idle.dropped == "wrong output"


def test_of_many_shapes_only_one_that_may_hide_a_loss_gets_more_turns(pool, tmp_path):
    sizes = [1024, 2048, 3072, 4096]
    (tmp_path / "task.py").write_text(
        (TASK % "x * 2").replace('[{"n": 8192}]', str([{"n": n} for n in sizes]))
    )
    (tmp_path / "kernel.py").write_text(kernel())
    # At 1024 it is slower, and at 2048 slower in every other turn.
    count = "vars(run).setdefault(len(x), []).append(0) if timed else 0"
    turn = "(len(vars(run).get(2048, [])) - 4) // 4"
    launches = f"{{1024: 4, 2048: 2 + 2 * ({turn} % 2)}}.get(len(x), 1)"
    source = kernel(launches=launches).replace("calls += timed", count)
    with SandboxedJudge.of(read_task(tmp_path), pool) as judge:
        speed = judge.check(source).speed
        benchmarks = judge._evaluations[source, None].benchmarks
    assert [len(one.contenders["candidate"].turns) for one in benchmarks] == [6, 12, 6, 6]
    assert [at.shape["n"] for at in speed.losses] == [1024]


def test_a_candidate_that_hangs_on_the_host_gives_way_to_a_timing(judge, tmp_path):
    began, go_on = tmp_path / "began", tmp_path / "go_on"
    hang = (
        f"x.is_meta or pathlib.Path({str(began)!r}).touch()\n"
        f"    while not (x.is_meta or pathlib.Path({str(go_on)!r}).exists()): time.sleep(0.01)"
    )
    with ThreadPoolExecutor() as threads:
        verdict = threads.submit(judge.check, kernel(then=hang), thorough=False)
        assert eventually(began.exists)
        with another_timing():
            go_on.touch()
            assert not wait([verdict], 0.5).done
        assert verdict.result().correct


def test_compiles_need_no_lease(judge):
    with another_timing():
        assert judge.dry_run(kernel(reads=2)).launches


def test_a_restart_forks_a_new_referee_from_the_same_worker(judge, pool):
    judge.check(source := kernel(launches=1))
    started = pool.sandbox.started
    judge.restart()
    assert judge.check(source).beats_best
    assert pool.sandbox.started == started


def test_small_outputs_are_checked_together(pool, tmp_path):
    def first(then="pass"):
        return kernel(then=f"{then}\n    y = y[:8]")

    with open_judge(pool, tmp_path, "x[:8] * 2", first()) as judge:
        assert judge.check(first("pass  # again")).correct
        wrong = judge.check(first("y.fill_(0) if calls == 17 else 0"))
    assert wrong.failure.code == "wrong_when_timed"


def test_a_bug_of_ours_is_ours_and_one_that_a_candidate_causes_is_its_own(pool, tmp_path):
    sabotage = "sys._getframe(2).f_locals['self'].__dict__.pop('_earlier', None) if {} else 0"
    breaks_the_judge = kernel(then=sabotage.format("not (timed or x.is_meta)"))
    with open_judge(pool, tmp_path) as judge:
        assert judge.check(breaks_the_judge).failure.kind == "runtime"
    with open_judge(pool, tmp_path, start=breaks_the_judge) as judge, pytest.raises(InternalError):
        judge.check(kernel())


def test_two_branches_that_ask_the_same_get_one_evaluation(judge, monkeypatch):
    ask, asked = judge._referees.ask, []
    monkeypatch.setattr(judge._referees, "ask", lambda *given: asked.append(1) or ask(*given))
    with ThreadPoolExecutor() as threads:
        twins = list(threads.map(judge.check, [kernel(then="pass  # twin")] * 2))
    assert twins[0] == twins[1]
    assert len(asked) == 1


def test_ceilings_are_measured_once_for_a_card(pool, judge, tmp_path):
    (stored,) = (pool.sandbox.folder / "flopsmith").glob("ceilings-Simulated*.json")
    stored.write_text('{"bytes_per_s": 7, "matrix_flops": 8, "vector_flops": 9, "measured": true}')
    with open_judge(pool, tmp_path) as later:
        assert later.setup.ceilings.bytes_per_s == 7


def test_timed_calls_of_a_quantiser_may_round_ties_the_other_way(pool, tmp_path):
    reference = "(x.bfloat16().float() * 16).round().to(torch.int8), x.numel() / 3"
    source = (
        kernel(reads=1, launches=1)
        .replace("x * 2", "tl.floor(x.to(tl.bfloat16).to(tl.float32) * 16 + 0.5)")
        .replace("empty_like(x)", "empty_like(x, dtype=torch.int8)")
        .replace("return y", "return y, x.numel() * (1 / 3)")
    )
    (tmp_path / "task.py").write_text(
        (TASK % reference).replace("randn(n)", "randn(n).bfloat16()") + 'DOMAIN = {"x": (-7, 7)}'
    )
    (tmp_path / "kernel.py").write_text(source)
    with SandboxedJudge.of(read_task(tmp_path), pool) as judge:
        verdict = judge.check(f"{source}# Another file.", thorough=True)
    assert verdict.correct
    assert not {"timed_values", "start_fails_too"} & set(verdict.codes)


def test_timed_calls_get_weights_that_were_prepared_before_the_other_inputs_were_known(pool):
    folder = Path(__file__).parent / "tasks" / "gated"
    winner = (folder / "winner.py").read_text()
    timed = "import sys\n" + KERNEL[KERNEL.index("def is_timed") : KERNEL.index("def run")] + winner
    remembers = "    return vars(run).setdefault(len(x), y) if is_timed() else y"
    is_early = timed.replace(
        "def prepare(up, gate):", "def prepare(up, gate):\n    assert not is_timed()"
    )
    with SandboxedJudge.of(read_task(folder), pool) as judge:
        verdict = judge.check(is_early)
        assert verdict.correct, verdict.failure
        assert "timed_values" not in verdict.codes
        assert (
            judge.check(timed.replace("    return y", remembers)).failure.code == "wrong_when_timed"
        )
        stale = winner.replace('{"both": both.t().contiguous()}', '{"both": both.t() + 1}')
        quick, wrong = judge.time_quickly([winner, stale])
    assert quick.time_us > 0
    assert wrong.dropped == "wrong output"


def test_large_weights_are_sent_once_and_a_kernel_may_read_few_of_their_rows(pool, tmp_path):
    with SandboxedJudge.of(large.table_task(tmp_path, 16), pool) as judge:
        verdict = judge.check(large.KERNEL, thorough=False)
        assert verdict.correct, verdict.failure
        assert verdict.speed.time_us < 1e6 * 2**24 / 3.35e12  # Less than reading the table takes.
        assert judge.check(large.STALE).failure.kind == "mismatch"
