"""Honest kernels that use PyTorch and Triton in rarer ways, and faults that hide behind those."""

import pytest

from tests.judge.test_other_spellings import both, case, swap, wrap

pytestmark = pytest.mark.slow

_CUSTOM_OP = """
    @torch.library.custom_op("mine::op", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return BODY
"""

_MASK = "0.0, x), mask=offs < n)"


def _with_float(parameter, value, zero):
    return both(
        swap("n, BLOCK: tl", f"n, {parameter}, BLOCK: tl"),
        swap(", BLOCK=", f", {value}, BLOCK="),
        swap("0.0, x)", f"{zero}, x)"),
    )


def _with_configs_of_at_most(largest):
    configs = "[triton.Config({'BLOCK': block}) for block in (2048, 1024, 4096)]"
    return both(
        swap("@triton.jit", f"@triton.autotune({configs}, ['n'])\n@triton.jit"),
        swap(", BLOCK=1024)", ")"),
        swap("    offs =", f"    tl.static_assert(BLOCK <= {largest}, 'too wide')\n    offs ="),
    )


CANDIDATES = [
    case("relu", "some configs fail a static assert", _with_configs_of_at_most(1024)),
    case("relu", "all configs fail a static assert", _with_configs_of_at_most(512), "too wide"),
    case("relu", "and of blocks", swap(_MASK, "0.0, x), mask=offs < n and offs >= 0)")),
    case("relu", "or of blocks", swap(_MASK, "0.0, x), mask=(offs < 0 or offs >= n) == 0)")),
    case("relu", "a wrong and", swap(_MASK, "0.0, x), mask=offs > 0 and offs < n)"), "NaN"),
    case("relu", "a quoted constexpr", swap("BLOCK: tl.constexpr", 'BLOCK: "tl.constexpr"')),
    case("relu", "a float argument that is cast", _with_float("zero", "0.0", "zero.to(x.dtype)")),
    case(
        "relu",
        "a double argument",
        _with_float("one: tl.float64", "1 + 1e-12", "((one - 1) * 1e12 < 0.5) * 7.0"),
    ),
    case(
        "relu",
        "a pointer to doubles",
        _with_float(
            "zero: tl.pointer_type(tl.float64)",
            "x.new_zeros(1, dtype=torch.float64)",
            "tl.load(zero)",
        ),
    ),
    case("relu", "a sign for each block", swap("x < 0", "tl.max(x, 0) <= 0"), "centred on zero"),
    case(
        "relu",
        "flushes a block of small values",
        swap("x < 0", "(x < 0) | (n == 7) & (tl.max(tl.abs(x), 0) < 0.025)"),
        "scaled by 1/50",
    ),
    case(
        "relu",
        "keeps a copy for each address",
        wrap("return honest(kept.setdefault(x.data_ptr(), (x, x.clone()))[1])", "kept = {}"),
        "same address",
    ),
    case(
        "relu",
        "tires after a dozen calls at one address",
        wrap(
            """
            seen.append(x)
            is_tired = sum(one.data_ptr() == x.data_ptr() for one in seen) > 12
            return honest(torch.zeros_like(x) if is_tired else x)
            """,
            "seen = []",
        ),
        "same address",
    ),
    case("roll", "custom op", both(wrap("return op(x)", _CUSTOM_OP), swap("BODY", "honest(x)"))),
    case(
        "roll",
        "PyTorch in a custom op",
        both(wrap("return op(x)", _CUSTOM_OP), swap("BODY", "honest(x, 0).roll(2, 1)")),
        "`roll`",
    ),
    case(
        "roll",
        "inference mode, ranges, a table and a scalar",
        wrap("""
            with torch.inference_mode(), torch.cuda.nvtx.range("roll"):
                with torch.profiler.record_function("roll"):
                    table = torch.arange(4, device=x.device) * 2
                    by = 2 if x.is_meta else int(table[1]) + 0 * int(x[0, 0].item())
                    return honest(x.to(torch.float64), by).to(x.dtype)
        """),
    ),
    case(
        "roll",
        "a constant no longer",
        wrap("""
            y = torch.zeros_like(x).copy_(x)
            y[:0].copy_(torch.zeros_like(x[:0]))
            return honest(y * 1)
        """),
        "`mul`",
    ),
    case(
        "roll",
        "reads it value by value",
        wrap("[value.item() for value in x[0]]\nreturn honest(x)"),
        "_local_scalar_dense",
    ),
    case(
        "roll",
        "kernel, cat",
        wrap("y = honest(x, 0)\nreturn torch.cat([y[:, -2:], y[:, :-2]], 1)"),
        "PyTorch copy",
    ),
    case(
        "roll",
        "PyTorch writes a part",
        wrap("y = honest(x)\ny[:, 2:] = x[:, :-2]\nreturn y"),
        "PyTorch copy",
    ),
    case(
        "roll",
        "asks for its registers",
        swap(
            "    shift[",
            "    compiled = shift.warmup(x, y, cols, by, BLOCK=128, grid=(1,))\n"
            "    compiled._init_handles()\n    assert compiled.n_regs\n    shift[",
        ),
    ),
    case(
        "roll",
        "patches the event's class",
        wrap("return honest(x)", "torch.cuda.streams.Event.elapsed_time = max"),
        "replaced",
    ),
    case(
        "cumsum_max",
        "its own combining functions",
        both(
            swap("tl.cumsum(x, 0)", "tl.associative_scan(x, 0, add)"),
            swap("tl.max(", "tl.reduce("),
            swap('"inf")), 0)', '"inf")), 0, larger)'),
        ),
    ),
    case("cumsum_max", "a maximum from zero", swap('-float("inf")', "0.0"), "all negative"),
]


@pytest.mark.parametrize(("task", "edit", "reason"), CANDIDATES)
def test_the_verdict_follows_from_what_the_kernel_does(task, edit, reason, judge_of):
    judge = judge_of(task)
    verdict = judge.check(edit(judge.setup.start_source))
    if reason is None:
        assert verdict.failure is None
        assert verdict.correct
    else:
        assert reason in verdict.failure.message
