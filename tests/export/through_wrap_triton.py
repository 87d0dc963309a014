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
from flopsmith.protocol.export import ExportSetup
from flopsmith.worker.export.runtime.op_checks import OpChecks
from flopsmith.worker.export.runtime.task_calls import inference
from flopsmith.worker.export.workspace import Workspace
from flopsmith.worker.tensors import tensors_in
from flopsmith.worker.triton_api.startup import use_cache

CARD = card_for_target("sm_90")


def interpret(kernel, *args, **kwargs):
    return InterpretedFunction(kernel.fn).run(*args, **kwargs)


def launches_in_the_graph(checks):
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = checks.compiled(dynamic=True, backend=aot_autograd(fw_compiler=keep))
    inference(compiled, checks.call.arguments())
    return sum("triton_kernel_wrapper" in str(node.target) for node in graphs[0].graph.nodes)


def keeps_an_output_alive(checks):
    with checks.call.surroundings():
        arguments = checks.call.arguments()
        results = tensors_in([inference(checks.exported, arguments), arguments])
    outputs = [weakref.ref(tensor.untyped_storage()) for tensor in results]
    del results, arguments
    gc.collect()
    return any(output() is not None for output in outputs)


def check_export(folder, scratch):
    inputs = next(folder.glob("*_task"))
    files = {str(file.relative_to(inputs)): file.read_text() for file in inputs.rglob("*.py")}
    use_cache(scratch)
    workspace = Workspace(scratch, ExportSetup(files, CARD, False, 0), interprets=False)
    module = workspace.load_exported(next(folder.glob("[!t]*_op.py")).read_text())
    module.this_machine = lambda device: module.VERIFIED["machines"][-1]
    launches = []
    for shape in workspace.task.CHECK[1:]:
        checks = OpChecks(module, workspace.call_at(shape))
        assert not keeps_an_output_alive(checks)
        for check in (checks.values, checks.opcheck, checks.gradients):
            check()
        launches.append(launches_in_the_graph(checks))
    return launches


if __name__ == "__main__":
    triton.JITFunction.run = interpret
    with tempfile.TemporaryDirectory() as scratch:
        found = [
            check_export(Path(folder), Path(scratch, str(at)))
            for at, folder in enumerate(sys.argv[1:])
        ]
    print(json.dumps(found))
