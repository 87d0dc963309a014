"""Each call of an example is checked with its own data, or else named. With the real judge."""

import json
import re
import textwrap

import pytest

from flopsmith.formats.registry import read_task
from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.recording import stored_workloads
from tests.formats.judges import judge_of, note, own_verdict
from tests.formats.samples import KERNEL_ABOVE_TESTS, TESTS, edited, write
from tests.support.machine import flopsmith, has_gpu

pytestmark = pytest.mark.slow

_HEAD = "import torch\nimport triton\nimport triton.language as tl\n\n"
_PRELUDE = "import pytest, torch, ops\ntorch.manual_seed(0); torch.set_default_device({!r})\n"


def example(script):
    """The first line of `script` is line 4."""
    return _PRELUDE.format("cuda" if has_gpu() else "cpu") + textwrap.dedent(script)


def judge_of_script(folder, source, function, script, name="try_it.py"):
    write(folder, {"ops.py": source, name: example(script)})
    return judge_of(f"{folder}/ops.py{function and ':'}{function}", folder / name)


def refused_call(judge, old, new):
    """The number of the example's call at which the edit is refused."""
    failure = judge.check(edited(judge.task.start, old, new)).failure
    assert failure, "the wrong rewrite passed"
    found = re.search(r"example_call=(\d+)", failure.message)
    assert found, failure.message
    return int(found[1])


def assert_passes(judge, old, new):
    assert judge.check(edited(judge.task.start, old, new)).failure is None


_CACHE = f"""{_HEAD}
@triton.jit
def _write(K, C, S, scale, d):
    token, cols = tl.program_id(0), tl.arange(0, 64)
    slot, k = tl.load(S + token), tl.load(K + token * d + cols, cols < d) * scale
    if slot >= 0:
        tl.store(C + slot * d + cols, k, cols < d)


def write_cache(k, cache, slots, scale=0.5):
    _write[(len(k),)](k, cache, slots, scale, k.shape[1])
"""
_GUARD = "if slot >= 0:\n        tl.store(C + slot * d + cols, k, cols < d)"
_MASKED = "tl.store(C + slot * d + cols, k, (cols < d) & (slot + 0 * cols >= 0))"
_PADDED = """
    k, slots = torch.randn(10, 48), torch.randperm(63)[:10] + 1
    ops.write_cache(k, torch.zeros(64, 48), slots)
    slots[-3:] = -1
    ops.write_cache(k, torch.zeros(64, 48), slots)
"""


def test_a_second_call_with_padded_slots_is_checked(tmp_path):
    with judge_of_script(tmp_path, _CACHE, "write_cache", _PADDED) as judge:
        assert refused_call(judge, "if slot >= 0:", "if True:") == 2
        # On the example's own cache of zeros, this one stores nothing that shows.
        zeros = "tl.store(C + tl.maximum(slot, 0) * d + cols, k * (slot >= 0), cols < d)"
        assert refused_call(judge, _GUARD, zeros) == 2
        assert_passes(judge, _GUARD, _MASKED)
        assert note(judge, "calls_unchecked") is None
        assert note(judge, "calls_partly_checked") is None
        assert [shape["k_0"] for shape in judge.setup.bench] == [10, 32768]


def test_a_warm_up_on_padding_alone_is_checked_and_does_not_speak_for_the_others(tmp_path):
    script = """
        for slots in (torch.full((10,), -1), torch.randperm(64)[:10]):
            ops.write_cache(torch.randn(10, 48), torch.randn(64, 48), slots)
    """
    with judge_of_script(tmp_path, _CACHE, "write_cache", script) as judge:
        assert refused_call(judge, "if slot >= 0:", "slot = tl.abs(slot)\n    if True:") == 1
        assert_passes(judge, _GUARD, _MASKED)


def test_one_sentinel_late_in_a_long_loop_is_found_and_the_rest_are_named(tmp_path):
    script = """
        k, cache = torch.randn(3, 48), torch.zeros(64, 48)
        for step in range(1, 1001):
            slots = torch.randperm(64)[:3]
            if step == 900:
                slots[1] = -1
            ops.write_cache(k, cache, slots)
    """
    with judge_of_script(tmp_path, _CACHE, "write_cache", script) as judge:
        assert refused_call(judge, "if slot >= 0:", "if True:") == 900
        said, task = note(judge, "calls_unchecked"), judge.task.files["task.py"]
    checked = {int(number) for number in re.findall(r'"example_call": "(\d+)', task)}
    assert said.startswith(f"Checked {len(checked)} of the 1000 calls in try_it.py: calls 1-")
    assert "(line 9), `write_cache(k: float32[3, 48], cache: float32[64, 48], slots: int64" in said
    assert 8 <= len(checked) <= 32
    assert len(said) < 600


