"""Tasks whose weights are large at every shape, and kernels that rightly read only part of them."""

from itertools import count
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge
from flopsmith.worker.referee import large_weights
from flopsmith.worker.referee.large_weights import ROLLED, with_shared_weights
from flopsmith.worker.referee.work import WorkCounter
from flopsmith.worker.runner import provenance, watch
from flopsmith.worker.task import Task
from flopsmith.worker.tensors import copy_of, map_tensors

MB = 2**20
TASK = """
import torch

BENCH = [{"n": 64}]
CHECK = [{"n": 3}, {"n": 20}]
WEIGHTS = ["table"]
LIBRARY_CALLS = True

def reference(ids, seen, table):
    seen[: len(ids)] = ids
    return table[ids] * 2

def make_inputs(n):
    return torch.randint(%d, (n,)), torch.zeros(64, dtype=torch.long), torch.randn(%d, 64)
"""
START = "def run(ids, seen, table):\n    seen[: len(ids)] = ids\n    return table[ids] * 2\n"
KERNEL = """
import triton
import triton.language as tl

@triton.jit
def look_up(ids_ptr, table_ptr, y_ptr, n):
    rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 64)
    at = tl.load(ids_ptr + rows, mask=rows < n, other=0) * 64 + columns
    tl.store(y_ptr + rows * 64 + columns, 2 * tl.load(table_ptr + at), mask=rows < n)

def run(ids, seen, table):
    seen[: len(ids)] = ids
    y = table.new_empty(len(ids), 64)
    look_up[(1,)](ids, table, y, len(ids))
    return y
"""
STALE = KERNEL.replace("table, y,", "vars(run).setdefault(table.device, table.clone()), y,")


def table_task(folder, megabytes):
    (folder / "task.py").write_text(TASK % (megabytes * 4096, megabytes * 4096))
    (folder / "kernel.py").write_text(START)
    return read_task(folder)


def work_of(reference, *arguments):
    task, work = Task(reference, tuple, [], [], []), WorkCounter()
    work.add(task, map_tensors(copy_of, arguments))
    if work.may_skip_rows and not arguments[0].is_meta:
        work.skip_unneeded(task, arguments)
    return work.total()


@pytest.mark.parametrize(
    "reference",
    [
        lambda x, chosen, experts: (experts[chosen] @ x[0]).sum(0),
        lambda x, chosen, experts: experts[3] @ x[0] + experts[9] @ x[1],
        lambda x, chosen, experts: F.embedding(chosen, experts.flatten(1)).sum(),
        lambda x, chosen, experts: torch._grouped_mm(x, experts.mT, chosen.new_empty(128).int()),
    ],
)
def test_only_the_chosen_experts_are_needed(reference):
    with torch.device("meta"):
        x, experts = torch.empty(2, 1024).bfloat16(), torch.empty(128, 512, 1024).bfloat16()
        work = work_of(reference, x, torch.empty(2, dtype=torch.long), experts)
    assert work.input_bytes == pytest.approx(2 * MB, rel=0.01)
    assert max(size for size, _ in work.steps) < 5 * MB


def test_only_the_filled_part_of_a_cache_is_needed_and_only_its_new_row_is_written():
    def attend(query, new, position, cache):
        cache.index_copy_(0, position, new)
        scores = (cache @ query).masked_fill(torch.arange(len(cache)) > position, -torch.inf)
        return (scores / 16).softmax(0) @ cache

    inputs = torch.randn(256), torch.randn(1, 256), torch.tensor([1023]), torch.randn(4096, 256)
    work = work_of(attend, *inputs)
    assert work.input_bytes == pytest.approx(MB, rel=0.01)
    assert work.redundant_bytes == pytest.approx(MB / 2, rel=0.01)
    assert work.output_bytes == 2 * 1024


def test_a_maximum_needs_the_rows_that_get_no_gradient():
    work = work_of(lambda x, at: x.amax(0)[at], torch.randn(16384, 64), torch.tensor([1, 2]))
    assert work.input_bytes > 4 * MB


def test_large_weights_are_drawn_once_and_still_differ_from_call_to_call():
    def make_inputs():
        return *torch.randn(3, 512, 512), torch.eye(512)

    names = ["x", "plain", "fixed", "table"]
    task = Task(None, make_inputs, [], [], names, weights=names[1:], domains={"fixed": "fixed"})
    task = with_shared_weights(task)
    first, (x, plain, fixed, table) = (task.draw({}, seed, "cpu") for seed in (1, 2))
    assert [tensor in ROLLED for tensor in (x, plain, fixed, table)] == [False, True, False, True]
    assert not torch.equal(plain, first[1])
    assert torch.equal(plain.flatten(), first[1].flatten().roll(ROLLED[plain][1]))
    assert torch.equal(table, torch.eye(512))


def test_checksums_stand_in_for_the_copies_of_large_intermediates(monkeypatch):
    monkeypatch.setattr(provenance, "_MOST_COPIED_BYTES", 0)
    values = provenance._Values(tensor := torch.randn(300, 1001))
    assert values.are_in(tensor.view(-1))
    assert values.are_in(tensor.half())
    assert not values.are_in(-tensor.half())
    tensor[7, [0, 2]] = tensor[7, [2, 0]]
    assert not values.are_in(tensor)


def test_a_watch_frees_what_a_call_has_dropped_but_not_an_overrun(monkeypatch, tmp_path):
    monkeypatch.setattr(watch, "_BYTES_BETWEEN_RELEASES", 0)
    watching = watch.Watch([], provenance.Provenance([]), tmp_path, False, False, False)
    with watching:
        kept = torch.ones(8)[2:]
        torch.ones(9)
        with torch._C._DisableTorchDispatch():
            watching.buffers[-1]._whole[0] = 0
        for _ in range(5):
            torch.ones(10)
    assert [len(held.tensor) for held in watching.buffers] == [8, 9, 10]
    assert kept.sum() == 6


@pytest.mark.slow
def test_with_no_gpu_a_verdict_says_what_the_weights_left_no_room_for(judges_pool, tmp_path):
    with SandboxedJudge.of(table_task(tmp_path, 2048), judges_pool) as judge:
        verdict = judge.check(KERNEL)
        assert judge.setup.work.input_bytes < MB
    assert verdict.correct is None
    assert "Its weights have 2048 MB" in verdict.unchecked[-1]


def test_with_no_gpu_calls_end_before_the_next_would_pass_half_the_time_limit(monkeypatch):
    clock = count(1, 20)
    monkeypatch.setattr(large_weights, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    task = Task(None, tuple, [], [], [], weight_bytes=120 * MB)
    for device, allowed in (("cpu", 3), ("cuda", 9)):
        budget = large_weights.CallBudget(task, device, seconds=120)
        assert sum(budget.allows_another() for _ in range(9)) == allowed
    assert "120 MB of weights left time for 3 calls. Not run: 2 hidden" in budget.note(3, 2).text
