"""What is timed: from the example, the task folder or `--mode`."""

import pytest

from flopsmith.protocol.errors import UsageError
from tests.formats.samples import write
from tests.training.samples import (
    GATED,
    TASK,
    TRAINING,
    TWO_PASSES,
    edited,
    judge_of,
    write_task,
)

pytestmark = pytest.mark.slow

CUBE, LARGE = f"{TWO_PASSES / 'ops.py'}:Cube", [{"x_0": 8192, "x_1": 4096}]
FASTER, SLOWER = (
    (TWO_PASSES / name).read_text() for name in ("faster_backward.py", "slower_overall.py")
)
MODULE = """
import torch

class Gate(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.rand(width))
        self.register_buffer("shift", torch.rand(width))

    def forward(self, x):
        return x * torch.sigmoid(x * self.gain) + self.shift
"""
SETUP = "import torch, ops\ngate = ops.Gate(48).cuda()\n"
TRAINS = "gate(torch.randn(24, 48, device='cuda', requires_grad=True)).sum().backward()\n"
INFERS = "with torch.no_grad():\n    gate(torch.randn({}, 48, device='cuda'))\n"


def workloads(judge):
    """Without the one that fills the card."""
    found = [(at.mode, at.shape.get("x_0"), at.wrt) for at in judge.setup.workloads]
    return [at for at in found if at[1] <= 512]


def module_judge(folder, example, **settings):
    write(folder, {"ops.py": MODULE, "use.py": SETUP + example})
    return judge_of(f"{folder / 'ops.py'}:Gate", folder / "use.py", **settings)


@pytest.mark.parametrize("shapes", [[{"x_0": 24}], LARGE], ids=["as_recorded", "large"])
def test_both_passes_count_when_the_example_runs_a_backward_pass(shapes):
    with judge_of(CUBE, TWO_PASSES / "try_it.py", shapes) as judge:
        faster, slower = judge.check(FASTER), judge.check(SLOWER)
    assert (faster.beats_start, slower.speed.standing) == (True, "slower")
    (won,), (lost,) = faster.speed.workloads, slower.speed.workloads
    assert won.mode == "training"
    assert won.step.forward_us + won.step.backward_us == pytest.approx(won.time_us)
    assert won.step.backward_us < 0.7 * won.start_step.backward_us
    assert lost.step.forward_us < 0.7 * lost.start_step.forward_us
    assert lost.step.backward_us > 1.5 * lost.start_step.backward_us
    # x, y, their two gradients, and in the start a clone of x.
    size = 4 * won.shape["x_0"] * won.shape["x_1"]
    assert (won.step.peak_bytes, won.start_step.peak_bytes) == (4 * size, 5 * size)


def test_forward_mode_times_the_forward_pass_alone():
    with judge_of(CUBE, TWO_PASSES / "try_it.py", LARGE, "forward") as judge:
        speed = judge.check(FASTER).speed
    assert [(at.mode, at.step, at.speedup) for at in speed.workloads] == [("forward", None, 1)]


def test_calls_without_gradients_are_a_workload_of_their_own(tmp_path):
    with module_judge(tmp_path, TRAINS + INFERS.format(64)) as judge:
        assert workloads(judge) == [("forward", 64, []), ("training", 24, ["x", "gain"])]
        assert [at.mode for at in judge.setup.workloads[2:]] == ["training", "forward"]
    with module_judge(tmp_path, TRAINS + INFERS.format(24), shapes=[{"x_0": 512}]) as judge:
        assert workloads(judge) == [("training", 512, ["x", "gain"]), ("forward", 512, [])]


def test_a_module_is_built_for_the_width_of_its_weights(tmp_path):
    with module_judge(tmp_path, TRAINS) as judge:
        assert '"init": {"args": [x_1]' in judge.task.files["task.py"]


def test_a_backward_pass_for_the_weights_alone_is_training(tmp_path):
    with module_judge(tmp_path, TRAINS.replace(", requires_grad=True", "")) as judge:
        assert workloads(judge) == [("training", 24, ["gain"])]


def test_an_example_without_a_backward_pass_trains_only_if_asked(tmp_path):
    with module_judge(tmp_path, TRAINS.replace(".sum().backward()", "")) as judge:
        assert workloads(judge) == [("forward", 24, [])]
    with module_judge(tmp_path, INFERS.format(24), mode="training") as judge:
        assert workloads(judge) == [("training", 24, ["x", "gain"])]


