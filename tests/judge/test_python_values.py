"""What a call returns beside its tensors is compared too."""

import numpy as np
import pytest
import torch

from flopsmith.protocol.failures import Refused
from flopsmith.worker.runtime.expected import as_tensors, expected_of_pytorch
from flopsmith.worker.tensors import floats_in, structure


@pytest.mark.parametrize(
    ("value", "other"),
    [
        (7, 8),
        (1, True),
        (True, False),
        ("mean", "sum"),
        (None, 0),
        (torch.Size([2, 3]), (3, 2)),
        (torch.float16, torch.bfloat16),
        ({"count": np.int64(4)}, {"count": np.int64(5)}),
    ],
)
def test_all_but_floats_must_be_equal(value, other):
    assert structure((torch.ones(1), value)) != structure((torch.ones(1), other))


@pytest.mark.parametrize(
    ("dtype", "number", "passes", "fails"),
    [
        (torch.float32, lambda x: 4 / 127, 1e-7, 1e-5),
        (torch.bfloat16, lambda x: 4 / 127, 1e-7, 1e-5),
        (torch.bfloat16, lambda x: x.sum().item(), 4e-3, 5e-2),
        (torch.float32, lambda x: x.max().item(), 1e-7, 1e-5),
        (torch.float64, lambda x: x.sum().item(), 1e-16, 1e-9),
        (torch.float32, lambda x: np.float32(x.max()), 1e-7, 1e-5),
    ],
)
def test_a_float_has_the_tolerance_of_the_dtype_that_made_it(dtype, number, passes, fails):
    x = torch.linspace(0, 1.7, 99).to(dtype)
    expected = expected_of_pytorch(lambda x: (x + 1, {"n": number(x)}), (x,), None, tf32=False)

    def results(error):
        return [x + 1, *as_tensors(floats_in(float(number(x)) * (1 + error)))]

    expected.judge(results(passes))
    with pytest.raises(Refused) as refused:
        expected.judge(results(fails))
    assert refused.value.code == "mismatch"
