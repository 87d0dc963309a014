"""An interpreted example may stray out of its tensors, and must not crash the recording."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from flopsmith.worker.triton_api.interpreter import mask_stray_accesses

WANTED = np.array([True, False, True])


@pytest.mark.parametrize("mask", [TensorHandle(WANTED, tl.int1), WANTED], ids=["plain", "block"])
def test_a_mask_is_narrowed_to_the_tensors(monkeypatch, mask):
    monkeypatch.setattr(GridExecutor, "_init_args_hst", lambda self, *given: given)
    for method in ("create_masked_load", "create_masked_store", "create_atomic_rmw"):
        monkeypatch.setattr(InterpreterBuilder, method, lambda self, *args: args)
    mask_stray_accesses()
    tensor = torch.zeros(2)
    GridExecutor._init_args_hst(None, [tensor], {})
    pointers = SimpleNamespace(data=tensor.data_ptr() + 4 * np.arange(3))
    _, narrowed = InterpreterBuilder.create_masked_load(None, pointers, mask)
    assert narrowed.data.tolist() == [True, False, False]
