"""The patch, as `git apply` takes it."""

import codecs
import re
import subprocess

import pytest

from flopsmith.export.patch import make_patch
from flopsmith.files import read_text
from flopsmith.formats.task import Origin, TaskSources

START = '''\
# Café kernels.
"""Doubles things."""

import math

import torch
import triton
import triton.language as tl


# One block a program.
@triton.jit
def double_kernel(
    x_ptr,  # the input
    y_ptr,
    n,
):
    # Where we are.
    offs = tl.program_id(0) * 64 + tl.arange(0, 64)
    x = tl.load(x_ptr + offs, offs < n)  # masked
    tl.store(y_ptr + offs, x + x, offs < n)


def double(x: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
    """Twice x."""
    y = torch.empty_like(x)  # never read
    double_kernel[(triton.cdiv(x.numel(), 64),)](x, y, x.numel())
    return y


def double_into(x, y):
    double_kernel[(math.ceil(x.numel() / 64),)](x, y, x.numel())


def test_double():
    assert double(torch.ones(1)) == 2  # by hand


if __name__ == "__main__":
    test_double()
'''
REPLY = """\
import torch, triton
import triton.language as tl

@triton.jit
def double_kernel(
    x_ptr,
    y_ptr,
    n,
):
    offs = tl.program_id(0) * 64 + tl.arange(0, 64)
    x = tl.load(x_ptr + offs, offs < n, other=0.0)
    tl.store(y_ptr + offs, 2 * x, offs < n)

def double(values, scale=1.0):
    y = torch.empty_like(values)
    double_kernel[(triton.cdiv(values.numel(), 64),)](values, y, values.numel())
    return y
"""
EDITED = START.replace("x + x", "2 * x")
BOTH = "double double_into"


@pytest.fixture
def apply(tmp_path):
    """Saves a file in a repository, patches it, and returns its bytes and the notes by code."""
    subprocess.run(["git", "init", "-q", tmp_path], check=True)

    def apply(data, winner, name="ops.py", kind="function", called=BOTH, tests="", entered=None):
        file = tmp_path / name
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(data.encode() if isinstance(data, str) else data)
        start = read_text(file).removesuffix(tests)
        task = TaskSources(name="t", files={}, start=start, origin=Origin.of(kind, file, tests))
        patch = make_patch(
            task, winner(start) if callable(winner) else winner, set(called.split()), entered
        )
        subprocess.run(["git", "apply"], input=patch.data, cwd=tmp_path, check=True)
        return file.read_bytes(), {note.code: note.text for note in patch.notes}

    return apply


def _mixed(text):
    return "".join(f"{line}\r\n" if len(line) % 2 else f"{line}\n" for line in text.splitlines())


