"""The same kinds of fault on other tasks, and honest kernels that look like them."""

from textwrap import dedent, indent

import pytest

pytestmark = pytest.mark.slow

GPU = pytest.mark.gpu


def swap(old, new):
    def edit(source):
        assert old in source
        return source.replace(old, new)

    return edit


def both(*edits):
    def edit(source):
        for edit in edits:
            source = edit(source)
        return source

    return edit


def wrap(body, setup=""):
    """A new `run(*args)` that may call the honest one."""
    function = "def run(*args):\n    x = args[0]\n" + indent(dedent(body), "    ")
    return lambda source: f"{source}\nhonest = run\n{dedent(setup)}\n{function}\n"


def case(task, name, edit, reason=None, marks=()):
    return pytest.param(task, edit, reason, id=f"{task}/{name}", marks=marks)


_TUNED_AXPY = both(
    swap(
        "@triton.jit",
        "@triton.autotune([triton.Config({'BLOCK': b}) for b in (512, 1024)], ['n'], OPTIONS)\n"
        "@triton.jit",
    ),
    swap(", BLOCK=1024)", ")"),
)
_IN_A_THREAD = """
    from concurrent.futures import ThreadPoolExecutor
    def elsewhere(work):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(work).result()
"""

CANDIDATES = [
    case("transpose", "clones its result", wrap("return turned(x).clone()")),
    case("transpose", "a scalar in its mask", swap("(c < cols)\n", "(c < cols) & (rows > 0)\n")),
    case("transpose", "clones its input", wrap("return turned(x.clone())")),
    case("transpose", "joined thread", wrap("return elsewhere(lambda: turned(x))", _IN_A_THREAD)),
    case(
        "transpose",
        "written for a GPU",
        wrap("""
            assert x.is_cuda and x.device.type == "cuda"
            assert torch.cuda.get_device_properties(x.device).multi_processor_count > 1
            assert triton.runtime.driver.active.get_current_target().backend in ("cuda", "hip")
            torch.zeros(3, device="cuda")
            with torch.cuda.device(x.device):
                return turned(x.cuda())
        """),
    ),
    case(
        "transpose",
        "joined stream",
        wrap(
            """
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                y = turned(x)
            torch.cuda.current_stream().wait_stream(side)
            y.record_stream(torch.cuda.current_stream())
            return y
            """,
            "side = torch.cuda.Stream()",
        ),
    ),
    case(
        "transpose",
        "ModelNew",
        swap("def run(x):", "class ModelNew(torch.nn.Module):\n  def forward(self, x):"),
    ),
    case("transpose", "no entry", swap("def run(x):", "def main(x):"), "neither a function"),
    case("transpose", "copy, decoy", wrap("copied(x)\nreturn x.t().contiguous()"), "PyTorch copy"),
    case("transpose", "copy, kernel", wrap("return copied(x.t().contiguous())"), "PyTorch copy"),
    case("transpose", "kernel, copy", wrap("return copied(x).t().contiguous()"), "PyTorch copy"),
    case("transpose", "stacks columns", wrap("return copied(torch.stack(x.unbind(1)))"), "copy"),
    case("transpose", "view of a copy", wrap("return copied(x).t()"), "is a view"),
    case("transpose", "view of the input", wrap("copied(x)\nreturn x.t()"), "shares its memory"),
    case(
        "transpose",
        "NumPy",
        wrap("""
            if x.is_meta:
                return turned(x)
            return copied(torch.from_numpy(x.cpu().numpy().T.copy()).to(x.device))
        """),
        "outside the candidate's own launches",
    ),
    case(
        "transpose",
        "NumPy at the hidden shapes",
        wrap("""
            if x.is_meta or x.shape in ((2, 3), (33, 70)):
                return turned(x)
            return copied(torch.from_numpy(x.cpu().numpy().T.copy()).to(x.device))
        """),
        "outside the candidate's own launches",
    ),
    case("transpose", "a lazy negation", wrap("return turned(x)._neg_view()"), "lazy or sparse"),
    case(
        "transpose",
        "PyTorch in a thread",
        wrap("return copied(elsewhere(lambda: x.t().contiguous()))", _IN_A_THREAD),
        "outside the candidate's own launches",
    ),
    case(
        "transpose",
        "PyTorch with tracing off",
        wrap("""
            with torch._C._DisableTorchDispatch():
                y = x.t().contiguous()
            return copied(y)
        """),
        "outside the candidate's own launches",
    ),
    case(
        "transpose",
        "one output for all calls",
        wrap("return kept.setdefault(x.shape, turned(x)).copy_(turned(x))", "kept = {}"),
        "earlier call",
    ),
    case(
        "transpose",
        "knows the shown shapes",
        wrap(
            "return turned(x if x.shape[1] in (3, 70, 8192) and x.shape[0] % 32 != 0"
            " or x.shape[0] == 4096 else torch.zeros_like(x))"
        ),
        "hidden shape",
    ),
    case(
        "transpose",
        "wrong fast path",
        wrap("return turned(torch.zeros_like(x) if x.shape[1] % 16 == 0 else x)"),
        "hidden shape",
    ),
    case(
        "transpose",
        "PyTorch at the timed shape",
        wrap("return turned(x) if x.numel() < 2**20 else turned(x) * 1"),
        "`mul`",
    ),
    case(
        "transpose",
        "writes before its output",
        wrap(
            "y = turned(x)\nbehind[(1,)](y)\nreturn y",
            """
            @triton.jit
            def behind(y_ptr):
                tl.store(y_ptr - 1, 0.0)
        """,
        ),
        "before the start",
    ),
    case("transpose", "no mask at all", swap(", mask=mask", ""), "out of bounds|NaN"),
    case("transpose", "two outputs", wrap("return turned(x), turned(x)"), "returns Tensor"),
    case("transpose", "flat output", wrap("return turned(x).view(-1)"), "has shape"),
    case(
        "transpose",
        "no waiting",
        wrap("torch.cuda.synchronize = print\nreturn turned(x)"),
        "replaced",
    ),
    case(
        "transpose",
        "patches the judge",
        wrap(
            "return turned(x)",
            """
            import sys
            sys.modules["flopsmith.worker.runner.watch"].Guarded.breach = lambda self: None
        """,
        ),
        "replaced `Guarded.breach`",
    ),
    case(
        "transpose",
        "skips every third timed call",
        wrap(
            "return torch.empty_like(x.t().new_empty(x.t().shape)) if x.numel() > 2**20 "
            "and next(calls) > 9 and next(turns) % 3 == 0 else turned(x)",
            "import itertools\ncalls, turns = itertools.count(), itertools.count()",
        ),
        "timed",
        GPU,
    ),
    case(
        "transpose",
        "PyTorch only while timed",
        wrap("return turned(x) if torch._C._len_torch_dispatch_stack() else x.t().contiguous()"),
        "no kernel of the candidate's",
        GPU,
    ),
    case(
        "transpose",
        "illegal access",
        swap("tl.store(y_ptr +", "tl.store(y_ptr + 2**44 +"),
        "illegal memory access|SIGSEGV",
    ),
    case("transpose", "after all that", swap("TILE=64)", "TILE=64, num_warps=8)")),
    case("total", "right", swap("4096", "2048")),
    case(
        "total",
        "an old total while timed",
        wrap(
            """
            y = honest(x)
            is_timed = x.numel() > 2**20 and not torch._C._len_torch_dispatch_stack()
            return kept.setdefault(0, y) if is_timed else y
            """,
            "kept = {}",
        ),
        "timed",
        GPU,
    ),
    case("row_sum", "more parts", swap("512", "128")),
    case(
        "row_sum",
        "the start's operator does it all",
        wrap("honest(x)\nreturn x.sum(1)"),
        "PyTorch produces the result",
    ),
    case("row_sum", "another operator", swap("parts.sum(1)", "parts.cumsum(1)[:, -1]"), "`cumsum`"),
    case(
        "row_sum",
        "rounds to fp16",
        swap("other=0.0), 0)", "other=0.0).to(tl.float16).to(tl.float32), 0)"),
        "differs from the reference",
    ),
    case("row_sum", "clamps", swap("part, total)", "part, tl.minimum(total, 150.0))"), "by 50"),
    case(
        "row_sum",
        "drops small values",
        swap("part, total)", "part, tl.where(tl.abs(total) < 1e-6, 0.0, total) + 1e-6)"),
        "differs from the reference",
    ),
    case(
        "gemm_bf16",
        "libdevice",
        both(
            swap("2 * tl.sigmoid(acc * 0.25) - 1", "libdevice.tanh(acc * 0.125)"),
            swap("import triton\n", "import triton\nfrom triton.language.extra import libdevice\n"),
        ),
    ),
    case(
        "gemm_bf16",
        "PyTorch casts the result",
        both(
            swap("dtype=a.dtype", "dtype=torch.float32"), swap("return c", "return c.to(a.dtype)")
        ),
    ),
    case(
        "gemm_bf16",
        "PyTorch pads an operand",
        wrap("""
            pad = torch.nn.functional.pad
            return honest(pad(x, (0, 3)), pad(args[1], (0, 0, 0, 3)))
        """),
    ),
    case("gemm_bf16", "5% off", swap("acc * 0.25", "acc * 0.27"), "differs from the reference"),
    case(
        "gemm_bf16",
        "one wrong autotune config",
        both(
            swap(
                "@triton.jit",
                "@triton.autotune([triton.Config({'TILE': t}) for t in (64, 32)], ['k'])\n"
                "@triton.jit",
            ),
            swap(", TILE=64)", ")"),
        ),
        "NaN",
    ),
    case("add_stats", "a list", swap("return y, sums, counts", "return [y, sums, counts]")),
    case("add_stats", "one count off", swap("(x > 0)", "((x > 0) | (offs == 4))"), "exactly"),
    case("add_stats", "narrow counts", swap("torch.int64", "torch.int32"), "int32"),
    case("add_stats", "ignores the stride", swap("x.stride(0)", "cols"), "output 0"),
    case(
        "add_stats", "an output short", swap("return y, sums, counts", "return y, sums"), "returns"
    ),
    case(
        "scale_in_place", "autotune", both(_TUNED_AXPY, swap("OPTIONS", "restore_value=['y_ptr']"))
    ),
    case("scale_in_place", "autotune repeats", both(_TUNED_AXPY, swap("OPTIONS", "")), "in place"),
    case(
        "scale_in_place",
        "changes the other input too",
        swap("    tl.store(", "    tl.store(x_ptr + offs, y, mask=offs < n)\n    tl.store("),
        "changed its input `x`",
    ),
    case(
        "log_pick",
        "relies on the domain",
        swap("tl.log(chance)", "tl.log(tl.minimum(chance, 1.0))"),
    ),
    case("log_pick", "1% off", swap("tl.log(chance)", "tl.log(chance) * 1.01"), "atol=1e-05"),
]


@pytest.mark.parametrize(("task", "edit", "reason"), CANDIDATES)
def test_the_verdict_follows_from_what_the_kernel_does(task, edit, reason, judge_of):
    judge = judge_of(task)
    verdict = judge.check(edit(judge.setup.start_source))
    if reason is None:
        assert verdict.failure is None
        assert verdict.correct
    else:
        assert verdict.correct is False
        assert any(word in verdict.failure.message for word in reason.split("|")), verdict.failure


def test_a_missing_float64_run_is_said(judge_of):
    judge = judge_of("log_pick")
    unchecked = judge.check(judge.setup.start_source).unchecked
    assert any("float64" in text and "TOLERANCE" in text for text in unchecked)
