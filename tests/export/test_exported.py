"""What `flopsmith export` writes, made in the real sandbox and then used."""

import ast
import json
from pathlib import Path

import pytest

from flopsmith.export.bundle import Judged
from flopsmith.export.outcome import INTERPRETER
from flopsmith.graph.exporting import export_run
from tests.export.finished_runs import CASES, finished_run, packages_in, python, task_in
from tests.support.machine import ROOT, has_gpu

pytestmark = pytest.mark.slow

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
    assert [result for result in export["checks"] if result["problem"]] == []
    return {result["check"] for result in export["checks"]}


def test_both_modules_pass_every_check(axpy, library):
    everywhere = {"values", "opcheck", "compiles", "gradients", "fast_path", "fallback"}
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
    assert "RecordedTensor(torch.float32, (4096, 20), (20, 1))" in source
    assert (library["verified"][0]["device"] == INTERPRETER) == (not has_gpu())
    assert ("It has not run on a GPU" in source) == (not has_gpu())


def test_the_autotuner_is_pinned(axpy):
    assert "'n=300': {'BLOCK': " in path_of(axpy, "module").read_text()


def test_a_module_imports_only_torch_triton_and_the_users_package(axpy, library):
    assert packages_in(path_of(axpy, "module")) == {"torch", "triton"}
    assert packages_in(path_of(library, "module")) == {"torch", "triton", "shop"}


def test_the_name_of_a_task_stays_text(axpy):
    tree = ast.parse(path_of(axpy, "module").read_text())
    assert ast.get_docstring(tree).startswith('axpy é """ \\ raise SystemExit as a PyTorch op')
    assert axpy["module"] == "axpy_e_raise_SystemExit_op.py"


def test_the_patch_keeps_what_was_dropped_and_names_what_was_not_judged(library):
    lines = path_of(library, "patch").read_text().splitlines()[2:]
    assert [line[1:].split()[-1] for line in lines if line.startswith("-")] == ["cols)"]
    assert library["codes"] == ["left_out_changes"]
    (note,) = library["notes"]
    assert "`untouched`" in note


@pytest.mark.skipif(has_gpu(), reason="the record then has the card, not the interpreter")
def test_as_a_user_calls_it(axpy, library):
    modules = (path_of(export, "module") for export in (axpy, library))
    script = Path(__file__).with_name("as_a_user.py")
    assert "all as expected" in python(script, *modules, "cpu", TRITON_INTERPRET="1")


@pytest.mark.skipif(has_gpu(), reason="a card has something to compile")
def test_compiling_ahead_with_no_card_only_warns(axpy):
    module = path_of(axpy, "module")
    script = f"""import pytest, {module.stem} as exported
with pytest.warns(UserWarning, match="runs the original"):
    exported.compile_ahead()
print("warned")"""
    assert "warned" in python("-c", script, cwd=module.parent, TRITON_INTERPRET="0")


def test_the_test_file_passes_without_flopsmith(axpy):
    script = "import sys, pytest; sys.modules['flopsmith'] = None; sys.exit(pytest.main(['-q']))"
    output = python("-c", script, cwd=axpy["folder"], TRITON_INTERPRET="1")
    assert "7 passed, 3 skipped" in output


@pytest.mark.skipif(has_gpu(), reason="the GPU tests take the same path for real")
def test_launches_reach_the_graph_through_wrap_triton(axpy, library):
    output = python("-m", "tests.export.through_wrap_triton", axpy["folder"], library["folder"])
    assert json.loads(output) == [[1], [1, 1]]


def test_a_flag_a_seed_and_an_item_pass_the_checks(modes):
    checks = [result for result in modes["checks"] if result["check"] != "cuda_graph"]
    assert {"opcheck", "compiles", "gradients", "fallback"} <= passed({"checks": checks})
    assert modes["notes"] == []
    assert path_of(modes, "module").read_text().count("is_random=True") == 1


def test_a_bench_call_joins_the_op_that_has_its_flag(modes):
    record = path_of(modes, "module").read_text().partition('"calls": {')[2]
    in_place, apart = record.split("flopsmith::")[1:3]
    assert "BENCH" not in in_place
    assert "BENCH" in apart


def test_a_raw_kernel_gets_a_patch_and_a_reason(exported):
    task = task_in(CASES / "axpy")
    task.files = {"task.py": _RAW_LAUNCH, "original.py": task.start}
    export = exported(task, task.start.replace("x / 2", "x * 0.5"))
    assert export.codes == ["not_an_op"]
    assert "`axpy` is a raw kernel" in export.no_module
    written = sorted(file.name for file in Path(export.folder).iterdir())
    assert written == ["axpy.patch", "export.json"]


def test_a_winner_that_is_wrong_here_gets_no_module(tmp_path, judges, monkeypatch):
    monkeypatch.setattr("flopsmith.graph.exporting.judge_again", lambda *_: Judged())
    task = task_in(CASES / "axpy")
    run = finished_run(tmp_path / "run", task, task.start.replace("x / 2", "x / 2.01"))
    (run / "best.diff").write_text("")
    export = export_run(run, None, {}, print, judges)
    assert "fails the check of its values" in export.no_module
    assert (export.module, export.speed) == (None, None)
    assert export.codes == ["edited_winner", "wrong_as_op"]


def test_an_argument_that_only_rare_values_change_is_declared_as_changed(exported):
    task = task_in(CASES / "clamp")
    export = exported(task, task.start)
    assert "mutates=('x',)" in path_of(export.model_dump(), "module").read_text()


def test_host_code_that_cannot_be_traced_is_called_whole(exported):
    task = task_in(CASES / "axpy")
    task.files["task.py"] = task.files["task.py"].replace('{"n": 5}, ', "")
    winner = task.start.replace("    half, n =", "    assert x.data_ptr() % 2 == 0\n    half, n =")
    export = exported(task, winner)
    assert {"opcheck", "compiles"} <= passed(export.model_dump())
    assert export.codes[0] == "custom_op"


def test_a_winner_with_descriptors_is_called_whole_and_keeps_no_output_alive(exported):
    task = task_in(CASES / "descriptors")
    export = exported(task, task.start)
    assert {"opcheck", "compiles"} <= passed(export.model_dump())
    assert export.codes[0] == "custom_op"
    assert "descriptor" in export.notes[0]
    if not has_gpu():
        output = python("-m", "tests.export.through_wrap_triton", export.folder)
        assert json.loads(output) == [[0]]


@pytest.mark.gpu
def test_on_a_card_as_a_user_calls_it(axpy, library):
    modules = (path_of(export, "module") for export in (axpy, library))
    assert "all as expected" in python(Path(__file__).with_name("as_a_user.py"), *modules, "cuda")


@pytest.mark.gpu
def test_on_a_card_the_test_files_pass(axpy, library):
    checks = "opcheck or compiles or cuda_graph or gradients or values"
    output = python("-m", "pytest", "-q", "-k", checks, axpy["folder"], library["folder"], cwd="/")
    assert "skipped" not in output


@pytest.mark.gpu
def test_on_a_card_a_built_in_task_trains_in_a_compiled_model(exported):
    task = task_in(ROOT / "tasks" / "softmax")
    export = exported(task, task.start)
    assert "cuda_graph" in passed(export.model_dump())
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
    python("-W", "error:softmax_op was not verified", "-c", script, cwd=export.folder)
    assert "x (" in python("-m", "pytest", "-qs", "-k", "speed", cwd=export.folder)