def test_a_call_too_large_to_interpret_keeps_its_padding(tmp_path):
    script = """
        k, slots = torch.randn(70000, 8), torch.randperm(80000)[:70000]
        ops.write_cache(k, torch.zeros(80000, 8), slots)
        slots[69000] = -1
        ops.write_cache(k, torch.zeros(80000, 8), slots)
    """
    with judge_of_script(tmp_path, _CACHE, "write_cache", script) as judge:
        assert refused_call(judge, "if slot >= 0:", "if True:") == 2
        assert has_gpu() or "call 2 (line 7)" in note(judge, "calls_partly_checked")


def test_a_folder_from_init_keeps_the_calls_and_says_if_their_data_is_gone(tmp_path):
    wrong = edited(_CACHE, "if slot >= 0:", "if True:")
    write(tmp_path, {"ops.py": _CACHE, "try_it.py": example(_PADDED), "wrong.py": wrong})
    task = ["--task", "ops.py:write_cache", "--example", "try_it.py"]
    said, grown = json.loads(flopsmith("init", "t", *task, "--json", cwd=tmp_path).stdout)["notes"]
    assert said.startswith("`slots`")
    assert "k_0=32768" in grown
    done = flopsmith("check", "--task", "t", "--kernel", "wrong.py", "--json", cwd=tmp_path)
    assert "example_call=2 (try_it.py:7)" in json.loads(done.stdout)["failure"]["message"]
    ((first, second),) = stored_workloads(read_task(tmp_path / "t").files).values()
    assert (first.spec.function, first.sites, second.sites) == ("write_cache", [(1, 5)], [(2, 7)])
    assert first.shape == {"k_0": 10, "k_1": 48, "cache_0": 64, "scale": 0.5}
    (tmp_path / "t/calls.json").unlink()
    assert flopsmith("check", "--task", "t", cwd=tmp_path).returncode == 0
    (tmp_path / "t/example_data.json").write_text("{")
    with judge_of(tmp_path / "t") as judge, pytest.raises(UsageError, match="from example_data"):
        own_verdict(judge)


_POOL = f"""{_HEAD}
@triton.jit
def _pool(X, M, Y, n):
    row, cols = tl.program_id(0), tl.arange(0, 64)
    x, mask = tl.load(X + row * n + cols, cols < n, 0), tl.load(M + row * n + cols, cols < n, 0)
    keep = (cols < n) & KEEP
    count = tl.sum(keep.to(tl.int32))
    tl.store(Y + row, tl.sum(tl.where(keep, x, 0)) / tl.maximum(count, 1))


def pool(x, mask):
    y = x.new_empty(len(x))
    _pool[(len(x),)](x, mask, y, x.shape[1])
    return y
"""


@pytest.mark.parametrize(
    ("spelled", "keep"),
    [
        ("keep", "(mask != 0)"),
        ("keep.to(torch.uint8)", "(mask != 0)"),
        ("torch.where(keep, 0.0, -torch.inf)", "(mask > -1e8)"),
        ("torch.where(keep, 0.0, -1e9)", "(mask > -1e8)"),
    ],
)
def test_left_padding_and_an_empty_row_are_checked_in_any_kind_of_mask(tmp_path, spelled, keep):
    script = f"""
        right = torch.arange(40) < torch.tensor([40, 3, 17, 25, 9, 31])[:, None]
        for keep in (right, right.flip(1), right & (torch.arange(6) != 4)[:, None]):
            ops.pool(torch.ones(6, 40).cumsum(1), {spelled})
    """
    with judge_of_script(tmp_path, _POOL.replace("KEEP", keep), "pool", script) as judge:
        lines = judge.task.files["task.py"].splitlines()
        assert {n for n in "123" if any(f'"example_call": "{n} ' in x for x in lines)} == {*"123"}
        for old, new in (("where(keep,", "where(cols < count,"), ("tl.maximum(count, 1)", "count")):
            assert judge.check(edited(judge.task.start, old, new)).failure.kind == "mismatch"
        assert_passes(judge, "/ tl.maximum(count, 1)", "* (1 / tl.maximum(count, 1))")


