"""Problems under the real judge, and their exports."""

import json
import struct
import subprocess
import sys
from types import SimpleNamespace

import pytest

import flopsmith
from flopsmith.formats.problem import with_entry_point
from tests.formats.judges import judge_of, note
from tests.problems import samples
from tests.problems.samples import REFERENCE, SOLUTION, SUBMISSION, gpu_mode, sol, tensor, workload
from tests.support.machine import has_gpu, sandbox_kind

pytestmark = pytest.mark.slow

ALLOCATES = SUBMISSION.replace("launch(x, y, out)\n", "launch(x, y, torch.empty_like(x))\n")


def settings_of(judge):
    source = judge.task.files["task.py"]
    exec(source[source.index("BENCH =") : source.index("\ndef ")], names := {})
    return names


@pytest.mark.parametrize("writes", [True, False])
def test_a_kernel_may_fill_the_output_buffer_or_allocate_whatever_the_reference_does(
    tmp_path, writes
):
    reference = REFERENCE if writes else REFERENCE.replace("out[...] =", "out =")
    with judge_of(gpu_mode(tmp_path, reference)) as judge:
        assert judge.setup.signature.startswith("custom_kernel(data=(x: float32[1048576], y:")
        assert judge.setup.workloads[0].work.input_bytes == 2 * 4 * 2**20
        verdict = judge.check(ALLOCATES if writes else SUBMISSION)
        assert (verdict.correct, verdict.warnings, verdict.coverage) == (True, [], [])
        assert [at.shape for at in verdict.speed.workloads] == [{"size": 2**20}, {"size": 2**24}]
        for right, wrong in [("2 * x + y", "2 * x + tl.abs(y)"), ("2 * x", "tl.load(OUT) + 2 * x")]:
            assert judge.check(SUBMISSION.replace(right, wrong)).failure.kind == "mismatch"


def test_a_zeroed_tensor_that_the_reference_adds_to_is_no_buffer(tmp_path):
    reference = REFERENCE.replace("y, torch.empty", "y, torch.zeros").replace("...] =", "...] +=")
    with judge_of(gpu_mode(tmp_path, reference)) as judge:
        assert (settings_of(judge)["BUFFERS"], settings_of(judge)["DOMAIN"]) == (
            [],
            {"out": "fixed"},
        )


@pytest.mark.parametrize(
    ("inputs", "fixed"),
    [
        ("x, (y > 1).float(), x * 1", ["y"]),
        ("x.cumsum(0), torch.randint(2, (size,)).float(), y", ["x", "y"]),
    ],
)
def test_inputs_with_a_structure_are_not_altered(tmp_path, inputs, fixed):
    reference = REFERENCE.replace('x, y, torch.empty(size, device="cuda")', inputs)
    with judge_of(gpu_mode(tmp_path, reference.replace("out[...] =", "out = out +"))) as judge:
        assert list(settings_of(judge)["DOMAIN"]) == fixed


def test_a_kernel_may_read_a_second_layout_that_the_reference_ignores(tmp_path):
    reference = REFERENCE.replace('torch.empty(size, device="cuda")\n', "x.clone()\n")
    with judge_of(gpu_mode(tmp_path, reference.replace("out[...] =", "out ="))) as judge:
        assert judge.check(ALLOCATES.replace("x, y, out = data", "_, y, x = data")).correct
        assert "drawn anew" in note(judge, "dropped_shape")


def with_check(test):
    check = f"def check_implementation(data, output):\n    return '' if {test} else 'not so'\n"
    return REFERENCE.partition("check_implementation")[0] + check


def test_a_check_of_properties_must_pass_too(tmp_path):
    reference = with_check("torch.equal(output, 2 * data[0] + data[1])")
    with judge_of(gpu_mode(tmp_path, reference)) as judge:
        assert judge.check(SUBMISSION).correct
        failure = judge.check(SUBMISSION.replace("2 * x + y", "x + (x + y)")).failure
        assert failure.message.startswith("it fails the problem's own check: not so. At size=")


