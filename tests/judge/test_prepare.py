"""A kernel's `prepare`: its rules, its way through the judge, and the runtime that exports keep."""

import gc
import threading
from pathlib import Path

import pytest
import torch
import triton

from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.failures import Refused
from flopsmith.worker.export.runtime.op_prepared import PreparedWeights
from flopsmith.worker.referee.inputs import shuffle
from flopsmith.worker.runner.preparing import Preparing, prepared_for
from flopsmith.worker.task_folder import read_folder

GATED = Path(__file__).parent / "tasks" / "gated"
WINNER = (GATED / "winner.py").read_text()
EARLIER = torch.ones(8)


def prepared(prepare, mutated=(), dtype=torch.bfloat16):
    arguments = torch.randn(8), torch.randn(4, 8, dtype=dtype), torch.arange(8, dtype=torch.int32)
    kernel = Preparing(lambda: None, prepare, {"w": 1, "packed": 2})
    return prepared_for(kernel, arguments, mutated)


def in_a_thread(w):
    small = torch.empty(w.shape, dtype=torch.int8)
    thread = threading.Thread(target=lambda: small.copy_(w * 30))
    thread.start()
    thread.join()
    return (small,)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda w: (w.t().contiguous(), w[:2]),
        lambda w: {"wide": w.float(), "folded": (w.float() * w[0]).to(w.dtype)},
        lambda w: (w[:, torch.tensor([1, 0])], torch.arange(4, dtype=torch.int32)),
        lambda w: torch.zeros(8, 8, dtype=w.dtype).index_copy_(0, torch.arange(4), w),
        lambda packed, *, w: ((packed >> 4).to(torch.uint8), w * packed.to(w.dtype)),
    ],
)
def test_weights_may_be_moved_widened_and_folded(prepare):
    assert prepared(prepare)


@pytest.mark.parametrize(
    ("prepare", "reason"),
    [
        (lambda x, w: (w,), "takes `x`"),
        (lambda *weights: weights, r"takes `\*weights`"),
        (lambda w: (w.half(),), "float16 of a bfloat16"),
        (lambda w: (w.to(torch.float8_e4m3fn).to(w.dtype),), "float8_e4m3fn of a bfloat16"),
        (lambda w: (w.float().mul(100).to(torch.int8),), "int8 of a bfloat16"),
        (lambda w: (w.view(torch.int16) & -16,), "int16 of a bfloat16"),
        (lambda w: (torch.empty(4, 8).half().copy_(w),), "float16 of a bfloat16"),
        (lambda w: ((w * 16).round() / 16,), "rounds a weight"),
        (lambda w: (w.div(0.1, rounding_mode="floor"),), "rounds a weight"),
        (lambda w: (w / w.max().item(),), "on the host"),
        (lambda w: (w[0].mul_(2),), "changes a weight"),
        (lambda w: (w * EARLIER,), "none of its arguments"),
        (lambda w: (EARLIER,), "none of its arguments"),
        (lambda w: (w, 3), "not a tuple or a dict of tensors"),
        (lambda w: triton.KernelInterface()[1,](w), "launches a kernel"),
        (in_a_thread, "int8 that comes from a weight"),
    ],
)
def test_what_sees_more_or_loses_digits_is_refused(prepare, reason):
    with pytest.raises(Refused, match=reason) as refusal:
        prepared(prepare)
    assert refusal.value.code == "unsound_prepare"


def test_a_weight_that_calls_change_cannot_be_prepared():
    with pytest.raises(Refused, match="which every call changes"):
        prepared(lambda w: (w.t(),), mutated=[1])


def task_with(folder, more):
    (folder / "task.py").write_text((GATED / "task.py").read_text() + more)
    return read_folder(folder)


def test_only_a_forward_task_with_other_data_has_weights_to_prepare(tmp_path):
    assert task_with(tmp_path, "").preparable == {"gate": 1, "up": 2}
    assert task_with(tmp_path, 'TIMED_MODE = "forward"').preparable == {"gate": 1, "up": 2}
    assert not task_with(tmp_path, 'TIMED_MODE = "training"').preparable
    assert not task_with(tmp_path, 'DOMAIN = {"x": "fixed"}').preparable
    with pytest.raises(UsageError, match="lists 'down', which is no parameter"):
        task_with(tmp_path, 'WEIGHTS = ["down"]')


def test_timed_calls_move_indices_if_all_floats_are_weights(tmp_path):
    arguments = torch.arange(9), torch.randn(9), torch.randn(9)
    moved = [at for at, how, _ in shuffle(task_with(tmp_path, ""), arguments) if how == "roll"]
    assert moved == [0, 1, 2]


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.load_state_dict({"weight": torch.randn(4, 4)}),
        lambda layer: layer.weight.data[1].zero_(),
        lambda layer: setattr(layer.weight, "data", torch.randn(4, 4)),
        lambda layer: layer.double(),
    ],
)
def test_an_export_prepares_once_for_each_layer_and_again_after_any_change(change):
    calls = []
    kept = PreparedWeights(lambda w: (calls.append(1), (w * 2, w.t()))[1])
    layers = [torch.nn.Linear(4, 4, bias=False) for _ in range(2)]

    def run(w, prepared):
        w.data_ptr()  # As a launch does.
        return prepared

    for layer in layers * 3:
        kept.call(run, {"w": layer.weight})
    assert len(calls) == 2
    change(layer)
    doubled, transposed = kept.call(run, {"w": layer.weight})
    assert torch.equal(doubled, layer.weight * 2)
    assert torch.equal(transposed, layer.weight.t())
    del layer, layers
    gc.collect()
    assert not kept._kept


def test_a_refresh_writes_where_a_captured_graph_reads():
    kept = PreparedWeights(lambda w: {"twice": w * 2})
    with torch.inference_mode():
        weight = torch.randn(4)
        twice = kept.of(weight)["twice"]
        weight.add_(1)
    kept.refresh()
    assert torch.equal(twice, weight * 2)


@pytest.mark.slow
def test_the_judge_prepares_for_each_call_and_counts_only_run(judge_of):
    judge = judge_of("gated")
    verdict = judge.check(WINNER)
    assert verdict.correct, verdict.failure
    assert verdict.prepared_bytes == 2 * 48 * 32 * 4
    assert "prepared_weights" in verdict.codes
    assert [operator.name for operator in judge.dry_run(WINNER).operators] == ["mm"]
    assert judge.setup.preparable == ["gate", "up"]
    scratch = WINNER.replace("    return y", '    prepared["both"].zero_()\n    return y')
    assert "its input `prepared`" in judge.check(scratch).failure.message
    narrow = judge.check(WINNER.replace("both.t()", "both.half().float().t()")).failure
    assert (narrow.code, narrow.line) == ("unsound_prepare", 16)