_LOSS = f"""{_HEAD}
@triton.jit
def _pick(X, L, Y, n):
    row = tl.program_id(0)
    label = tl.load(L + row)
    tl.store(Y + row, -tl.load(X + row * n + label, label != -100, 0.0))


@triton.jit
def _spread(G, L, D, n):
    row, cols = tl.program_id(0), tl.arange(0, 64)
    hit = cols == tl.load(L + row)
    tl.store(D + row * n + cols, tl.where(hit, -tl.load(G + row), 0.0), cols < n)


class Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, labels):
        y, ctx.labels, ctx.shape = x.new_empty(len(x)), labels, x.shape
        _pick[(len(x),)](x, labels, y, x.shape[1])
        return y

    @staticmethod
    def backward(ctx, upstream):
        grad = upstream.new_empty(ctx.shape)
        _spread[(len(grad),)](upstream.contiguous(), ctx.labels, grad, grad.shape[1])
        return grad, None
"""


def test_an_ignored_label_of_a_pytest_file_is_checked_in_the_backward_pass_too(tmp_path):
    script = """
        @pytest.mark.parametrize("last", [5, -100])
        def test_loss(last):
            ops.Loss.apply(torch.randn(4, 40), torch.tensor([0, 39, 7, last]))
    """
    with judge_of_script(tmp_path, _LOSS, "Loss", script, name="test_loss.py") as judge:
        assert refused_call(judge, ", label != -100, 0.0)", ")") == 2
        assert refused_call(judge, "== tl.load(L + row)", "== tl.maximum(tl.load(L + row), 0)") == 2
        assert_passes(judge, "label != -100", "label >= 0")


_NORM = f"""{_HEAD}
@triton.jit
def _norm(X, Y, n, gain, MODE: tl.constexpr):
    cols = tl.arange(0, 128)
    at = tl.program_id(0) * n + cols
    x = tl.load(X + at, cols < n, 0.0)
    centred = tl.where(cols < n, x - tl.sum(x) / n, 0.0)
    variance = tl.sum(centred * centred) / n
    tl.store(Y + at, centred * tl.rsqrt(variance + 1e-5) * gain + MODE, cols < n)


def norm(x, out, gain=1.0, mode=0):
    if gain > 1000:
        raise ValueError("too much gain")
    if gain == 0:
        return out.zero_()
    _norm[(len(x),)](x, out, x.shape[1], gain, mode)
    return out
"""


@pytest.fixture(scope="module")
def norm(tmp_path_factory):
    script = """
        x, out = torch.randn(5, 94), torch.zeros(5, 94)
        ops.norm(x, out)
        ops.norm(x, out)
        ops.norm(torch.full((5, 94), 3.0), out)
        ops.norm(x + 3000, out)
        ops.norm(x, out, gain=-2.0)
        ops.norm(x, out, gain=0.0)
        ops.norm(x[:4, :77].contiguous(), torch.zeros(4, 77))
        ops.norm(x[:3, :10].contiguous(), torch.zeros(3, 10))
        with pytest.raises(ValueError):
            ops.norm(x, out, gain=1e4)
        ops.norm(x, x)
        ops.norm(x[1:], x[:-1])
        ops.norm(x, out, gain=0, mode=lambda: 0)
    """
    with judge_of_script(tmp_path_factory.mktemp("norm"), _NORM, "norm", script) as judge:
        yield judge


@pytest.mark.parametrize(
    ("old", "new", "call"),
    [
        ("variance + 1e-5", "tl.where(variance > 0, variance + 1e-5, 0)", 3),
        (
            "tl.sum(centred * centred) / n",
            "tl.abs(tl.sum(x * x) / n - tl.sum(x) * tl.sum(x) / n / n)",
            4,
        ),
        ("* gain + MODE", "* tl.abs(gain) + MODE", 5),
        ("out.zero_()", "out", 6),
        ("* gain + MODE", "* gain + MODE + (n == 77)", 7),
        ("    _norm[", "    out.zero_()\n    _norm[", 10),
    ],
    ids=[
        "constant rows",
        "a large mean",
        "a negative float",
        "no launch",
        "a middle size",
        "in place",
    ],
)
def test_floats_scalars_and_sizes_of_later_calls_are_checked(norm, old, new, call):
    assert refused_call(norm, old, new) == call


def test_rounding_is_allowed_where_the_data_cancels_or_the_output_held_the_result(norm):
    assert_passes(norm, "x - tl.sum(x) / n", "x - tl.sum(x * (1.0 / n))")


