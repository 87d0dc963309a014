"""A compiler's output, traced back to the Python file whose strings it compiled."""

import pytest

from flopsmith.worker.native.diagnostics import ORIGIN, refusal

CUDA = "__global__ void k(float* y) {\n  y[0] = flot(1);\n}"


@pytest.mark.parametrize(
    "error",
    [
        '{file}(3): error: identifier "flot" is undefined',
        "{file}:3:10: error: use of undeclared identifier 'flot'",
        "In file included from {file}:3:\n/usr/include/absent.h:90:1: error: flot is ambiguous",
    ],
    ids=["nvcc", "clang", "in a header"],
)
def test_an_error_gets_the_line_of_the_python_file(tmp_path, error):
    build = tmp_path / "native/0"
    build.mkdir(parents=True)
    (build / "cuda.cu").write_text(f"#include <cuda.h>\n{CUDA}")
    (build / ORIGIN).write_text(f'import torch\n\nSOURCE = """\\\n{CUDA}\n"""')
    output = f"[1/3] nvcc -c cuda.cu\n{error.format(file=build / 'cuda.cu')}\nninja: build stopped"
    refused = refusal(output, build)
    assert (refused.code, refused.line) == ("compile", 5)
    assert refused.message.endswith("\n    y[0] = flot(1);")
    assert "ninja" not in refused.message
