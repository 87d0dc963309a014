"""What is read from a problem's files, before anything runs."""

import ast
import json

import pytest

from flopsmith.formats.registry import read_task
from flopsmith.formats.sol_inputs import TensorSpec, drawn
from flopsmith.protocol.errors import UsageError
from tests.problems.samples import INDEX, REFERENCE, gpu_mode, sol, tensor, workload


@pytest.mark.parametrize("file", ["", "task.yml", "reference.py", "task.py"])
def test_a_gpu_mode_problem_is_named_by_its_folder_or_a_file(tmp_path, file):
    (gpu_mode(tmp_path) / "kernel.py").write_text("# The user's own.\n")
    task = read_task(tmp_path / "axpy" / file)
    assert task.name == "axpy"
    assert task.pending.problem.tests == [{"size": 48}, {"size": 400}]
    assert "def custom_kernel(data: input_t)" in task.start
    assert "generate_input" not in task.start
    listed = {f"project/{name}.py" for name in ("task", "utils", "reference")}
    assert set(task.files) == {"original.py", *listed}


def test_a_description_stays_text(tmp_path):
    head = read_task(gpu_mode(tmp_path)).pending.problem.head
    assert "Ça va: ''' \\N" in ast.get_docstring(ast.parse(head))
    assert '\nreference = "other.py"' not in head


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("problem", [gpu_mode, sol])
def test_files_as_windows_saves_them_read_the_same(tmp_path, problem, encoding):
    clean = read_task(folder := problem(tmp_path))
    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        path.write_bytes((path.read_text() + "\n").replace("\n", "\r\n").encode(encoding))
    saved = read_task(folder)
    assert (saved.name, saved.start, saved.pending) == (clean.name, clean.start, clean.pending)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"index": INDEX + "multi_gpu: true\n"}, "for several GPUs"),
        ({"index": INDEX + "tests: [\n"}, "is not YAML"),
        ({"index": ""}, "holds no mapping"),
        ({"index": INDEX.partition("benchmarks")[0]}, "`benchmarks`: Field required"),
        ({"index": INDEX.replace('"py"', '"cu"')}, "`lang`"),
        ({"index": INDEX.replace("../utils.py", "../../../secret.py")}, "two folders above"),
        ({"index": INDEX.replace("../utils.py", "../.env")}, "are modules"),
        ({"index": INDEX.replace('"name": "utils.py"', '"name": "../u.py"')}, "are modules"),
        ({"index": INDEX.replace("../utils.py", "gone.py")}, "gone.py cannot be read"),
        ({"reference": REFERENCE.replace("def ref_kernel", "def other")}, "no `ref_kernel`"),
        ({"reference": "def f(:"}, "line 1, is not Python"),
    ],
)
def test_a_bad_gpu_mode_problem_is_refused_with_its_cause(tmp_path, change, cause):
    with pytest.raises(UsageError, match=cause):
        read_task(gpu_mode(tmp_path, **change))


@pytest.mark.parametrize("file", ["", "definition.json", "workload.jsonl"])
def test_a_sol_problem_is_named_by_its_folder_or_a_file(tmp_path, file):
    task = read_task(sol(tmp_path) / file)
    assert task.name == "org_axpy_é"
    assert task.pending.problem.benchmarks[1] == {"rows": 2**18, "half": 32, "gain": 2.0}


def scalar(value):
    return workload(8, inputs={"gain": {"type": "scalar", "value": value}})


@pytest.mark.parametrize("value", [2, 2.0, True])
def test_a_scalar_keeps_its_type(tmp_path, value):
    [shape] = read_task(sol(tmp_path, [scalar(value)])).pending.problem.tests
    assert repr(shape["gain"]) == repr(value)


def test_sorted_keys_swap_no_arguments(tmp_path):
    clean, path = read_task(sol(tmp_path)), tmp_path / "sol" / "definition.json"
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    assert read_task(path).pending.problem.body == clean.pending.problem.body


def stored(path):
    return workload(8, inputs={"y": {"type": "safetensors", "path": path, "tensor_key": "y"}})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"workloads": []}, "holds no workload"),
        ({"workloads": [workload(1), workload(-1)]}, "line 2, cannot be used: `axes.rows`"),
        ({"workloads": [workload(1, axes={})]}, "no size for the axis 'rows'"),
        ({"workloads": [workload(1, inputs={"q": {"type": "random"}})]}, "'q', which is no input"),
        ({"workloads": [workload(1, inputs={"x": {"type": "custom"}})]}, "no custom_inputs"),
        ({"workloads": [stored("blob/a.safetensors")]}, "blob/a.safetensors, which is not in"),
        ({"workloads": [stored("../sol/definition.json")]}, "which is not in"),
        ({"workloads": [stored("definition.json")]}, "is no safetensors file"),
        ({"reference": "def other(): pass"}, "defines no function 'run'"),
        ({"reference": "def run(x, y): pass"}, "inputs x, y, gain, but its `run` takes x, y"),
        ({"workloads": [workload(1)] * 1001}, "over 1,000 workloads"),
        ({"workloads": [scalar("2.0")]}, "`inputs.gain.scalar`: Input should be a valid number"),
        ({"reference": "def run(:"}, "is not Python"),
        ({"inputs": {"x": tensor("open('f')"), "y": tensor(), "gain": tensor()}}, "nor arithmetic"),
        ({"inputs": {"x": tensor("colls"), "y": tensor(), "gain": tensor()}}, "the size 'colls'"),
        ({"inputs": {"x": tensor(dtype="half")}}, "`inputs.x.dtype`"),
    ],
)
def test_a_bad_sol_problem_is_refused_with_its_cause(tmp_path, change, cause):
    with pytest.raises(UsageError, match=cause):
        read_task(sol(tmp_path, **change))


def test_a_line_that_is_not_json_is_named(tmp_path):
    (sol(tmp_path) / "workload.jsonl").write_text(json.dumps(workload(1)) + "\n\n{oops\n")
    with pytest.raises(UsageError, match="line 3, is not JSON"):
        read_task(tmp_path / "sol")


@pytest.mark.parametrize("problem", [gpu_mode, sol])
def test_an_example_is_refused(tmp_path, problem):
    with pytest.raises(UsageError, match="nor --example"):
        read_task(problem(tmp_path), tmp_path / "try_it.py")


@pytest.mark.parametrize(
    ("name", "dtype", "holds"),
    [
        ("row_rstd", "bfloat16", lambda x: x.min() > 0),
        ("attention_mask", "float16", lambda x: x[1, 0] == 0 and x[0, 1] == -65504),
        ("drop_mask", "float32", lambda x: set(x.unique().tolist()) == {0, 1}),
        ("routing_weights", "float32", lambda x: (x.sum(-1) - 1).abs().max() < 1e-5),
        ("up_proj", "float32", lambda x: 0.1 < x.std() < 0.15),
        ("input_layernorm_weight", "float32", lambda x: 0.9 < x.mean() < 1.1 and x.std() > 0),
        ("ids", "int8", lambda x: x.min() < 0 < x.max()),
        ("q", "float8_e4m3fn", lambda x: x.float().abs().max() == 2),
        ("w", "float4_e2m1fn_x2", lambda x: x.shape == (64, 32)),
    ],
)
def test_an_input_is_drawn_as_its_name_and_dtype_ask(name, dtype, holds):
    import torch

    torch.manual_seed(0)
    values = eval(drawn(name, TensorSpec(shape=["n", "n"], dtype=dtype), "[64, 64]", None))
    assert values.dtype == getattr(torch, dtype)
    assert holds(values)