def test_calls_that_cannot_be_checked_as_they_were_made_are_named(norm):
    x, out = "x: float32[5, 94]", "out: float32[5, 94]"
    assert note(norm, "calls_unchecked") == (
        f"Checked 10 of the 12 calls in try_it.py. Not checked: call 9 (line 14), `norm({x}, "
        f"{out}, gain=10000.0)`, because it raised ValueError: too much gain; call 12 (line 17), "
        f"`norm({x}, {out}, gain=0, mode='<function object>')`, because `mode` needs "
        "`<lambda>`, which is not defined at the top of a file."
    )
    assert re.search(
        r"call 11 \(line 16\).*`x` and `out` share memory", note(norm, "calls_partly_checked")
    )
    assert note(norm, "calls_untimed") is None


def test_signatures_past_the_limits_are_checked_as_made_and_then_named(tmp_path):
    script = """
        x = torch.randn(2, 9)
        for mode in range(100, 140):
            ops.norm(x, torch.zeros(2, 9), mode=mode)
    """
    with judge_of_script(tmp_path, _NORM, "norm", script) as judge:
        assert refused_call(judge, "+ MODE,", "+ MODE + (MODE == 120),") == 21
        assert "Checked 32 of the 40 calls" in (said := note(judge, "calls_unchecked"))
        assert re.search(r"call 33 \(line 6\), `norm\(.*mode=132.*call 40 .*mode=139", said)
        assert "8 of 40 call signatures" in note(judge, "calls_partly_checked")


def test_an_example_that_is_stopped_says_after_which_call(tmp_path):
    script = """
        import time
        ops.norm(torch.randn(2, 9), torch.zeros(2, 9))
        later, time.monotonic = time.monotonic() + 1e4, lambda: later
        ops.norm(torch.randn(3, 9), torch.zeros(3, 9))
    """
    with judge_of_script(tmp_path, _NORM, "norm", script) as judge:
        assert "stopped after call 1," in note(judge, "example_stopped")


_EMBEDDING = """\
import torch


class Embed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.gain = torch.nn.Parameter(torch.randn(20, 8)), 1

    def forward(self, ids):
        return self.table[ids] * self.gain
"""
_EMBED_IN_TRITON = """\
y = self.table.new_empty(len(ids), self.table.shape[1])
        _gather[(len(ids),)](self.table, ids.contiguous(), y, len(self.table), self.table.shape[1])
        return y * self.gain


import triton
import triton.language as tl


@triton.jit
def _gather(T, I, Y, rows, d):
    at, cols = tl.load(I + tl.program_id(0)), tl.arange(0, 16)
    tl.store(Y + tl.program_id(0) * d + cols, tl.load(T + WRAPPED * d + cols, cols < d), cols < d)
"""


def test_a_module_in_plain_pytorch_is_checked_on_a_later_negative_index(tmp_path):
    script = """
        embed = ops.Embed()
        embed(torch.tensor([3, 0, 19]))
        embed(torch.tensor([3, -1, 19]))
        embed.gain = 2
        embed(torch.tensor([3, 0, 19]))
    """
    eager = "return self.table[ids] * self.gain\n"
    with judge_of_script(tmp_path, _EMBEDDING, "Embed", script) as judge:
        assert refused_call(judge, eager, _EMBED_IN_TRITON.replace("WRAPPED", "tl.abs(at)")) == 2
        right = _EMBED_IN_TRITON.replace("WRAPPED", "(at + rows) % rows")
        assert_passes(judge, eager, right)
        without_gain = _EMBEDDING.replace(eager, right.replace(" * self.gain", ""))
        assert judge.check(without_gain).failure.kind == "mismatch"


def test_a_tritonbench_file_has_its_later_calls_checked_under_its_own_line_numbers(tmp_path):
    kernel = edited(KERNEL_ABOVE_TESTS, "import torch\n", "")
    kernel += "def plain(x):\n    return torch.relu(x)\n\n\n"
    more = "    add_into(x * 1e30, y, out, 200)\n    plain(x)\n    return"
    text = kernel + edited(edited(TESTS, "    return", more), "def test", "import torch\ndef test")
    line = text.splitlines().index("    plain(x)") + 1
    path = write(tmp_path, {"add.py": text}) / "add.py"
    with judge_of(path) as judge:
        assert refused_call(judge, "offs, total,", "offs, tl.minimum(total, 1e20),") == 2
        assert f"call 3 (line {line}), `plain(x: float32[200])`" in note(judge, "calls_unchecked")
