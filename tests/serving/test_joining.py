"""Choosing a kernel for each workload, writing that as plain Python, and reading it back."""

import random
from textwrap import dedent

import pytest
import torch

from flopsmith.protocol.referee import BenchWorkload, Work
from flopsmith.tuner.by_workload import join_fastest
from flopsmith.tuner.dispatch import MOST_BRANCHES, plan_dispatch
from flopsmith.tuner.joining import MARK, CannotJoin, join, kernel_at
from flopsmith.worker.referee.traits import traits_of
from tests.support.scripted_judge import make_setup

KERNEL = '''\
import torch

BLOCK = {block}


def launch(x, block):
    return "{name}", block


def run(x):
    """Doubles x."""
    x = x.contiguous()
    result = launch(x, BLOCK)
    return result
'''


def kernel(name="plain", block=16):
    return KERNEL.format(name=name, block=block)


def tensor(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def setup_at(*tensors, start=None, function="run"):
    workloads = [
        BenchWorkload({"at": at}, Work(), function=function, traits=list(traits_of((x,))))
        for at, x in enumerate(tensors)
    ]
    functions = [] if function == "run" else [function]
    return make_setup(workloads=workloads, start_source=start or kernel(), functions=functions)


def joined(setup, *sources):
    """With each source the fastest at its own workload."""
    times = [{own: 1.0} for own in sources]
    return join(setup, plan_dispatch(setup.workloads, times))


def call(source, *arguments, name="run"):
    exec(source, module := {})
    return eval(name, module)(*arguments)


def test_only_what_differs_goes_into_the_branches():
    setup = setup_at(tensor(1, 8), tensor(64, 8), tensor(4096, 8))
    source = joined(setup, kernel(block=1), kernel("split", 1), kernel())
    assert source.endswith(
        dedent(f'''\
        def run(x):
            """Doubles x."""
            x = x.contiguous()
            {MARK}
            if x.shape[0] <= 8:
                result = launch(x, BLOCK_2)
            elif x.shape[0] <= 512:
                result = launch_2(x, BLOCK_2)
            else:
                result = launch(x, BLOCK)
            return result
        ''')
    )
    assert source.count("def launch") == 2
    found = [call(source, tensor(rows, 8)) for rows in (8, 9, 512, 513)]
    assert found == [("plain", 1), ("split", 1), ("split", 1), ("plain", 16)]


def test_a_joined_file_comes_apart_and_does_not_grow_when_it_is_joined_again():
    setup = setup_at(tensor(1, 8), tensor(4096, 8))
    source = first = joined(setup, kernel("split", 1), kernel())
    for _ in range(3):
        small, large = (kernel_at(setup, source, at) for at in setup.workloads)
        assert large.split() == kernel().split()
        assert (call(small, tensor(4096, 8)), small.count("def ")) == (("split", 1), 2)
        source = joined(setup, small, large)
    assert source.split() == first.split()


def test_a_condition_that_was_edited_beyond_reading_stays():
    setup = setup_at(tensor(1, 8), tensor(4096, 8))
    source = joined(setup, kernel(block=1), kernel()).replace("<= 64", "% 2")
    assert kernel_at(setup, source, setup.workloads[0]) == source


def test_the_choice_is_made_before_an_argument_is_reshaped():
    setup = setup_at(tensor(1, 8), tensor(4096, 8))
    small, large = (kernel(block=b).replace("x.contiguous()", "x.flatten()") for b in (1, 16))
    assert call(joined(setup, small, large), tensor(64, 8)) == ("plain", 1)


def test_dtypes_and_middle_axes_tell_calls_apart():
    calls = [tensor(2, 1, 8), tensor(2, 512, 8), tensor(2, 512, 8, dtype=torch.float32)]
    source = joined(setup := setup_at(*calls), *(kernel(block=block) for block in (1, 2, 3)))
    assert [call(source, x)[1] for x in calls] == [1, 2, 3]
    parts = [kernel_at(setup, source, at) for at in setup.workloads]
    assert [call(part, calls[0])[1] for part in parts] == [1, 2, 3]


def test_another_authors_names_imports_and_set_up_come_along():
    other = """\
import math
import torch

SEEN = []
SEEN.append("imported")


def run(rows):
    return SEEN[0], math.isqrt(rows.shape[1])
"""
    source = joined(setup_at(tensor(1, 9), tensor(4096, 9)), other, kernel())
    assert [call(source, tensor(m, 9)) for m in (1, 99)] == [("imported", 3), ("plain", 16)]


_CLASS = """\
def unused_here():
    pass


class Scale:
    def forward(self, x):
        return {forward}

    def backward(self, gradient):
        return {backward}
"""


def test_a_method_is_joined_unless_the_rest_of_its_class_differs():
    def version(forward, backward=0):
        return _CLASS.format(forward=forward, backward=backward)

    setup = setup_at(tensor(1, 8), tensor(4096, 8), start=version(0), function="Scale.apply")
    source = joined(setup, version(1), version(2))
    assert [call(source, tensor(m, 8), name="Scale().forward") for m in (1, 99)] == [1, 2]
    assert "def unused_here" in source
    with pytest.raises(CannotJoin, match="differs in more than"):
        joined(setup, version(1, backward=5), version(2))


def test_nothing_is_added_outside_the_evolve_markers():
    def version(block):
        marked = f"# EVOLVE-BLOCK-START\nBLOCK = {block}\n# EVOLVE-BLOCK-END"
        return kernel().replace("BLOCK = 16", marked)

    setup = setup_at(tensor(1, 8), tensor(4096, 8), start=version(16))
    assert join_fastest(setup, version(16), {version(1): [2, 0.5]}) is None


def test_a_kernel_that_is_nearly_the_fastest_saves_a_branch():
    workloads = setup_at(*(tensor(m, 8) for m in (1, 16, 256))).workloads
    times = [{"now": 20, "a": 10, "b": 10.1}, {"now": 20, "a": 15, "b": 10}, {"now": 20, "b": 21}]
    first, last = plan_dispatch(workloads, times)["run"]
    assert (first.source, first.workloads, first.tests[0].trait.value) == ("b", (0, 1), 64)
    assert (last.source, last.tests) == ("now", ())


@pytest.mark.parametrize("seed", range(20))
def test_every_workload_reaches_its_branch_and_none_gets_slower(seed):
    chance = random.Random(seed)
    shapes = {(4 ** chance.randrange(5), 8 << chance.randrange(3)) for _ in range(9)}
    workloads = setup_at(*(tensor(*shape) for shape in sorted(shapes))).workloads
    times = [{name: chance.uniform(1, 2) for name in "nabcd"} for _ in workloads]
    branches = plan_dispatch(workloads, times)["run"]
    assert len(branches) <= MOST_BRANCHES
    for at, workload in enumerate(workloads):
        taken = next(b for b in branches if all(test.holds_at(workload) for test in b.tests))
        assert at in taken.workloads
        assert times[at][taken.source] <= 1.005 * times[at]["n"]
