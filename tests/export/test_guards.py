"""How a guard is written into code as people spell it. The winner says "fast" here."""

from dataclasses import dataclass

import pytest
import torch

from flopsmith.export.guards import NoGradients, PatchPlan, plans_for
from flopsmith.export.patch import make_patch
from flopsmith.formats.task import Origin, TaskSources
from flopsmith.protocol.export import FunctionGradients, GradientReport
from flopsmith.worker.export.runtime.autograd_guard import needs_autograd

FROZEN, LEARNING = torch.ones(2), torch.ones(2, requires_grad=True)
PLAIN = 'def f(x):\n    return "slow"\n'
SPELLINGS = {
    "plain": PLAIN,
    "one line": 'def f(x): return "slow"\n',
    "tabs": 'def f(x):\n\tif x is not None:\n\t\treturn "slow"\n',
    "lambda": 'f = lambda x: "slow"\n',
    "stars": 'def f(*args, **kwargs):\n    return "slow"\n',
    "constant": 'SPEED = "slow"\n\n\ndef f(x):\n    return SPEED\n',
    "two constants": 'A, B = "slow", ""\ndef g():\n    return A + B\ndef f(x):\n    return g()\n',
    "global": 'n = 0\ndef f(x):\n    global n\n    n += 1\n    return "slow"\n',
    "decorated": 'import functools\n@functools.singledispatch\ndef f(x):\n    return "slow"\n',
    "partial": 'import functools as t\ndef g(a, x):\n    return "slow"\nf = t.partial(g, 1)\n',
    "string": 'def f(x):\n    return """\nslow"""[1:]\n',
    "method": 'class A:\n    def go(self, x):\n        return "slow"\nf = A().go\n',
    "instance": "from torch import nn\nclass A(nn.Module):\n    def forward(self, x):\n"
    '        return "slow"\nf = A()\n',
    "class constant": 'from torch import nn\nclass A(nn.Module):\n    S = "slow"\n\n'
    "    def forward(self, x):\n        return self.S\nf = A()\n",
    "taken names": 'f_fast = g_fast = _needs_autograd = 0\ndef g():\n    return "slow"\n'
    "def f(x):\n    return g()\n",
}


@pytest.fixture
def patched(tmp_path):
    def patched(start, winner, plan=None, kind="function", **gradients):
        (file := tmp_path / "ops.py").write_text(start)
        task = TaskSources(name="t", files={}, start=start, origin=Origin.of(kind, file))
        report = GradientReport(
            functions={"f": FunctionGradients(is_differentiable=True, **gradients)}
        )
        return make_patch(task, winner, {"f"}, plan=plan or next(plans_for(["f"], report))).patched

    return patched


def loaded(source):
    exec(source, names := {})
    return names["f"]


def speeds(source):
    f = loaded(source)
    with torch.no_grad():
        inference = f(LEARNING)
    return f(LEARNING), f(FROZEN), inference


@pytest.mark.parametrize("start", SPELLINGS.values(), ids=SPELLINGS)
def test_only_a_call_that_autograd_records_gets_the_original(patched, start):
    assert speeds(patched(start, start.replace("slow", "fast"))) == ("slow", "fast", "fast")


@pytest.mark.parametrize(
    ("start", "winner"),
    [
        ('S = "slow"\ndef f(x):\n    return S\n', 'def f(x):\n    S = "fast"\n    return S\n'),
        ('def f(x, s="slow"):\n    return s\n', 'def f(x, s="fast"):\n    return s\n'),
        (PLAIN, 'def f(x, s="fast"):\n    return s\n'),
        (PLAIN, 'def g(x):\n    return "fast"\nf = g\n'),
        (PLAIN, 'def d(g):\n    return lambda x: "fast"\n@d\ndef f(x):\n    return 1\n'),
        (
            'from os.path import basename as g\ndef f(x):\n    return g("a/slow")\n',
            'def g(_):\n    return "fast"\ndef f(x):\n    return g("a/slow")\n',
        ),
        (
            'def g(_):\n    return "slow"\ndef f(x):\n    return g("a/fast")\n',
            'from os.path import basename as g\ndef f(x):\n    return g("a/fast")\n',
        ),
        ('def g():\n    return "slow"\ndef f(x):\n    return g()\n', PLAIN.replace("slow", "fast")),
    ],
    ids=["local", "default", "parameter", "alias", "decorator", "import", "def", "dropped helper"],
)
@pytest.mark.parametrize("kind", ["function", "folder"])
def test_a_winner_of_another_build(patched, start, winner, kind):
    assert speeds(patched(start, winner, kind=kind)) == ("slow", "fast", "fast")


def test_a_patched_file_can_be_patched_again(patched):
    once = patched(PLAIN, PLAIN.replace("slow", "fast"))
    twice = patched(once, once.replace('"fast"', '"faster"'))
    assert speeds(twice) == ("slow", "faster", "faster")
    assert twice.count("def _needs_autograd") == 1


@dataclass
class Holder:
    tensor: torch.Tensor


def test_gradients_are_found_in_containers_and_feared_in_other_objects(patched):
    f = loaded(patched(PLAIN, PLAIN.replace("slow", "fast")))
    loop = [FROZEN]
    loop.append(loop)
    hiding = [[{"a": (FROZEN, LEARNING)}], Holder(LEARNING), torch.nn.Linear(1, 1), loop]
    assert [f(value) for value in hiding] == ["slow"] * 4
    assert f([FROZEN, None, 1, 0.5, "mean", torch.float16, {"a": torch.nn.ReLU()}]) == "fast"


@pytest.mark.slow
def test_a_compiled_guard_looks_inside_a_module_where_the_compiler_can():
    torch.compiler.reset()
    layer = torch.nn.Linear(1, 1)
    needs = torch.compile(lambda: FROZEN * needs_autograd(layer), fullgraph=True, backend="eager")
    assert needs().all()
    with torch.no_grad():
        assert not needs().any()
    layer.requires_grad_(False)
    assert needs().all() == (torch.__version__ < "2.13")


def test_an_argument_that_the_example_left_out_was_not_judged(patched):
    start = 'def f(x, bias=None):\n    return "slow"\n'
    f = loaded(patched(start, start.replace("slow", "fast"), judged=[0]))
    assert (f(LEARNING), f(LEARNING, FROZEN), f(LEARNING, bias=LEARNING)) == (
        "fast",
        "fast",
        "slow",
    )


def test_triton_code_whose_gradients_were_all_judged_needs_no_guard(patched):
    winner = PLAIN.replace("slow", "fast")
    assert patched(PLAIN, winner, judged=[0]) == winner


def test_a_guard_takes_further_conditions(patched):
    class Short:
        def code(self, site):
            return f"len({site.parameters[0].name}) < 3"

    plan = PatchPlan({"f": [NoGradients(), Short()]})
    f = loaded(patched(PLAIN, PLAIN.replace("slow", "fast"), plan))
    assert (f(FROZEN), f(LEARNING), f(torch.ones(3))) == ("fast", "slow", "slow")