def test_a_tolerance_that_was_set_for_a_gpu_decides_only_there(tmp_path):
    with judge_of(gpu_mode(tmp_path, REFERENCE.replace("1e-4", "0"))) as judge:
        verdict = judge.check(SUBMISSION.replace("2 * x + y", "x + (x + y)"))
    assert (verdict.correct, "not_accepted" in verdict.codes) == (not has_gpu(), not has_gpu())


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        (with_check("torch.equal(output.abs(), (2 * data[0] + data[1]).abs())"), "many right"),
        (REFERENCE.replace('y, torch.empty(size, device="cuda")', "y, range(3)"), "a range cannot"),
        (f"import not_installed\n{REFERENCE}", "axpy needs the package 'not_installed'"),
        (REFERENCE.replace("2 * x", "2 * z"), "name 'z' is not defined"),
    ],
    ids=["ambiguous", "object", "package", "broken"],
)
def test_what_cannot_be_judged_is_refused_with_its_cause(tmp_path, reference, cause):
    with pytest.raises(flopsmith.UsageError, match=cause):
        judge_of(gpu_mode(tmp_path, reference)).close()


def test_training_mode_is_refused(toy, real_judges, tmp_path):
    flags = ["--task", sol(tmp_path), "--mode", "training", "--sandbox", sandbox_kind(), "--json"]
    assert "no training mode" in toy.flopsmith("check", *flags, judges=real_judges).json["error"]


@pytest.mark.skipif(has_gpu(), reason="a GPU takes the problem's own sizes")
def test_smaller_checks_keep_what_the_tests_share_and_large_reads_are_not_timed(tmp_path):
    index = samples.INDEX.replace("48,", "786432,").replace("400,", "12288,")
    reference = REFERENCE.replace("    return x,", "    float(x[0])\n    return x,")
    with judge_of(gpu_mode(tmp_path, reference, index.replace("16777216", str(2**34)))) as judge:
        sizes = [shape["size"] for shape in settings_of(judge)["CHECK"]]
        assert (sizes[0], sizes[1] < 2**16, sizes[1] % 4096) == (12288, True, 0)
        assert judge.setup.bench == [{"size": 2**20}]
        assert note(judge, "smaller_bench").startswith("1 of the problem's 2 benchmarks")


def test_the_largest_benchmarks_give_way_on_a_small_gpu(monkeypatch):
    from flopsmith.protocol.recording import Problem
    from flopsmith.worker.capture.probing import CallSize
    from flopsmith.worker.capture.problem_shapes import ProblemShapes

    monkeypatch.setattr("torch.cuda.mem_get_info", lambda: (0, 100))
    own = [{"n": n} for n in (60, 10, 40, 20)]
    probe = SimpleNamespace(size=lambda shape: CallSize(0, 0, shape["n"]))
    shapes = ProblemShapes(Problem("", "", own, own), None, probe, "cuda")
    assert shapes.benchmarks() == own[1:]
    assert "such as n=60, are not timed" in shapes.notes[0].text


