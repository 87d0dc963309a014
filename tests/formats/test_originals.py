"""Correct originals that are random, large or odd pass against themselves. Wrong answers do not."""

import pytest
import torch

from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge
from flopsmith.judge.pool import Pool
from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.worker.capture.probing import Probe
from flopsmith.worker.capture.shape_search import ShapeSearch
from flopsmith.worker.referee.inputs import scalings
from flopsmith.worker.referee.oracle import expect
from flopsmith.worker.runtime.calls import Caller, flatten
from flopsmith.worker.runtime.compare import Inexact
from flopsmith.worker.task import Task, most_check_bytes
from tests.formats.judges import judge_of_file, judge_of_module, note, own_verdict, pool
from tests.formats.samples import DOUBLE, described_folder, edited, write
from tests.support.simulated import WORKERS, SimulatedGpu

_PROBLEM = """\
import sys
import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return {}


batch_size = {}
width = 64


def get_inputs():
    return [torch.rand(batch_size, width)]


def get_init_inputs():
    return []
"""


def problem(result, batch_size=16):
    return _PROBLEM.format(result, batch_size)


def answer(result):
    forward = f"    def forward(self, x):\n        return {result}\n"
    return f"{DOUBLE}\n\nclass ModelNew(torch.nn.Module):\n{forward}"


def task_of(reference, make_inputs=tuple):
    return Task(reference, make_inputs, [], [], ["x"])


def search_of(reference):
    task = task_of(reference, lambda rows, batch: (torch.rand(rows, batch),))
    return ShapeSearch(Probe(task, "cpu", seconds=60), floors={})


def test_a_shape_whose_result_is_empty_is_not_chosen():
    small = search_of(lambda x: x[300:] * 2).small({"rows": 4096, "batch": 4096})
    assert small["rows"] == 512


def test_an_empty_result_without_values_does_not_lead_to_a_shape_that_raises():
    def convolve(x):  # As a convolution does in PyTorch 2.11.
        assert x.is_meta or len(x) > 300
        return x[300:] * 2

    assert search_of(convolve).small({"rows": 4096, "batch": 4096}) == {"rows": 512, "batch": 32}


