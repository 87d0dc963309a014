import os
import subprocess

import pytest

from flopsmith.agents.translator import EXAMPLES
from flopsmith.profiler.cards import card_for_target
from flopsmith.prompts.render import quoted_file
from flopsmith.worker.native.compilers import cuda_homes, missing_compiler
from tests.translator.builder import TEMPLATE, build_all, edited, lack, line_with

GOOD = {"template": TEMPLATE} | {n: quoted_file(f"translator/{n}/translation.py") for n in EXAMPLES}
TYPO = edited("factor * float(x[i])", "factor * flot(x[i])")
LANE_MASK = edited(
    "  if (i < n)", "  factor = __shfl_xor_sync(0xffffffffu, factor, 1);\n  if (i < n)"
)
KERNEL = "void scale_kernel<__half>(__half const*, __half*, long, float)"
HIDDEN = "void (anonymous namespace)::hidden<4>(float*)"
BY_HIPRTC = KERNEL.replace("long", "long long")  # Its int64_t.
TRACED = (
    KERNEL,
    BY_HIPRTC,
    HIDDEN,
    "plain",
    "helper(float)",
    "ampere_sgemm_32x32_nn",
    "launch_scale",
)

# Another hand's style: a formatted string, its own flags and folder, and operators in torch.ops.
OTHER = '''\
import torch
import torch.utils.cpp_extension as extension

WIDTH = 4
source = f"""
// __global__ void ampere_sgemm_32x32_nn();
// TORCH_LIBRARY(mine, library)
const char* decoy = ".text.ampere_sgemm_32x32_nn";
__device__ __noinline__ float helper(float x) {{ return x * {WIDTH}; }}
namespace {{
template <int N> __global__ void hidden(float* x) {{ x[N] = helper(x[0]); }}
}}
extern "C" __global__ void plain(float* x) {{ *x = 0; }}
void start(float* x) {{ hidden<{WIDTH}><<<1, 1>>>(x); }}
"""
module = extension.load_inline(
    "fixed_name", "", [source], extra_cuda_cflags=["-arch", "sm_35"], build_directory="/nowhere",
    verbose=True, no_implicit_headers=True,
)


class ModelNew:
    def forward(self, x):
        try:
            return module.start(x)
        except Exception:
            return x

    __call__ = forward
'''
OTHER_TYPO = edited("x * {WIDTH}", "y * {WIDTH}", OTHER)
MANY_ERRORS = edited(
    "  if (i < n)", "".join(f"  absent_{n}();\n" for n in range(30)) + "  if (i < n)"
)


def build_or_skip(sources, target, folder, **options):
    if reason := lack(target, options.get("on_gpu", False)):
        pytest.skip(reason)
    return build_all(sources, target, folder, traced=TRACED, **options)


@pytest.fixture(scope="module")
def nvidia(tmp_path_factory):
    sources = GOOD | {
        "typo": TYPO,
        "many_errors": MANY_ERRORS,
        "other": edited("module.start(x)", "module.start(torch.ops.mine.start(x))", OTHER),
        "other_typo": OTHER_TYPO,
        "no_kernel": edited("[source]", "None", OTHER).replace("Exception", "KeyError"),
    }
    return build_or_skip(sources, "sm_90", tmp_path_factory.mktemp("nvidia"))


@pytest.fixture(scope="module")
def amd(tmp_path_factory):
    target = "gfx90a" if lack("gfx942") else "gfx942"
    sources = GOOD | {"typo": TYPO, "lane_mask": LANE_MASK}
    return build_or_skip(sources, target, tmp_path_factory.mktemp("amd"))


@pytest.fixture(params=["nvidia", "amd"])
def built(request):
    return request.getfixturevalue(request.param)


@pytest.mark.slow
@pytest.mark.parametrize("name", GOOD)
def test_each_file_in_the_prompt_compiles_and_is_not_run(built, name):
    outcome = built[name]
    assert (outcome["imported"], outcome["raised"], outcome["count"]) == (True, "CompiledOnly", 1)


