"""Several files in one module."""

import math

import pytest

from flopsmith.export.facts import NoModule, Outline, literal
from flopsmith.export.linker import Linker
from flopsmith.export.reference import link_reference
from flopsmith.export.rendering import identifier
from flopsmith.export.rewriting import (
    with_absolute_imports,
    with_ieee_dots,
    with_launches_through,
)

FILE = """\
import pytest
from math import {function} as rounded

SIZES = [1]
SIZES.append({size})
calls = 0


def sum(SIZES=SIZES):
    global calls
    calls += 1
    return rounded(SIZES[-1] / 2), calls


def run():
    return sum(SIZES=SIZES)


print(run())
"""


def loaded(linker, *parts):
    names = {}
    exec("\n".join([linker.imports, *(each.text for each in parts)]), names)
    return names


def test_each_file_keeps_its_own_globals_and_leaves_its_script_behind(capsys):
    linker = Linker(["run"], "")
    first = linker.add(FILE.format(function="floor", size=5), ["run"], "_a")
    second = linker.add(FILE.format(function="ceil", size=7), ["run"], "_b")
    names = loaded(linker, first, second)
    assert (names["run_a"](), names["run_b"](), names["run_b"]()) == ((2, 1), (4, 1), (4, 2))
    assert not {"sum", "pytest"} & names.keys()
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    "task",
    [
        "from helper import twice as t\ndef reference(x): return t(x)",
        "from helper import *\ndef reference(x): return twice(floor(x))",
        "import os, helper as h\ndef reference(x): return h.twice(x)",
        "def reference(x):\n    from helper import twice\n    return twice(x)",
        "from helper import twice as reference",
    ],
)
def test_a_reference_brings_the_files_that_it_imports(task):
    helper = "from math import floor\nfrom two import TWO\ndef twice(x): return floor(TWO * x)"
    linker = Linker([], "")
    linked = link_reference(linker, {"task.py": task, "helper.py": helper, "two.py": "TWO = 2"})
    assert loaded(linker, linked)[linked.names["reference"]](4) == 8


def test_files_that_import_each_other_are_named():
    files = {"task.py": "from a import reference", "a.py": "from task import reference"}
    with pytest.raises(NoModule, match="circle"):
        link_reference(Linker([], ""), files)


def test_launches_are_wrapped_and_kernels_are_not_touched():
    kernel = "@triton.jit\ndef k(x):\n    x[0](1)\n"
    source = with_launches_through(f"{kernel}later = k[g]\nops.other[g](y[0])\n", "w")
    assert source == f"{kernel}later = w(k)[g]\nw(ops.other)[g](y[0])\n"


def test_a_dot_keeps_the_precision_that_it_was_judged_in():
    source = (
        "import triton.language as tl\ntl.dot(a, b)\ntl.dot(a, b, allow_tf32=True)\nnp.dot(a, b)\n"
    )
    assert with_ieee_dots(source) == source.replace(
        "tl.dot(a, b)", 'tl.dot(a, b, input_precision="ieee")'
    )


@pytest.mark.parametrize(("module", "package"), [("a.b.ops", "a.b"), ("a.b.__init__", "a.b")])
def test_relative_imports_name_the_users_package(module, package):
    source = with_absolute_imports("from . import x\nfrom ..y import z\n", module)
    assert source == f"from {package} import x\nfrom a.y import z\n"


def test_what_a_worker_reports_cannot_become_code():
    assert (
        eval(Outline(kind="value", value="'); raise SystemExit #").code) == "'); raise SystemExit #"
    )
    assert eval(literal({"a": -math.inf})) == {"a": -math.inf}
    with pytest.raises(ValueError, match="not a name"):
        Outline(kind="dtype", text="float16; raise SystemExit")


def test_any_task_name_gives_a_module_that_can_be_imported():
    names = [identifier(each) for each in ("12_Gemm", "my öp", "test_x", "核")]
    assert names == ["kernel_12_Gemm", "my_op", "kernel_test_x", "kernel"]
