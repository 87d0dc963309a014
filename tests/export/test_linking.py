"""Several files in one module."""

import inspect
import math
from collections import Counter

import pytest

from flopsmith.export.domain_guard import literal
from flopsmith.export.linker import (
    Linker,
    link_reference,
    runtime_source,
    with_absolute_imports,
    with_ieee_dots,
    with_launches_through,
)
from flopsmith.export.module import _declaration, code_of, identifier
from flopsmith.export.outcome import NoModule
from flopsmith.protocol.export import FunctionSchema, ParameterSpec, ValueSpec
from flopsmith.pysource.statements import File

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
    exec("\n".join([linker.imports, *(part.text for part in parts)]), names)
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
        "tl.dot(a, b)", "tl.dot(a, b, input_precision='ieee')"
    )


@pytest.mark.parametrize(("module", "package"), [("a.b.ops", "a.b"), ("a.b.__init__", "a.b")])
def test_relative_imports_name_the_users_package(module, package):
    source = with_absolute_imports("from . import x\nfrom ..y import z\n", module)
    assert source == f"from {package} import x\nfrom a.y import z\n"


def test_what_a_worker_reports_cannot_become_code():
    assert eval(code_of(ValueSpec("scalar", "'); raise SystemExit #"))) == "'); raise SystemExit #"
    assert eval(literal({"a": -math.inf})) == {"a": -math.inf}


@pytest.mark.parametrize(
    "written", ["a, /, b=1, *c, d, e='x', **f", "a, b=None, /, *, c", "*a", ""]
)
def test_a_function_is_declared_as_its_user_did(written):
    parameters = [
        ParameterSpec(
            p.name, p.kind, None if p.default is p.empty else ValueSpec("scalar", p.default)
        )
        for p in inspect.signature(eval(f"lambda {written}: 0")).parameters.values()
    ]
    assert _declaration(FunctionSchema("f", parameters)) == written


@pytest.mark.slow
@pytest.mark.parametrize("file", ["op_dispatch", "op_checks"])
def test_no_two_files_of_the_runtime_define_the_same_name(file):
    body = [
        statement for statement in File.of(runtime_source(file)).body if not statement.is_import
    ]
    counts = Counter(name for statement in body for name in statement.binds)
    assert "tensors_in" in counts
    assert [name for name, count in counts.items() if count > 1] == []


def test_any_task_name_gives_a_module_that_can_be_imported():
    names = [identifier(name) for name in ("12_Gemm", "my öp", "test_x", "核")]
    assert names == ["kernel_12_Gemm", "my_op", "kernel_test_x", "kernel"]