@pytest.mark.parametrize(("first", "then"), [("training", "forward"), ("forward", "training")])
def test_a_folder_from_an_example_takes_the_other_mode(tmp_path, first, then):
    example = TRAINS + INFERS.format(24) if first == "training" else INFERS.format(24)
    with module_judge(tmp_path, example) as judge:
        assert judge.task.mode == first
        folder = write(tmp_path / "task", judge.task.files | {"kernel.py": judge.task.start})
    with judge_of(folder, mode=then) as judge:
        assert workloads(judge) == [(then, 24, ["x", "gain"] if then == "training" else [])]
        assert judge.check(judge.task.start).correct


def test_a_task_folder_names_its_gradients_with_requires_grad(tmp_path):
    task = edited(TASK, "torch.randn(cols)", "torch.randn(cols, requires_grad=True).float()")
    with judge_of(write_task(tmp_path, task)) as judge:
        assert judge.setup.mode == "forward"
    with judge_of(tmp_path, mode="training") as judge:
        assert judge.setup.workloads[0].wrt == ["gain"]
        assert judge.setup.signature.startswith("run(float32[8192, 2048], float32[8192, 2048], f")


def test_a_task_folder_may_time_inference_too(tmp_path):
    task = f'{TASK}{TRAINING}BENCH.append({{"rows": 64, "cols": 64, "gradients": False}})'
    with judge_of(write_task(tmp_path, task)) as judge:
        trained, inferred = judge.check(GATED).speed.workloads
    assert (trained.mode, inferred.mode, inferred.step) == ("training", "forward", None)


def test_a_kernelbench_model_trains_its_parameters_and_not_its_buffers(tmp_path):
    problem = MODULE.replace("Gate", "Model") + (
        "rows = 64\ndef get_inputs(): return [torch.randn(rows, 16)]\n"
        "def get_init_inputs(): return [16]\n"
    )
    with judge_of(write(tmp_path, {"p.py": problem}) / "p.py", mode="training") as judge:
        assert [(at.mode, at.wrt) for at in judge.setup.workloads] == [("training", ["x", "gain"])]


def test_code_with_no_backward_pass_cannot_be_trained(tmp_path):
    refusal = pytest.raises(UsageError, match=r"needs an `autograd\.Function`")
    with judge_of("softmax", mode="training") as judge, refusal:
        _ = judge.setup
    source = edited(FASTER, "class Cube(torch.autograd.Function):", "class Cube:")
    source += "\ndef cube(x):\n    return Cube.forward(torch.autograd.function.FunctionCtx(), x)\n"
    write(tmp_path, {"ops.py": source, "use.py": "import ops, torch\nops.cube(torch.randn(9, 8))"})
    with pytest.raises(UsageError, match="cannot be timed in training mode"):
        judge_of(f"{tmp_path / 'ops.py'}:cube", tmp_path / "use.py", mode="training")


def test_a_wrong_mode_in_a_task_is_named(tmp_path):
    folder = write_task(tmp_path, TASK + 'TIMED_MODE = "train"')
    with judge_of(folder) as judge, pytest.raises(UsageError, match=r"TIMED_MODE .* is 'train'"):
        _ = judge.setup


GROUPED = """
import torch

class Grouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain[:, None]

    @staticmethod
    def backward(ctx, d_out):
        x, gain = ctx.saved_tensors
        each = len(gain) // 128
        groups = (d_out * x).view(len(gain) // each, each, -1)
        return d_out * gain[:, None], groups.sum(-1).flatten()
"""


def test_gradients_are_checked_though_the_backward_pass_refuses_our_smaller_sizes(tmp_path):
    example = (
        "import torch, ops\n"
        "x, gain = (torch.randn(s, requires_grad=True) for s in ((512, 2048), (512,)))\n"
        "ops.Grouped.apply(x, gain).sum().backward()\n"
    )
    write(tmp_path, {"ops.py": GROUPED, "use.py": example})
    with judge_of(f"{tmp_path / 'ops.py'}:Grouped", tmp_path / "use.py") as judge:
        assert judge.setup.workloads[0].wrt == ["x", "gain"]
        assert judge.setup.workloads[0].mode == "training"
