"""What the optimizer's prompt says of fp8 on AMD, against the compiler."""

import pytest
import torch

from flopsmith.profiler.techniques import Platform
from flopsmith.prompts.render import render
from tests.support.dry_runs import dry_run_of, setup_of, tensor


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "native", "converted"),
    [("gfx942", "float8_e4m3fnuz", "float8_e4m3fn"), ("gfx950", "float8_e4m3fn", None)],
)
def test_the_prompt_names_the_form_that_the_matrix_units_take(target, native, converted):
    def compiled(dtype):
        square = tensor(1024, 1024, dtype=getattr(torch, dtype))
        return dry_run_of("products.plain_dot", square, square, target=target)

    assert "f16" not in compiled(native).launches[0].matrix_instruction
    assert not converted or "f16" in compiled(converted).launches[0].matrix_instruction
    setup = setup_of(compiled(native), target).model_copy(update={"triton_version": "3.8"})
    assert "fp8" not in render("optimizer/amd", setup=setup, platform=Platform.of(setup))
    setup.signature = "run(float8_e4m3fn[8, 8])"
    assert f"`torch.{native}`" in render("optimizer/amd", setup=setup, platform=Platform.of(setup))
