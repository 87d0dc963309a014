"""The template's promises, with the files imported as a user would import them."""

import os

import pytest

from flopsmith.agents.translator import EXAMPLES
from flopsmith.prompts.render import quoted_file
from flopsmith.worker.modules import import_file
from flopsmith.worker.native.compilers import cuda_homes, search_path
from tests.support.machine import ROOT
from tests.translator.builder import TEMPLATE, edited

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("builds")

    def load(name, source):
        (folder / f"{name}.py").write_text(source)
        return import_file(folder / f"{name}.py")

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_EXTENSIONS_DIR", str(folder))
        patch.setenv("PATH", search_path())
        toolkits = [home for home in cuda_homes() if (home / "nvvm").exists()]
        if toolkits and "CUDA_HOME" not in os.environ:
            patch.setenv("CUDA_HOME", str(toolkits[0]))
        yield load


@pytest.fixture(scope="module", params=["template", *EXAMPLES])
def pair(request, load):
    """A model, and its reference. Both take two tensors, of which some use only the first."""
    name = request.param
    if name == "template":
        model, reference = load(name, TEMPLATE).ModelNew(factor=3), lambda x: x * 3
    else:
        model = load(name, quoted_file(f"translator/{name}/translation.py")).ModelNew()
        reference = import_file(ROOT / "prompts/translator" / name / "task.py").reference
    count = reference.__code__.co_argcount
    return lambda *both: model(*both[:count]), lambda *both: reference(*both[:count])


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x: x, id="whole"),
        pytest.param(lambda x: x.t(), id="transposed"),
        pytest.param(lambda x: x[:, ::3], id="strided"),
        pytest.param(lambda x: x.flatten()[1:4097].view(4, 1024), id="misaligned"),
        pytest.param(lambda x: x[:0], id="no rows"),
        pytest.param(lambda x: x[:, :0], id="no columns"),
    ],
)
def test_dtypes_and_layouts(torch, pair, dtype, view):
    model, reference = pair
    inputs = [view(x) for x in torch.randn(2, 37, 4104, device="cuda").to(getattr(torch, dtype))]
    torch.testing.assert_close(model(*inputs), reference(*inputs))


def test_more_elements_than_32_bits_count(torch, pair):
    model, reference = pair
    a = torch.zeros(2**17 + 1, 2**14, dtype=torch.float16, device="cuda")
    b = torch.zeros_like(a)
    a[-1].normal_()
    torch.testing.assert_close(model(a, b)[-1:], reference(a[-1:], b[-1:]))


def test_work_waits_its_turn_on_the_current_stream(torch, pair):
    model, reference = pair
    inputs = torch.zeros(2, 64, 512, device="cuda")
    model(*inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        result = model(*inputs.normal_())
    torch.cuda.synchronize()
    torch.testing.assert_close(result, reference(*inputs))


def test_a_captured_graph_replays_on_new_inputs(torch, pair):
    model, reference = pair
    inputs, graph = torch.randn(2, 64, 512, device="cuda"), torch.cuda.CUDAGraph()
    model(*inputs)
    with torch.cuda.graph(graph):
        result = model(*inputs)
    inputs.normal_()
    graph.replay()
    torch.testing.assert_close(result, reference(*inputs))


def test_a_launch_error_and_a_host_tensor_are_reported(torch, load):
    model = load("too_wide", edited(", 256, 0, stream", ", 2048, 0, stream")).ModelNew()
    with pytest.raises(RuntimeError, match="launch_scale: launch failed: invalid"):
        model(torch.ones(8, device="cuda"))
    with pytest.raises(ValueError, match="on one GPU"):
        model(torch.ones(8))