def test_nvfp4_products_run_with_no_gpu():
    import torch

    from flopsmith.worker.no_gpu import Redirect

    torch.manual_seed(0)
    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])

    def operand(rows):
        codes, scales = torch.randint(16, (rows, 128)), torch.randint(4, (rows, 8)).float()
        row, group = torch.meshgrid(torch.arange(rows), torch.arange(8), indexing="ij")
        tile = row // 128 * 2 + group // 4
        tiled = torch.zeros(-(-rows // 128) * 1024)
        tiled[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + group % 4] = scales
        packed = (codes[:, ::2] + 16 * codes[:, 1::2]).byte().view(torch.float4_e2m1fn_x2)
        return packed, tiled.to(torch.float8_e4m3fn), table[codes] * scales.repeat_interleave(16, 1)

    (a, a_scales, a_plain), (b, b_scales, b_plain) = operand(256), operand(80)
    with Redirect("cpu"):
        product = torch._scaled_mm(a, b.t(), a_scales, b_scales, out_dtype=torch.float32)
    assert torch.equal(product, a_plain @ b_plain.T)


def test_packed_floats_reach_the_function_as_they_were_made(tmp_path):
    inputs = {"x": tensor("rows", "cols", dtype="float4_e2m1fn_x2")}
    reference = (
        "import torch\ndef run(x):\n    assert x.dtype == torch.float4_e2m1fn_x2\n"
        "    return x.view(torch.uint8).float()"
    )
    folder = sol(tmp_path, [workload(8, inputs={})], inputs=inputs, reference=reference)
    with judge_of(folder) as judge:
        assert judge.setup.signature == "run(x: float4_e2m1fn_x2[8, 32])"


def test_a_variable_axis_is_checked_at_odd_sizes_and_a_shape_can_be_given(tmp_path):
    with judge_of(sol(tmp_path), rows=2**16) as judge:
        assert (
            judge.setup.signature == "run(x: float32[65536, 64], y: float32[65536, 64], gain: 2.0)"
        )
        assert judge.check(SOLUTION).correct
        even_rows = SOLUTION.replace("x.numel(), BLOCK", "x.numel() // 128 * 128, BLOCK")
        assert judge.check(even_rows).failure.kind == "mismatch"


def test_a_workloads_own_tolerance_is_applied(tmp_path):
    exact = workload(8, tolerance={"max_atol": 0, "max_rtol": 0})
    with judge_of(sol(tmp_path, [exact, workload(2**18)])) as judge:
        verdict = judge.check(SOLUTION.replace("2 * x + y", "x + (x + y)"))
    said = verdict.failure.message if has_gpu() else verdict.warnings[0]
    assert "of an output is within atol=0.0 and rtol=0.0" in said


def test_stored_and_custom_inputs_arrive_and_the_task_needs_their_files_no_more(tmp_path):
    header = json.dumps({"ids": {"dtype": "I32", "shape": [3], "data_offsets": [4, 16]}}).encode()
    blob = tmp_path / "ids.safetensors"
    blob.write_bytes(struct.pack("<Q", len(header)) + header + struct.pack("<4i", 9, 7, 0, 2))
    reference = (
        "import torch\ndef make(axes, device):\n"
        "    return {'x': torch.rand(axes['rows'], axes['cols'], device=device) + 5}\n"
        "def run(x, ids):\n    assert ids.tolist() == [7, 0, 2]\n    return x[ids] * 2"
    )
    source = {"type": "safetensors", "path": "data/ids.safetensors", "tensor_key": "ids"}
    folder = sol(
        tmp_path,
        [workload(8, inputs={"x": {"type": "custom"}, "ids": source})],
        inputs={"x": tensor("rows", "cols"), "ids": tensor("3", dtype="int32")},
        reference=reference,
        custom_inputs_entrypoint="make",
    )
    with judge_of(folder) as judge:
        blob.unlink()
        assert settings_of(judge)["DOMAIN"] == {"ids": "fixed"}
        assert judge.check(judge.task.start).correct


@pytest.fixture
def exported(toy, real_judges):
    def run_and_export(task, kernel):
        (path := toy.out.with_name("mine.py")).write_text(kernel)
        flags = ["--task", task, "--kernel", path, "--out", toy.out, "--sandbox", sandbox_kind()]
        only_mine = ["--model", "builtin", "--rounds", 0, "--no-tune", "--json"]
        result = toy.flopsmith("run", *flags, *only_mine, judges=real_judges).result
        assert (result["best"]["attempt"], result["starts_from_eager"]) == (1, True)
        assert result["notes"] == []
        assert (
            "Submission: out/export/" in toy.flopsmith("export", toy.out, judges=real_judges).stdout
        )
        export = json.loads(toy.read("export/export.json"))
        assert (export["improved"], export["patch"], export["module"]) == (True, None, None)
        return toy.out / "export" / export["submission"]

    return run_and_export


def test_the_submission_passes_the_problems_own_files(exported, tmp_path):
    submission = exported(folder := gpu_mode(tmp_path), SUBMISSION)
    assert (submission.name, submission.read_text()) == ("submission.py", SUBMISSION)
    script = (
        "import torch, reference, submission\n"
        "device = 'cuda' if torch.cuda.is_available() else 'cpu'\n"
        "data = [torch.randn(77, device=device) for _ in range(3)]\n"
        "print(reference.check_implementation(data, submission.custom_kernel(data).clone()))"
    )
    variables = {"PYTHONPATH": f"{submission.parent}:{folder}:{tmp_path}"}
    variables["TRITON_INTERPRET"] = str(int(not has_gpu()))
    assert subprocess.check_output([sys.executable, "-c", script], env=variables) == b"(True, '')\n"


def test_a_solution_names_its_definition_also_after_init(exported, toy, real_judges, tmp_path):
    toy.flopsmith(
        "init", "copy", "--task", sol(tmp_path), "--sandbox", sandbox_kind(), judges=real_judges
    )
    solution = json.loads(exported(tmp_path / "copy", SOLUTION).read_text())
    assert solution["definition"] == "org/axpy é"
    assert solution["sources"] == [{"path": "kernel.py", "content": SOLUTION}]
    wanted = {"languages": ["triton"], "entry_point": "kernel.py::run"}
    assert solution["spec"].items() >= (wanted | {"destination_passing_style": False}).items()


def test_a_winner_under_another_name_gets_the_leaderboards():
    exec(with_entry_point("def run(data):\n    return data + 1", "custom_kernel"), names := {})
    assert names["custom_kernel"](1) == 2
