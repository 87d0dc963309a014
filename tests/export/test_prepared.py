from pathlib import Path

import pytest

from tests.export.finished_runs import CASES, packages_in, python, task_in

GATED = CASES.parents[1] / "judge" / "tasks" / "gated"
USER = """
import torch, torch.nn.functional as F, gated_op
prepare, calls = gated_op.prepared_weights._prepare, []
gated_op.prepared_weights._prepare = lambda **weights: (calls.append(1), prepare(**weights))[1]
x, gate, up = torch.randn(5, 32), torch.randn(48, 32), torch.randn(48, 32)
compiled = torch.compile(gated_op.run, backend="aot_eager", fullgraph=True)
for run in (gated_op.run, compiled):
    run(x, gate, up)
    for _ in range(2):
        up.data.mul_(2)
        before = len(calls)
        for _ in range(3):
            want = F.relu(F.linear(x, gate)) * F.linear(x, up)
            torch.testing.assert_close(run(x, gate, up), want, rtol=1e-4, atol=1e-3)
        assert len(calls) == before + 1
assert gated_op.call_counts() == {"winner": 14, "original": 0}
gated_op.refresh_weights()
"""


@pytest.mark.slow
def test_an_op_prepares_its_weights_again_when_they_change(exported):
    export = exported(task_in(GATED), (GATED / "winner.py").read_text())
    assert export.module, export.no_module
    assert export.patch
    assert not [check for check in export.checks + export.patch_checks if check.problem]
    assert packages_in(Path(export.folder, export.module)) == {"torch", "triton"}
    python("-c", USER, cwd=export.folder, TRITON_INTERPRET="1")