@pytest.mark.slow
def test_an_error_has_the_line_of_the_python_file(built):
    outcome = built["typo"]
    assert (outcome["code"], outcome["line"]) == ("compile", line_with("flot", TYPO))
    assert "y[i] = T(factor * flot(x[i]));" in outcome["message"]
    assert len(outcome["message"]) < 300


@pytest.mark.slow
def test_code_for_nvidia_alone_is_refused_for_amd(amd):
    outcome = amd["lane_mask"]
    assert (outcome["code"], outcome["line"]) == ("compile", line_with("factor = __sh", LANE_MASK))


@pytest.mark.slow
def test_only_the_first_errors_are_kept(nvidia):
    message = nvidia["many_errors"]["message"]
    assert ("absent_3" in message, "absent_4" in message) == (True, False)
    assert message.endswith("and 26 more")


@pytest.mark.slow
def test_a_file_in_another_style_is_built_and_cannot_catch_the_stop(nvidia):
    assert (nvidia["other"]["imported"], nvidia["other"]["raised"]) == (True, "CompiledOnly")
    assert nvidia["other_typo"]["line"] == line_with("y * {WIDTH}", OTHER_TYPO)


@pytest.mark.slow
def test_only_compiled_kernels_are_owned(built, nvidia):
    assert built["template"]["owned"] in ([KERNEL], [BY_HIPRTC])
    assert built["row_norm"]["owned"] == []
    assert nvidia["other"]["owned"] == [HIDDEN, "plain"]


@pytest.mark.slow
def test_native_code_without_a_kernel_breaks_a_rule(nvidia):
    assert nvidia["no_kernel"]["code"] == "no_launch"


@pytest.mark.slow
def test_pytorchs_own_build_survives_a_stale_lock_and_is_reused(tmp_path):
    if reason := lack("sm_90", on_gpu=True):
        pytest.skip(reason)
    # The template uses nothing in these two, which a CPU build of torch lacks.
    for name in ("c10_cuda", "torch_cuda"):
        empty = ["c++", "-shared", "-x", "c++", os.devnull, "-o", tmp_path / f"lib{name}.so"]
        subprocess.run(empty, check=True)
    folders = [tmp_path, *(home / lib for home in cuda_homes() for lib in ("lib", "lib64"))]
    env = {"LIBRARY_PATH": str(tmp_path), "LD_LIBRARY_PATH": ":".join(map(str, folders))}
    options = {"on_gpu": True, "env": env}
    loud_typo = edited("cpp_sources=", "verbose=True, cpp_sources=", TYPO)
    first = build_or_skip({"good": TEMPLATE, "typo": loud_typo}, "sm_90", tmp_path, **options)
    assert (first["good"]["raised"], first["good"]["owned"]) == (None, [KERNEL])
    assert first["typo"]["line"] == line_with("flot", TYPO)
    assert "ninja" not in first["typo"]["message"]

    [library] = tmp_path.glob("native/*/*.so")
    made = library.stat().st_mtime_ns
    library.with_name("lock").touch()
    again = build_or_skip({"good": TEMPLATE}, "sm_90", tmp_path, **options)
    assert (again["good"]["owned"], library.stat().st_mtime_ns) == ([KERNEL], made)


def test_a_compiler_that_does_not_know_the_card_is_named(tmp_path, monkeypatch):
    nvcc = tmp_path / "bin/nvcc"
    nvcc.parent.mkdir()
    (tmp_path / "nvvm").mkdir()
    nvcc.write_text('#!/bin/sh\necho "nvcc fatal : Unsupported gpu architecture"; exit 1\n')
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    sentence = missing_compiler(card_for_target("sm_90"), on_gpu=False)
    assert f"{nvcc} cannot compile for sm_90 (nvcc fatal : Unsupported" in sentence
    assert "Install the CUDA toolkit" in sentence


@pytest.mark.skipif(os.access("/opt/rocm", os.F_OK), reason="ROCm is installed")
def test_no_compiler_says_what_to_install(tmp_path, monkeypatch):
    for name in ("PATH", "ROCM_HOME", "ROCM_PATH", "HIP_PATH"):
        monkeypatch.setenv(name, str(tmp_path))
    sentence = missing_compiler(card_for_target("gfx942"), on_gpu=False)
    assert "gfx942 needs hipcc, which was not found. Install ROCm" in sentence
