"""What `flopsmith export` writes, made in the real sandbox and then used."""

import ast
import json
import sys
from pathlib import Path

import pytest

from flopsmith.export.outcome import INTERPRETER
from flopsmith.graph.exporting import export_run
from tests.export.finished_runs import CASES, finished_run, python, task_in
from tests.support.machine import ROOT, has_gpu, sandbox_kind

_SETTINGS = {"sandbox": sandbox_kind()}
_RAW_LAUNCH = """\
import torch

reference = "original.py"
BENCH = CHECK = [{}]


def make_inputs():
    args = {"y_ptr": torch.ones(5), "x_ptr": torch.ones(5), "half_ptr": torch.ones(5), "n": 5}
    return {"function": "axpy", "args": args, "grid": (1,)}
"""


def path_of(export, part):
    return Path(export["folder"], export[part])


def passed(export):
    assert [each for each in export["checks"] if each["problem"]] == []
    return {each["check"] for each in export["checks"]}


def test_both_modules_pass_every_check(axpy, library):
    everywhere = {"values", "opcheck", "compiles", "gradients", "fallback"}
    assert passed(axpy) == passed(library) == everywhere | {"cuda_graph" if has_gpu() else "trace"}


def test_it_says_whose_gradients_each_function_has(axpy, library):
    assert axpy["gradients"] == {"run": "reference"}
    assert library["gradients"] == {
        "Scale.apply": "original",
        "dispatch": "none",
        "Layer": "original",
    }


def test_the_record_has_the_card_of_the_run_and_says_where_there_was_none(axpy, library):
    judged = {"device": "NVIDIA H100", "torch": "2.11.0", "triton": "3.6.0"}
    assert judged.items() <= axpy["verified"][0].items()
    source = path_of(library, "module").read_text()
    assert "TensorSpec(torch.float32, (4096, 20), (20, 1))" in source
    assert (library["verified"][0]["device"] == INTERPRETER) == (not has_gpu())
    assert ("It has not run on a GPU" in source) == (not has_gpu())


def test_the_autotuner_is_pinned(axpy):
    assert "'n=300': {'BLOCK': " in path_of(axpy, "module").read_text()


def test_a_module_imports_only_torch_triton_and_the_users_package(axpy, library):
    def packages(export):
        nodes = list(ast.walk(ast.parse(path_of(export, "module").read_text())))
        names = [e.module for e in nodes if isinstance(e, ast.ImportFrom)]
        names += [alias.name for e in nodes if isinstance(e, ast.Import) for alias in e.names]
        return {each.partition(".")[0] for each in names} - sys.stdlib_module_names

    assert packages(axpy) == {"torch", "triton"}
    assert packages(library) == {"torch", "triton", "shop"}


def test_the_name_of_a_task_stays_text(axpy):
    tree = ast.parse(path_of(axpy, "module").read_text())
    assert ast.get_docstring(tree).startswith('axpy é """ \\ raise SystemExit as a PyTorch op')
    assert axpy["module"] == "axpy_e_raise_SystemExit_op.py"


def test_the_patch_keeps_what_was_dropped_and_names_what_was_not_judged(library):
    lines = path_of(library, "patch").read_text().splitlines()[2:]
    assert [each[1:].split()[-1] for each in lines if each.startswith("-")] == ["cols)"]
    assert library["notes"] == [
        "The patch leaves out the winner's changes to `untouched`, which the judged calls never "
        "reach."
    ]


@pytest.mark.skipif(has_gpu(), reason="the record then has the card, not the interpreter")
def test_as_a_user_calls_it(axpy, library):
    modules = (path_of(each, "module") for each in (axpy, library))
    script = Path(__file__).with_name("as_a_user.py")
    assert "all as expected" in python(script, *modules, "cpu", TRITON_INTERPRET="1")


def test_the_test_file_passes_without_flopsmith(axpy):
    script = "import sys, pytest; sys.modules['flopsmith'] = None; sys.exit(pytest.main(['-q']))"
    output = python("-c", script, cwd=axpy["folder"], TRITON_INTERPRET="1")
    assert "6 passed, 3 skipped" in output


@pytest.mark.skipif(has_gpu(), reason="the GPU tests take the same path for real")
def test_launches_reach_the_graph_through_wrap_triton(axpy, library):
    output = python("-m", "tests.export.through_wrap_triton", axpy["folder"], library["folder"])
    assert json.loads(output) == [[1], [1, 1]]


