"""From a live call to a `CallSpec`, and from that to task.py, with no sandbox."""

import json
from pathlib import Path

import pytest
import torch
import triton.language as tl

from flopsmith.protocol import calls
from flopsmith.protocol.codec import Malformed, decode, encode
from flopsmith.protocol.recording import RecordedCall, stored_workloads
from flopsmith.worker.arena import outline
from flopsmith.worker.capture.call_log import CallLog, Observed
from flopsmith.worker.capture.codegen import signatures_of, task_files
from flopsmith.worker.modules import write_files
from flopsmith.worker.tensors import copy_of, tensors_in


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def log_of(*made):
    log = CallLog(Path(__file__))
    for call in made:
        call = call if "args" in call else {"args": call, "kwargs": {}}
        before = {id(tensor): copy_of(tensor) for tensor in tensors_in(call)}
        log.add(
            log.next_site(), "f", call, before, Observed(torch.ones(1), 0, True, False, False, ())
        )
    return log


def files_of(log):
    signatures = signatures_of(log.calls)
    shapes = [signature.shapes[0] for signature in signatures]
    return task_files(signatures, log.values, {}, {"BENCH": shapes, "CHECK": shapes})


def varied_calls():
    x = torch.randn(6, 40)
    layouts = [torch.randn(6, 3, 40)[:, 1], x[0].expand(6, 40), x.t(), torch.randn(6, 47)[:, :40]]
    integers = [torch.arange(40), torch.randperm(40), torch.tensor([3, 7]), x > 0, x.to(torch.int8)]
    plain = [None, "word", True, 1, 1.0, -torch.inf, [0.1] * 6, (2.0,), {"n": 40}, tl.float32]
    init = {"args": [40, (0.5, 2.0)], "kwargs": {"eps": 1e-3, "dtype": torch.half}}
    return [
        {"xs": layouts, "empty": x[:0], "scalar": torch.tensor(2.0)},
        {"x": x.where(x > -2, torch.nan), "tiny": 1e-9 * x, "indices": integers},
        {"args": {"x": x}, "kwargs": {f"a{at}": value for at, value in enumerate(plain)}},
        {"args": {"x": x}, "kwargs": {}, "init": init, "weights": {"a.b": x[0]}, "training": True},
        {"args": {"x": x, "n": 240}, "kwargs": {}, "grid": (2,)},
    ]


@pytest.mark.parametrize("at", range(5))
def test_the_written_task_makes_the_call_again(at, tmp_path):
    made = varied_calls()[at]
    write_files(tmp_path, files := files_of(log_of(made)))
    task = {"__file__": tmp_path / "task.py"}
    exec(files["task.py"], task)
    again = task["make_inputs"](**task["BENCH"][0])
    made = made if "args" in made else {"args": made}
    assert outline(again) == outline({"function": "f"} | {k: v for k, v in made.items() if v})


def test_recorded_calls_survive_json():
    for call in log_of(*varied_calls()).calls:
        assert decode(RecordedCall, json.loads(json.dumps(encode(call)))) == call
    with pytest.raises(Malformed):
        decode(calls.Items, {"items": [{"value": "7"}], "is_list": True})


def test_sizes_strides_and_indices_are_in_terms_of_axes():
    x = torch.randn(6, 47)[:, :40]
    (call,) = log_of({"x": x, "at": torch.tensor([31, 2]), "cols": 40, "step": 47, "p": 0.5}).calls
    given, width = dict(call.spec.args.entries), calls.AxisSize("cols")
    assert call.shape == {"x_0": 6, "cols": 40, "at_0": 2, "p": 0.5}
    assert call.spec.floors == {"x_0": 0, "cols": 32, "at_0": 0}
    assert given["x"].strides == (calls.Padded(width, 7), calls.Integer(1))
    assert (given["cols"], given["step"]) == (width, calls.Padded(width, 7))
    assert (given["at"].fill.distinct_below, given["p"]) == (("cols",), calls.Coefficient("p"))


def test_calls_are_one_signature_only_if_one_function_can_make_them():
    def call(rows, mode):
        return {"x": rows * torch.randn(rows, 9), "mode": mode}

    log = log_of(call(3, 1), call(8, 1), call(3, True), call(3, 0.5), call(4, 2.5), call(3, "1"))
    numbers = [[call.sites[0][0] for call in found.calls] for found in signatures_of(log.calls)]
    assert numbers == [[2, 1], [5, 4], [3], [6]]


def test_a_string_argument_cannot_call_for_a_helper_or_an_import():
    source = files_of(log_of({"x": torch.randn(5), "s": "recorded( tl.dtype json.loads"}))[
        "task.py"
    ]
    assert [line for line in source.splitlines() if line.startswith(("def", "import"))] == [
        "import torch",
        "def make_inputs(x_0):",
    ]


def test_stored_specs_outlive_new_shapes_and_not_an_edited_function():
    x = torch.randn(5, 7)
    files = files_of(log := log_of({"x": x}, {"x": x}))
    (workload,) = stored_workloads(files)["make_inputs"]
    assert (workload.spec, len(workload.sites)) == (log.calls[0].spec, 2)
    retimed = files | {"task.py": files["task.py"] + 'BENCH = [{"x_0": 9, "x_1": 9}]\n'}
    assert stored_workloads(retimed) == {"make_inputs": [workload]}
    assert stored_workloads(files | {"task.py": files["task.py"].replace("randn", "rand")}) == {}
    assert stored_workloads({"task.py": files["task.py"]}) == {}
