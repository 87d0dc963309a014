"""Runs an export's checks with `triton_op` and `wrap_triton` at work, as on a GPU.

Only the last step is replaced: a kernel that would start on the card is interpreted instead.
Run as `python -m tests.export.through_wrap_triton FOLDER...`.
"""

import gc
import json
import sys
import tempfile
import weakref
from pathlib import Path

import triton
from torch._dynamo.backends.common import aot_autograd
from triton.runtime.interpreter import InterpretedFunction

from flopsmith.profiler.cards import card_for_target
from flopsmith.protocol.codec import encode
from flopsmith.worker.export.carried.cases import inference
from flopsmith.worker.export.carried.checks import Checks
from flopsmith.worker.export.stage import Stage
from flopsmith.worker.tensors import tensors_in

CARD = encode(card_for_target("sm_90"))


def interpret(kernel, *args, **kwargs):
    return InterpretedFunction(kernel.fn).run(*args, **kwargs)


def launches_in_the_graph(checks):
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = checks.compiled(dynamic=True, backend=aot_autograd(fw_compiler=keep))
    inference(compiled, checks.case.arguments())
    return sum("triton_kernel_wrapper" in str(node.target) for node in graphs[0].graph.nodes)


def keeps_an_output_alive(checks):
    with checks._surroundings():
        arguments = checks.case.arguments()
        results = tensors_in([inference(checks.exported, arguments), arguments])
    outputs = [weakref.ref(each.untyped_storage()) for each in results]
    del results, arguments
    gc.collect()
    return any(each() is not None for each in outputs)


def examine(folder, scratch):
    inputs = next(folder.glob("*_task"))
    files = {str(each.relative_to(inputs)): each.read_text() for each in inputs.rglob("*.py")}
    stage = Stage(scratch, interprets=False, files=files, absent_card=CARD)
    module = stage.load_exported(next(folder.glob("[!t]*_op.py")).read_text())
    module.this_machine = lambda device: module.VERIFIED["machines"][-1]
    launches = []
    for shape in stage.task.CHECK[1:]:
        checks = Checks(module, stage.task, shape, "cpu", stage.surroundings)
        assert not keeps_an_output_alive(checks)
        for check in (checks.values, checks.opcheck, checks.gradients):
            check()
        launches.append(launches_in_the_graph(checks))
    return launches


if __name__ == "__main__":
    triton.JITFunction.run = interpret
    with tempfile.TemporaryDirectory() as scratch:
        found = [examine(Path(e), Path(scratch, str(at))) for at, e in enumerate(sys.argv[1:])]
    print(json.dumps(found))
