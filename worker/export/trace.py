"""With no GPU: follows each op through `wrap_triton` as the compiler would, on fake tensors."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch._functorch.aot_autograd import aot_function
from torch._subclasses.fake_tensor import FakeTensorMode

from flopsmith.protocol.codec import Message
from flopsmith.worker.export.stage import Stage
from flopsmith.worker.export.verify import finding


class _Traced(Exception):
    """The graph is complete. Running it would take a GPU."""


def trace(stage: Stage, source: str) -> list[Message]:
    module = stage.load_exported(source)
    operators = [each for function in module.FUNCTIONS.values() for each in function.operators]
    return [finding("trace", partial(_trace, module, each)) for each in operators]


def _trace(module: Any, operator: Any) -> None:
    def stop(gm: Any, example_inputs: Any) -> None:
        raise _Traced

    def fake(value: Any) -> Any:
        if not isinstance(value, module.TensorSpec):
            return value
        return torch.empty_strided(value.shape, value.strides, dtype=value.dtype)

    arguments = operator.calls[0]["arguments"]
    with FakeTensorMode(allow_non_fake_inputs=True), suppress(_Traced):
        inputs = module.op_inputs(arguments, arguments)
        aot_function(lambda *each: operator.winner_op(*each), stop)(*map(fake, inputs))