def test_the_batch_is_halved_until_the_call_and_its_intermediates_fit():
    shape, memory = {"rows": 2**14, "batch": 2**14}, 80 * 2**30
    assert search_of(torch.relu).fitting(shape, memory) == shape
    assert search_of(torch.relu).fitting(shape, memory // 4) == {"rows": 2**14, "batch": 2**13}
    long_chain = search_of(lambda x: (x + 1).exp().sin().cos().tanh().relu())
    assert long_chain.fitting(shape, memory) == {"rows": 2**14, "batch": 2**13}


def test_only_a_module_with_weights_may_be_checked_at_over_256_mb():
    call = {"function": "f", "args": {"x": torch.ones(1)}}
    assert most_check_bytes(flatten(call)) == most_check_bytes((torch.ones(1),)) == 2**28
    assert most_check_bytes(flatten(call | {"weights": {"w": torch.ones(1)}})) == 2**30


def test_of_hundreds_of_tensors_the_first_are_always_altered_and_the_others_in_turn():
    tensors = ([torch.randn(9) - 1 for _ in range(300)],)
    one, other = ({steps[0][0] for _, steps in scalings(task_of(None), tensors)} for _ in range(2))
    assert len(one) == len(other) == 16
    assert one != other
    assert one & other >= set(range(8))


def test_running_statistics_count_as_changed_inputs():
    def normalise(x, mean, variance):
        return torch.nn.functional.batch_norm(x, mean, variance, training=True)

    inputs = torch.randn(9, 4), torch.zeros(4), torch.ones(4)
    assert expect(task_of(normalise), inputs).mutated == [1, 2]


def test_a_recurrent_layer_leaves_the_calls_weights_where_they_are(monkeypatch):
    def move_as_cudnn_does(layer):
        for weight in filter(torch.is_tensor, layer._flat_weights):
            weight.data = weight.data.clone()

    weights = {name: weight.detach() for name, weight in torch.nn.GRU(3, 4).named_parameters()}
    places = [weight.data_ptr() for weight in weights.values()]
    monkeypatch.setattr(torch.nn.RNNBase, "flatten_parameters", move_as_cudnn_does)
    call = {"function": "GRU", "args": {"x": torch.ones(2, 3)}, "weights": weights}
    Caller(torch.nn)(*flatten(call | {"init": {"args": [3, 4], "kwargs": {}}}))
    assert [weight.data_ptr() for weight in weights.values()] == places


def test_an_original_without_float64_may_sum_in_another_order_and_be_no_more_wrong():
    def total(x, how):
        assert x.element_size() == 4
        return x[torch.randperm(len(x))].sum(0)

    arguments = flatten({"function": "total", "args": {"x": torch.rand(4096, 128)}})
    expected = expect(task_of(total), arguments)
    in_turn = sum(arguments[0].unbind())
    assert not expected.has_float64
    assert 0 < expected.judge([in_turn]).max_units < 3
    with pytest.raises(Inexact):
        expected.judge([in_turn * 1.0001])


@pytest.mark.slow
@pytest.mark.parametrize(
    "noise",
    ["torch.randn_like(x)", "__import__('random').random()", "__import__('numpy').random.rand()"],
)
def test_a_model_that_draws_random_numbers_is_seeded_and_as_strictly_checked(tmp_path, noise):
    with judge_of_file(tmp_path, problem(f"2 * (x + 0.01 * {noise})")) as judge:
        assert own_verdict(judge).correct
        assert judge.check(answer(f"double(x + 0.01 * {noise})")).correct
        assert judge.check(answer("double(x)")).failure.kind == "mismatch"


@pytest.mark.slow
def test_a_kernel_whose_wrapper_draws_its_own_seed_is_judged(tmp_path):
    source = edited(DOUBLE, "(x, y, n)", "(x * __import__('random').random(), y, n)")
    source += 'if __name__ == "__main__":\n    double(torch.randn(99).cuda())\n'
    with judge_of_module(tmp_path, source) as judge:
        assert own_verdict(judge).correct
        assert judge.check(edited(source, "2 * tl", "2.01 * tl")).failure.kind == "mismatch"


@pytest.mark.slow
def test_a_model_whose_noise_no_seed_fixes_is_no_standard(tmp_path):
    with pytest.raises(UsageError, match="different results for the same inputs"):
        judge_of_file(tmp_path, problem("x * __import__('secrets').randbits(30)"))


@pytest.mark.slow
def test_a_result_that_is_zero_only_on_its_own_inputs_is_checked_on_scaled_ones(tmp_path):
    with judge_of_file(tmp_path, problem("2 * (x - 2).relu()")) as judge:
        assert own_verdict(judge).correct
        assert judge.check(answer("double((x - 2).relu())")).correct
        assert judge.check(answer("double(0 * x)")).failure.kind == "mismatch"


@pytest.mark.slow
def test_a_problem_whose_result_is_always_zero_passes_with_a_warning(tmp_path):
    with judge_of_file(tmp_path, problem("x - x")) as judge:
        verdict = own_verdict(judge)
        assert verdict.correct
        assert "constant_result" in verdict.codes
        assert judge.check(answer("double(x)")).failure.kind == "mismatch"


@pytest.mark.slow
def test_with_no_gpu_a_model_is_timed_at_sizes_that_fit_the_target(tmp_path):
    with judge_of_file(tmp_path, problem("x.relu()", 2**30)) as judge:
        (shape,) = judge.setup.bench
        assert judge.card.memory_bytes / 64 < shape["batch_size"] * 64 * 4 < judge.card.memory_bytes
        assert f"and not {2**30}" in note(judge, "smaller_bench")


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    (folder / "memory").write_text(str(2**23))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(WORKERS))
        for name in ("FLOPSMITH_LOCK_DIR", "XDG_CACHE_HOME"):
            patch.setenv(name, str(folder))
        with Pool(SimulatedGpu(folder)) as pool:
            yield pool


def on_gpu(gpu, folder, text, *shapes):
    return SandboxedJudge.of(read_task(write(folder, {"p.py": text}) / "p.py", None, shapes), gpu)


@pytest.mark.slow
def test_a_model_too_large_for_the_gpu_is_timed_smaller_unless_a_size_was_given(gpu, tmp_path):
    with on_gpu(gpu, tmp_path, problem("x.relu()", 4096)) as judge:
        assert own_verdict(judge).correct
        assert judge.setup.bench == [{"batch_size": 512, "width": 64}]
        assert "batch_size=512 and not 4096" in note(judge, "smaller_bench")
    asked = on_gpu(gpu, tmp_path, problem("x.relu()"), {"batch_size": 4096})
    with asked, pytest.raises(UsageError, match="too large for this GPU"):
        own_verdict(asked)


@pytest.mark.slow
def test_a_random_model_passes_its_timed_calls(gpu, tmp_path):
    with on_gpu(gpu, tmp_path, problem("2 * (x + torch.randn_like(x))")) as judge:
        for source in (judge.task.start, answer("double(x + torch.randn_like(x))")):
            verdict = judge.check(source)
            assert verdict.speed.basis == "measured"
            assert "timed_values" not in verdict.codes


