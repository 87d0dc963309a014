"""The export's fast launch path takes the binary that Triton would take."""

from contextvars import copy_context
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import triton
import triton.language as tl

from flopsmith.export.linker import with_plain_arithmetic
from flopsmith.worker.export.runtime.op_fast_launch import _launch_of, on_host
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
        for shift in (3, 3, 1, 2**40):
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

for hook in (triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook):
    hook.add(seen.append)
    call(data)
    hook.remove(seen.append)
assert len(seen) == 2
"""


@pytest.mark.gpu
def test_on_a_card_each_launch_gets_its_own_binary_stream_and_hooks(tmp_path):
    (script := tmp_path / "launches.py").write_text(_SCRIPT)
    python(script)


@pytest.mark.parametrize("n", [-17, 0, 1, 16, 17, 2**40 + 1, True, tl.constexpr(33)])
def test_host_arithmetic_gives_what_tritons_gives(n):
    for function, arguments in ((triton.cdiv, (n, 16)), (triton.next_power_of_2, (n,))):
        own, tritons = on_host(function)(*arguments), function(*arguments)
        assert (own, type(own)) == (tritons, type(tritons))
    assert on_host(divmod) is divmod


_HOST_CODE = """
@triton.jit
def kernel(n):
    return table[0](tl.cdiv(n, 2))

def jitted_later(n):
    return triton.cdiv(n, 2)

def run(n):
    @triton.jit
    def inner(n):
        return triton.cdiv(n, 2)

    def grid(meta):
        return (<triton.cdiv>(n, meta["B"]),)

    kernel[grid](n, B=<next_power_of_2>(n))
"""


def test_only_arithmetic_that_is_sure_to_run_on_the_host_is_replaced():
    source, wanted = (
        _HOST_CODE.replace("<", a).replace(">", b) for a, b in (("", ""), ("w(", ")"))
    )
    assert with_plain_arithmetic(source, "w") == wanted


@pytest.mark.parametrize("scratch_bytes", [0, 64])
def test_tritons_c_launcher_gets_what_triton_would_give_it(scratch_bytes):
    nvidia = pytest.importorskip("triton.backends.nvidia.driver")
    launcher, given = object.__new__(nvidia.CudaLauncher), []
    vars(launcher).update(
        dict.fromkeys(("arg_annotations", "kernel_signature", "gsan_enabled")),
        launch=lambda *arguments: given.append(arguments),
        num_ctas=1,
        global_scratch_size=scratch_bytes,
        global_scratch_align=1,
        profile_scratch_size=0,
        profile_scratch_align=1,
        launch_cooperative_grid="cooperative",
        launch_pdl="pdl",
    )
    binary = SimpleNamespace(run=launcher, function="function", packed_metadata="metadata")

    def launch_both_ways():
        triton.set_allocator(lambda size, *_: f"{size} bytes")
        _, run, fixed = _launch_of(binary)
        run(2, 3, 4, "stream", *fixed, "x", "n")
        launcher(2, 3, 4, "stream", "function", "metadata", None, None, None, "x", "n")

    with patch.object(triton.runtime.driver, "_active", object()):
        copy_context().run(launch_both_ways)
    assert given[0] == given[1]
