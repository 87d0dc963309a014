"""Reading the GPU's trace, on records shaped as CUPTI and rocprofiler-sdk give them."""

from collections import Counter
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from flopsmith.protocol.codec import encode
from flopsmith.protocol.failures import Refused
from flopsmith.worker import timed_calls
from flopsmith.worker.referee.rules import require_own_kernels, unexplained_work
from flopsmith.worker.timer import Activity, Timer, read_trace

REPORT = SimpleNamespace(computed={}, on_constants=[], native=False, writes=0, launches=1)
MARKERS = [(0, 10, 7, "spin_kernel"), (100, 101, 7, "spin_kernel")]


def read(*work, markers=MARKERS, calls=1):
    """Times are in microseconds. The kernel's own launch is named `k`."""
    records = sorted(Activity(a * 1000, b * 1000, *rest) for a, b, *rest in (*markers, *work))
    return read_trace(records, calls, "k".__eq__)


def test_a_call_holds_the_work_of_all_streams_and_none_of_the_judges():
    trace = read((-9, -1, 7, "flush"), (11, 50, 7, "k"), (12, 99, 9, "k"), (102, 110, 7, "copy"))
    (call,) = trace.calls
    assert (trace.names_in(call), trace.own, call.sample.span_us) == (["k", "k"], ["k"], 88)


def test_the_gpu_is_idle_only_while_no_stream_is_busy():
    trace = read((11, 40, 7, "k"), (12, 20, 9, "k"), (25, 30, 9, "k"), (42, 50, 7, "k"))
    assert trace.calls[0].sample.gaps_us == [2]


@pytest.mark.parametrize(
    ("stray", "code"),
    [
        ((12, 150, 9, "k"), "outlives_the_call"),
        ((105, 150, 7, "k"), "outlives_the_call"),
        ((105, 150, 9, "gemm"), "outlives_the_call"),
        ((105, 150, 9, "Memcpy DtoD (Device -> Device)"), "outlives_the_call"),
        ((50, 51, 7, "spin_kernel"), "broken_trace"),
    ],
)
def test_work_that_outlives_its_call_is_refused(stray, code):
    with pytest.raises(Refused) as refusal:
        read((11, 50, 7, "k"), stray)
    assert refusal.value.code == code


@pytest.mark.parametrize("left", [MARKERS[:1], MARKERS[1:]])
def test_a_trace_that_lacks_a_marker_is_lost_and_refuses_nobody(left):
    assert read((11, 50, 7, "k"), markers=left).source == "lost"


@pytest.mark.parametrize("name", ["Memcpy DtoH (Device -> Host)", "Memcpy DtoD (Device -> Device)"])
def test_the_judges_dma_copy_on_queue_zero_is_no_other_streams_work(name):
    trace = read((-30, -20, 0, name), (11, 50, 7, "k"), (120, 130, 0, name))
    assert trace.calls[0].sample.span_us == 39


def test_the_callers_stream_may_move_to_another_hardware_queue():
    later = [(200, 210, 3, "spin_kernel"), (300, 301, 3, "spin_kernel")]
    work = [(11, 50, 7, "k"), (150, 190, 3, "flush"), (211, 240, 3, "k")]
    trace = read(*work, markers=MARKERS + later, calls=2)
    assert [call.sample.span_us for call in trace.calls] == [39, 29]


def test_a_name_is_sent_once_however_often_it_is_launched():
    launches = [(11 + n / 100, 11.005 + n / 100, 7, "long" * 500) for n in range(1000)]
    assert len(str(encode(read(*launches)))) < 100_000


@pytest.mark.parametrize(
    ("mine", "refused"),
    [(["reduce"], None), (["reduce", "reduce"], "reduce"), (["reduce", "gemm"], "gemm")],
)
def test_only_the_unseen_work_of_the_users_original_is_excused(mine, refused):
    def traced(names):
        trace = read((11, 12, 7, "k"), *((20 + n, 21 + n, 7, k) for n, k in enumerate(names)))
        return trace, trace.calls[0]

    excused = unexplained_work(*traced(["reduce"]), REPORT, False)
    assert excused == Counter(["reduce"])
    if refused is None:
        require_own_kernels(*traced(mine), REPORT, False, excused)
    native = SimpleNamespace(**vars(REPORT) | {"native": refused is None})
    with pytest.raises(Refused, match=f"`{refused or 'reduce'}`"):
        require_own_kernels(*traced(mine), native, False, excused)


def test_the_holes_between_older_tensors_are_filled_before_a_turn(monkeypatch):
    def segment(kind, stream, *holes):
        blocks = [{"size": size, "state": "inactive"} for size in holes]
        blocks.append({"size": 512, "state": "active_allocated"})
        return {"segment_type": kind, "stream": stream, "blocks": blocks}

    segments = [segment("small", 0, 512, 3 * 2**19), segment("large", 0, 2**24), segment("", 5, 9)]
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: segments)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    monkeypatch.setattr(timed_calls, "_bytes", int)
    assert timed_calls._plug_holes() == [2**24, 2**20, 2**19, 512]


def test_memory_that_can_never_lie_in_the_block_stops_making_it_grow(monkeypatch):
    blocks, side_stream = [], 2**31
    monkeypatch.setattr(timed_calls, "_plug_holes", list)
    monkeypatch.setattr(timed_calls, "_bytes", lambda size: blocks.append(size) or torch.empty(0))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: max(blocks, default=-side_stream))
    placement, sizes = timed_calls.Placement((torch.ones(8),)), []
    for layout in range(8):
        placement.take(layout)
        sizes.append(max(blocks))
        placement.give_back()
        blocks.clear()
    assert sizes[0] < sizes[1] < sizes[-1] < 3 * side_stream


@pytest.mark.parametrize(("target", "cycles"), [("gfx942:xnack-", 300_000), ("gfx1100", 15_000)])
def test_the_head_start_is_counted_in_the_cards_own_clock(monkeypatch, target, cycles):
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(torch, "cuda", cuda := MagicMock())
    cuda.get_device_properties(0).gcnArchName = target
    Timer(cache_bytes=0).time(lambda: None)
    assert cuda._sleep.call_args_list[0].args == (cycles,)
