"""The export's fast launch path takes the binary that Triton would take."""

import pytest

from tests.export.finished_runs import python

_SCRIPT = """
import torch, triton, triton.language as tl
from flopsmith.worker.export.runtime.op_fast_launch import fast_launcher

@triton.jit
def shifted(x, out, n, step, shift, BLOCK: tl.constexpr = 256):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i * step, mask=i < n) + shift % 7, mask=i < n)

def call(x, shift=3, **options):
    out, n = torch.zeros(len(x), dtype=x.dtype, device="cuda"), len(x)
    grid = lambda named: (triton.cdiv(n, named["BLOCK"]),)
    binary = fast_launcher(shifted)[grid](x, out, n, x.stride(0), shift, **options)
    torch.testing.assert_close(out, x + shift % 7)
    assert binary is shifted.warmup(x, out, n, x.stride(0), shift, grid=grid, **options)
    return out

data, slow, seen = torch.randn(4096, device="cuda"), [], []
for turn in range(2):
    for x in (data, data[1:], data[:1], data[::2], data[:1001], data.half()):
        for shift in (3, 1, 2**40):
            call(x, shift)
    call(data, BLOCK=64)
    call(data, num_warps=8)
    run = type(shifted).run.__get__(shifted)
    shifted.run = lambda *args, **named: slow.append(named["warmup"]) or run(*args, **named)
    assert all(slow), "a launch that had been seen went through Triton's usual path"

graph = torch.cuda.CUDAGraph()
out = torch.empty_like(data)
with torch.cuda.graph(graph):
    fast_launcher(shifted)[(16,)](data, out, 4096, 1, 3)
data.add_(1)
graph.replay()
torch.testing.assert_close(out, data + 3)

triton.knobs.runtime.launch_enter_hook.add(seen.append)
call(data)
assert len(seen) == 1
"""


@pytest.mark.gpu
def test_on_a_card_each_launch_gets_its_own_binary_stream_and_hooks(tmp_path):
    (script := tmp_path / "launches.py").write_text(_SCRIPT)
    python(script)
