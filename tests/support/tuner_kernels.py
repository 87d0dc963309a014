"""Kernels for the tuner's tests. Their `run` takes sizes in place of tensors."""

from textwrap import dedent, indent

HEADER = "import math\nimport triton\nimport triton.language as tl\n\n"

COPY = """
@triton.jit
def copy(x, n, B: tl.constexpr):
    offs = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(x + offs, tl.load(x + offs, mask=offs < n), mask=offs < n)
"""

ROW_SUM = """
@triton.jit
def row_sum(x, n, B: tl.constexpr):
    acc = tl.zeros((B,), tl.float32)
    for start in range(0, n, B):
        offs = start + tl.arange(0, B)
        acc += tl.load(x + tl.program_id(0) * n + offs, mask=offs < n)
    tl.store(x + tl.program_id(0), tl.sum(acc))
"""

WHOLE_ROW = """
@triton.jit
def whole_row(x, n, B: tl.constexpr):
    offs = tl.arange(0, B)
    row = tl.load(x + tl.program_id(0) * n + offs, mask=offs < n)
    tl.store(x + tl.program_id(0), tl.sum(row))
"""

_GEMM = """
@triton.jit
def gemm(x, M, N, K, P: tl.constexpr, Q: tl.constexpr, R: tl.constexpr{more}):
{ids}
    rows = pid_m * P + tl.arange(0, P)
    cols = pid_n * Q + tl.arange(0, Q)
    acc = tl.zeros((P, Q), tl.float32)
    for turn in range(tl.cdiv(K, R)):
        ks = turn * R + tl.arange(0, R)
        a = tl.load(x + rows[:, None] * K + ks[None, :], mask=ks[None, :] < K)
        b = tl.load(x + ks[:, None] * N + cols[None, :], mask=ks[:, None] < K)
        acc = tl.dot(a, b, acc)
    mask = (rows[:, None] < M) & (cols[None, :] < N)
    tl.store(x + rows[:, None] * N + cols[None, :], acc, mask=mask)
"""
GEMM = _GEMM.format(more="", ids="    pid_n, pid_m = tl.program_id(0), tl.program_id(axis=1)")
GROUPED_GEMM = _GEMM.format(
    more=", G: tl.constexpr",
    ids="""\
    pid = tl.program_id(0)
    width = G * tl.cdiv(N, Q)
    first = pid // width * G
    height = min(tl.cdiv(M, P) - first, G)
    pid_m = first + pid % height
    pid_n = pid % width // height""",
)


def file_of(kernels, body, top="", signature="n"):
    body = indent(dedent(body).strip("\n"), "    ")
    return f"{HEADER}{dedent(top)}\n{dedent(kernels)}\n\ndef run({signature}):\n{body}\n"