def test_a_flag_a_seed_and_an_item_pass_the_checks(modes):
    checks = [each for each in modes["checks"] if each["check"] != "cuda_graph"]
    assert {"opcheck", "compiles", "gradients", "fallback"} <= passed({"checks": checks})
    assert modes["notes"] == []
    assert path_of(modes, "module").read_text().count("is_random=True") == 1


def test_a_bench_call_joins_the_op_that_has_its_flag(modes):
    record = path_of(modes, "module").read_text().partition('"calls": {')[2]
    in_place, apart = record.split("flopsmith::")[1:3]
    assert "BENCH" not in in_place
    assert "BENCH" in apart


def test_a_raw_kernel_gets_a_patch_and_a_reason(tmp_path):
    task = task_in(CASES / "axpy")
    task.files = {"task.py": _RAW_LAUNCH, "original.py": task.start}
    run = finished_run(tmp_path / "run", task, task.start.replace("x / 2", "x * 0.5"))
    export = export_run(run, None, _SETTINGS, print)
    assert "`axpy` is a raw kernel" in export.no_module
    assert sorted(each.name for each in (run / "export").iterdir()) == ["axpy.patch", "export.json"]


def test_a_winner_that_is_wrong_here_gets_no_module(tmp_path):
    task = task_in(CASES / "axpy")
    run = finished_run(tmp_path / "run", task, task.start.replace("x / 2", "x / 2.01"))
    (run / "best.diff").write_text("")
    export = export_run(run, None, _SETTINGS, print)
    assert "fails the check of its values" in export.no_module
    assert (export.module, export.speed) == (None, None)
    assert "best.py has been edited" in export.notes[0]


def test_an_argument_that_only_rare_values_change_is_declared_as_changed(tmp_path):
    task = task_in(CASES / "clamp")
    export = export_run(finished_run(tmp_path / "r", task, task.start), None, _SETTINGS, print)
    assert "mutates=('x',)" in path_of(export.model_dump(), "module").read_text()


def test_host_code_that_cannot_be_traced_is_called_whole(tmp_path):
    task = task_in(CASES / "axpy")
    task.files["task.py"] = task.files["task.py"].replace('{"n": 5}, ', "")
    winner = task.start.replace("    half, n =", "    assert x.data_ptr() % 2 == 0\n    half, n =")
    export = export_run(finished_run(tmp_path / "r", task, winner), None, _SETTINGS, print)
    assert {"opcheck", "compiles"} <= passed(export.model_dump())
    assert "it is a `custom_op`" in export.notes[0]


def test_a_winner_with_descriptors_is_called_whole_and_keeps_no_output_alive(tmp_path):
    task = task_in(CASES / "descriptors")
    export = export_run(finished_run(tmp_path / "r", task, task.start), None, _SETTINGS, print)
    assert {"opcheck", "compiles"} <= passed(export.model_dump())
    assert "it is a `custom_op`" in export.notes[0]
    assert "descriptor" in export.notes[0]
    if not has_gpu():
        output = python("-m", "tests.export.through_wrap_triton", export.folder)
        assert json.loads(output) == [[0]]


@pytest.mark.gpu
def test_on_a_card_as_a_user_calls_it(axpy, library):
    modules = (path_of(each, "module") for each in (axpy, library))
    assert "all as expected" in python(Path(__file__).with_name("as_a_user.py"), *modules, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("check", ["opcheck", "compiles", "cuda_graph", "gradients", "values"])
def test_on_a_card_the_test_files_pass(axpy, library, check):
    output = python("-m", "pytest", "-q", "-k", check, axpy["folder"], library["folder"], cwd="/")
    assert "skipped" not in output


@pytest.mark.gpu
def test_on_a_card_a_built_in_task_trains_in_a_compiled_model(tmp_path):
    task = task_in(ROOT / "tasks" / "softmax")
    run = finished_run(tmp_path / "run", task, task.start)
    assert "cuda_graph" in passed(export_run(run, None, {}, print).model_dump())
    script = """if True:
        import torch, softmax_op
        x = torch.randn(7, 129, device="cuda").half().requires_grad_()
        model = lambda x: softmax_op.run(x * 2).square()
        model = torch.compile(model, fullgraph=True, mode="reduce-overhead")
        want, = torch.autograd.grad(torch.softmax(x * 2, -1).square().sum(), x)
        for _ in range(4):
            got, = torch.autograd.grad(model(x).sum(), x)
            torch.testing.assert_close(got, want, atol=1e-2, rtol=1e-2)
    """
    python("-W", "error:softmax_op was not verified", "-c", script, cwd=run / "export")
    assert "x (" in python("-m", "pytest", "-qs", "-k", "speed", cwd=run / "export")
