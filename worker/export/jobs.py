"""An export's jobs, as a runner does them. A runner does one, and is then ended."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, assert_never

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from flopsmith.protocol import export as jobs
from flopsmith.protocol.channel import Answer
from flopsmith.protocol.export import CheckResult
from flopsmith.protocol.failures import Refused
from flopsmith.worker.export.autograd import describe_gradients
from flopsmith.worker.export.observing import find_stores
from flopsmith.worker.export.op_schemas import describe_ops
from flopsmith.worker.export.patch_checks import check_patch, run_check
from flopsmith.worker.export.runtime.op_checks import OpChecks, calls_in_range, check_range
from flopsmith.worker.export.workspace import Workspace
from flopsmith.worker.modules import summary
from flopsmith.worker.runner.kernel import is_ours

_AT_SAMPLES: tuple[jobs.CheckName, ...] = (
    "opcheck",
    "compiles",
    "gradients",
    "fast_path",
    "fallback",
)


def answer(job: jobs.ExportRequest) -> Answer:
    """Raises `Refused` if the task or the code that is exported fails."""
    try:
        with torch.enable_grad():
            return _answer(job)
    except BaseException as error:
        if is_ours(error, Path.cwd()):
            raise
        raise Refused("runtime", summary(error)[:600]) from error


def _answer(job: jobs.ExportRequest) -> Answer:
    # Finding stores only compiles, which needs no GPU even where there is one.
    setup = replace(job.setup, on_gpu=False) if isinstance(job, jobs.FindStores) else job.setup
    interprets = not isinstance(job, jobs.FindStores | jobs.TraceModule)
    workspace = Workspace(Path.cwd(), setup, interprets)
    match job:
        case jobs.FindStores():
            return job.answer(find_stores(workspace, job.start))
        case jobs.DescribeOps():
            return job.answer(describe_ops(workspace, job))
        case jobs.DescribeGradients():
            return job.answer(describe_gradients(workspace, job))
        case jobs.CheckModule():
            return job.answer(_check_module(workspace, job))
        case jobs.TraceModule():
            return job.answer(_trace_module(workspace.load_exported(job.source)))
        case jobs.CheckPatch():
            return job.answer(check_patch(workspace, job))
    assert_never(job)


def _check_module(workspace: Workspace, job: jobs.CheckModule) -> list[CheckResult]:
    module = workspace.load_exported(job.source)
    results, sampled = [], []
    for shapes, index in job.shapes:
        checks = OpChecks(module, workspace.call_at(getattr(workspace.task, shapes)[index]))
        results.append(run_check("values", checks.values))
        if results[-1].problem:
            return results
        if (shapes, index) in job.samples:
            sampled.append(checks)
            results += [run_check(name, getattr(checks, name)) for name in _AT_SAMPLES]
        elif checks.call.wrt:
            results.append(run_check("gradients", checks.gradients))
        if (shapes, index) in job.trained:
            results.append(run_check("training", checks.training))
    for shape in (workspace.task.RANGES[index] for index in job.ranges):
        if calls := calls_in_range(shape, workspace.call_at):
            results.append(run_check("range", partial(check_range, module, calls)))
    if workspace.on_gpu:
        # Last, because a capture that fails leaves the stream and the random generator unusable.
        results += [run_check("cuda_graph", checks.cuda_graph) for checks in sampled]
    return results


class _Traced(Exception):
    """The graph is complete. Running it would take a GPU."""


def _trace_module(module: Any) -> list[CheckResult]:
    from torch._functorch.aot_autograd import aot_function  # It imports Inductor, which is slow.

    def stop(gm: Any, example_inputs: Any) -> None:
        raise _Traced

    def fake(value: Any) -> Any:
        if not isinstance(value, module.RecordedTensor):
            return value
        return torch.empty_strided(value.shape, value.strides, dtype=value.dtype)

    def trace(op: Any) -> None:
        _, recorded = op.calls[0]
        with FakeTensorMode(allow_non_fake_inputs=True), suppress(_Traced):
            aot_function(lambda *inputs: op.winner_op(*inputs), stop)(*map(fake, recorded))

    ops = [op for function in module.FUNCTIONS.values() for op in function.ops]
    return [run_check("trace", partial(trace, op)) for op in ops]