@pytest.mark.slow
def test_a_model_with_thousands_of_launches_a_call_is_timed(gpu, tmp_path):
    launches = "[sys.modules['__main__'].run('step_' + 200 * 'x', 1) for _ in range(12_000)]"
    with on_gpu(gpu, tmp_path, problem(f"({launches}, x.relu())[1]")) as judge:
        assert own_verdict(judge).speed.speedup == pytest.approx(1)


@pytest.mark.slow
def test_an_original_that_cannot_take_shuffled_inputs_is_timed_on_its_own(gpu, tmp_path):
    ordered = edited(
        DOUBLE, "    return y", "    assert x.is_meta or x[0] == x.min()\n    return y"
    )
    folder = described_folder(tmp_path, ordered, draw="torch.randn(n).sort().values")
    with SandboxedJudge.of(read_task(folder), gpu) as judge:
        verdict = own_verdict(judge)
    assert verdict.speed.basis == "measured"
    assert "dropped_shape" in verdict.codes


@pytest.mark.slow
def test_a_race_that_shows_only_on_a_gpu_widens_no_tolerance(gpu, tmp_path):
    noise = "    y += (n == 77) * __import__('secrets').randbits(30)\n    return y"
    folder = described_folder(tmp_path, edited(DOUBLE, "    return y", noise))
    with SandboxedJudge.of(read_task(folder), gpu) as judge:
        assert "Calls at n=77:" in " ".join(own_verdict(judge).unchecked)


@pytest.mark.slow
def test_a_candidate_cannot_have_a_shape_dropped_by_taking_the_memory(gpu, tmp_path):
    full = tmp_path / "full"
    needy = f"    assert n != 77 or not __import__('os').path.exists('{full}'), 'out of memory'\n"
    folder = described_folder(tmp_path, edited(DOUBLE, "    return y", f"{needy}    return y"))
    greedy = edited(DOUBLE, "    return y", "    return y[:1] if n == 77 else y")
    with SandboxedJudge.of(read_task(folder), gpu) as judge:
        assert judge.setup
        full.touch()
        with pytest.raises(EnvironmentFault):
            judge.check(greedy)


_AUTOTUNED = """
import torch, triton, triton.language as tl

def only_when_timed(named):
    assert named["n"] == 512, "the autotuner searched at a shape that is only checked"

CONFIGS = [triton.Config({"BLOCK": 512}), triton.Config({"BLOCK": 256}, pre_hook=only_when_timed)]
CONFIGS += [triton.Config({"BLOCK": 32})]

@triton.autotune(CONFIGS, key=["n"])
@triton.jit
def twice(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, at < n), at < n)

def double(x):
    y = torch.empty_like(x)
    twice[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, y, len(x))
    return y
"""
_ITS_TASK = """
import torch

reference = "original.py"
BENCH, CHECK = [{"n": 512}], [{"n": 77}]

def make_inputs(n):
    return {"function": "double", "args": {"x": torch.randn(n)}}
"""


@pytest.mark.slow
def test_on_a_gpu_an_autotuner_searches_only_at_timed_shapes(gpu, tmp_path):
    write(tmp_path, {"task.py": _ITS_TASK, "original.py": _AUTOTUNED, "kernel.py": _AUTOTUNED})
    with SandboxedJudge.of(read_task(tmp_path), gpu) as judge:
        verdicts = [own_verdict(judge), judge.check(_AUTOTUNED.replace("2 * tl", "2.0 * tl"))]
    for verdict in verdicts:
        assert verdict.correct, verdict.failure
        assert not {"dropped_shape", "no_hidden_shapes"} & {*verdict.codes}


@pytest.mark.slow
def test_with_no_gpu_a_slow_interpreter_is_no_fault_of_the_kernel_but_a_hang_is(tmp_path):
    def pausing(seconds):
        return answer(
            f"double(x) if x.is_meta else __import__('time').sleep({seconds}) or double(x)"
        )

    task = read_task(write(tmp_path, {"a.py": problem("2 * x")}) / "a.py")
    with SandboxedJudge.of(task, pool(), timeout=15) as judge:
        slow, hung = judge.check(pausing(1.5)), judge.check(pausing(99))
    assert (slow.correct, slow.failure, slow.beats_start) == (None, None, False)
    assert "had time for only" in slow.unchecked[-1]
    assert hung.failure.kind == "timeout"