SAVED = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "mixed": lambda text: _mixed(text).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "declared": lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "form feed": lambda text: text.replace("\n\n# One", "\n\f\n# One").encode(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_only_the_changed_line_changes_however_the_file_was_saved(apply, save):
    patched, _ = apply(save(START), lambda start: start.replace("x + x", "2 * x"))
    assert patched == save(EDITED)


@pytest.mark.parametrize("name", ["my ops/ops.py", "café/öps.py", 'a"b\\c/é x.py'])
@pytest.mark.parametrize("save", ["plain", "utf-16"])
def test_any_path(apply, name, save):
    assert apply(SAVED[save](START), EDITED, name)[0] == SAVED[save](EDITED)


def test_lines_added_below_a_last_line_without_an_end(apply):
    patched, _ = apply(b"A = 1\r\ndef run():\r\n    pass", "A = 1\ndef run():\n    pass\nB = 2\n")
    assert patched == b"A = 1\r\ndef run():\r\n    pass\r\nB = 2"


def test_a_letter_that_the_encoding_lacks_is_escaped(apply):
    patched, _ = apply(START.encode("cp1252"), START.replace("x + x, offs < n)", "2 * x)  # é→"))
    assert b"2 * x)  # \xe9\\u2192\n" in patched


def test_a_built_in_task_is_patched_in_its_folder_even_inside_a_repository(apply, tmp_path):
    file = tmp_path / "deep" / "kernel.py"
    file.parent.mkdir()
    file.write_text(START)
    patch = make_patch(TaskSources(name="t", files={}, start=START), EDITED, set(BOTH.split()))
    subprocess.run(["git", "apply"], input=patch.data, cwd=file.parent, check=True)
    assert file.read_text() == EDITED


@pytest.mark.parametrize("indent", ["    ", "\t"])
def test_what_a_whole_file_reply_dropped_stays(apply, indent):
    into = START[START.index("\n\ndef double_into") : START.index("\n\ndef test_double")]
    patched, notes = apply(START.replace("    ", indent), REPLY + into)
    expected = EDITED.replace("offs < n)  #", "offs < n, other=0.0)  #")
    lines = [line.strip() for line in patched.decode().splitlines() if line]
    assert sorted(line for line in lines if "import" not in line) == sorted(
        line.strip() for line in expected.splitlines() if line and "import" not in line
    )
    assert patched.decode().endswith(
        START[START.index("\n\ndef double(") :].replace("    ", indent)
    )
    assert f"\n{indent}tl.store" in patched.decode()
    assert "import math" in lines
    assert notes == {}


def test_a_reply_cannot_cut_a_test_or_a_script_short_or_hollow_out_a_function(apply):
    reply = (
        EDITED.replace("== 2", "is not None")
        .replace("    test_double()", "    print()")
        .replace("double_kernel[(math.ceil(x.numel() / 64),)](x, y, x.numel())", "pass")
    )
    assert apply(START, reply)[0].decode() == EDITED


def test_callers_that_were_not_judged_keep_the_kernel_that_they_had(apply):
    reply = REPLY.replace("    n,\n", "    n, BLOCK,\n").replace("numel())\n", "numel(), 64)\n")
    patched = apply(START, reply, called="double")[0].decode()
    assert START[START.index("# One block") : START.index("\n\ndef double(")] in patched
    assert patched.endswith(START[START.index("def double_into") :])
    assert "    double_kernel_fast[(triton.cdiv(x.numel(), 64),)](x, y, x.numel(), 64)" in patched


def test_a_replaced_kernel_stays_in_a_library_and_goes_from_a_task_folder(apply):
    start = START[: START.index("\n\ndef double_into")]
    reply = REPLY.replace("double_kernel", "fused")
    in_library, notes = apply(start, reply, called="double")
    assert b"def double_kernel(" in in_library
    assert "`double_kernel`" in notes["unused_code"]
    in_folder, notes = apply(start, reply, kind="folder", called="double")
    assert b"double_kernel" not in in_folder
    assert " 4 " in notes["lost_comments"]


def test_a_dropped_statement_that_would_undo_the_winner_is_not_brought_back(apply):
    start = "BLOCK = 1\nBLOCK *= 2\ndef run():\n    return BLOCK\nprint(run())\n"
    patched, _ = apply(start, "def run():\n    return BLOCK\nBLOCK = 8\n", called="run")
    assert patched == b"def run():\n    return BLOCK\nBLOCK = 8\nprint(run())\n"


def test_a_dropped_backward_stays(apply):
    forward = "class F:\n    def forward(x):\n        return x + x\n"
    backward = "\n    # By hand.\n    def backward(dy):\n        return 2 * dy\n"
    patched, _ = apply(forward + backward, forward.replace("x + x", "2 * x"), called="F.apply")
    assert patched.decode() == forward.replace("x + x", "2 * x") + backward


def test_changes_that_the_judge_never_reached_are_named(apply):
    start = (
        "def rare():\n    return 1\ndef other():\n    return 1\ndef f(x):\n    return x or rare()\n"
    )
    _, notes = apply(start, start.replace("1", "2"), called="f", entered={"f"})
    assert re.findall("`(.*?)`", notes["left_out_changes"]) == ["other"]
    assert re.findall("`(.*?)`", notes["unjudged_changes"]) == ["rare"]
    _, notes = apply(start, start.replace("1", "2"), called="f", entered={"f", "rare"})
    assert "unjudged_changes" not in notes


def test_a_signature_that_cannot_be_kept_is_named(apply):
    _, notes = apply(START, START.replace("scale: float = 1.0", "scale=1.0, block=64"))
    assert "`double(x: torch.Tensor, scale=1.0, block=64)`" in notes["new_signature"]


def test_a_tritonbench_file_keeps_its_tests_and_what_they_need(apply):
    head = START[: START.index("\n\ndef test_double")]
    tests = f"\n\n{'#' * 146}\n\n\ndef test_it():\n    double_into(1, 2)\n\nresult_gold = test_it()"
    saved = (head + tests).replace("\n", "\r\n")
    patched, _ = apply(saved, REPLY, kind="tritonbench", called="double", tests=tests)
    assert patched.endswith(tests.replace("\n", "\r\n").encode())
    assert b"def double_into" in patched
    assert b"2 * x" in patched


PROBLEM = """\
import torch.nn as nn

size = 4


def helper(x):
    return x * size


class Model(nn.Module):
    def forward(self, x):  # the problem
        return helper(x)


def get_inputs():
    return [size]
"""


def test_a_kernelbench_file_gains_the_answer_and_loses_nothing(apply):
    winner = PROBLEM.replace("Model", "ModelNew").replace("size = 4", "import math\nsize = math.e")
    patched = apply(PROBLEM, winner, kind="kernelbench", called="ModelNew")[0].decode()
    assert patched.replace("import math\n", "").startswith(PROBLEM)
    assert patched.count("def get_inputs") == 1
    names = {}
    exec(patched.replace("import torch.nn as nn", "").replace("nn.Module", ""), names)
    assert (names["Model"]().forward(1), round(names["ModelNew"]().forward(1), 2)) == (4, 2.72)


def test_a_winner_that_differs_only_in_layout_gives_no_patch():
    winner = START.replace("  # masked", "").replace("x + x", "x+x")
    assert make_patch(TaskSources(name="t", files={}, start=START), winner, {"double"}).data == b""
