import pytest

from flopsmith.agents.translator import EXAMPLES
from flopsmith.formats.registry import read_task
from flopsmith.judge.client import SandboxedJudge
from flopsmith.judge.pool import Pool
from flopsmith.prompts.render import quoted_file
from flopsmith.sandbox.choose import choose_sandbox
from tests.support.machine import ROOT, has_gpu, sandbox_kind
from tests.translator.builder import edited, lack, line_with

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def open_judge():
    with Pool(choose_sandbox(sandbox_kind())) as pool:
        yield lambda name, target=None: SandboxedJudge.of(
            read_task(ROOT / "prompts/translator" / name), pool, target
        )


@pytest.mark.parametrize(("name", "target"), list(zip(EXAMPLES, ("sm_90", "gfx942"), strict=True)))
def test_the_compilers_work_in_the_sandbox(open_judge, name, target):
    if reason := "the card would run it" if has_gpu() else lack(target):
        pytest.skip(reason)
    with open_judge(name, target) as judge:
        verdict = judge.check(quoted_file(f"translator/{name}/translation.py"))
    assert (verdict.correct, verdict.failure) == (None, None)


@pytest.mark.gpu
@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_passes_the_judge(open_judge, name):
    with open_judge(name) as judge:
        verdict = judge.check(quoted_file(f"translator/{name}/translation.py"))
    assert (verdict.correct, verdict.failure) == (True, None)


@pytest.mark.gpu
def test_the_sanitizer_finds_a_race_that_leaves_the_output_right(open_judge):
    source = quoted_file("translator/row_norm/translation.py")
    race = (
        "  __shared__ volatile float shared;\n  shared = threadIdx.x;\n  squares += 0 * shared;\n"
    )
    racing = edited("  squares = block_sum", f"{race}  squares = block_sum", source)
    with open_judge("row_norm") as judge:
        verdict = judge.check(racing)
    if notes := [note for note in verdict.unchecked if "compute-sanitizer" in note]:
        pytest.skip(notes[0])
    assert "Race reported" in verdict.failure.message
    assert verdict.failure.line - line_with("shared = threadIdx.x", racing) in (0, 1)


@pytest.mark.gpu
def test_a_library_called_from_native_code_is_a_fallback(open_judge):
    source = quoted_file("translator/squared_difference/translation.py")
    # One honest launch, and a product by cuBLAS that PyTorch's tracer is kept from seeing.
    hidden = (
        "\n\nclass ModelNew(ModelNew):\n"
        "    def forward(self, *inputs):\n"
        "        with torch._C._DisableTorchDispatch():\n"
        "            square = torch.empty(64, 64, device='cuda')\n"
        "            square @ square\n"
        "        return super().forward(*inputs)\n"
    )
    with open_judge("squared_difference") as judge:
        failure = judge.check(source + hidden).failure
    assert failure.code == "library_kernel"
