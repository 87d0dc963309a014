"""Values that would trip a device-side assert raise before the operator runs."""

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from flopsmith.worker.referee.device_asserts import CheckedOperands
from flopsmith.worker.referee.oracle import OriginalFailed, expect
from flopsmith.worker.task import Task

X = torch.arange(15.0).view(3, 5) / 15
ROWS = torch.tensor([True, False, True])


class ContextLost(BaseException):
    pass


class AsOnAGpu(TorchDispatchMode):
    """An operator that refuses its values is fatal, as on a GPU."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        try:
            return func(*args, **(kwargs or {}))
        except (RuntimeError, IndexError) as error:
            raise ContextLost from error


def at(value):
    return torch.tensor([0, value, 1])


# Each with the first and the last value that it takes.
OPERATORS = {
    "subscript": (lambda n: X[at(n)], -3, 2),
    "second axis": (lambda n: X[:, at(n)], -5, 4),
    "after a mask": (lambda n: X[ROWS, at(n)[:2]], -5, 4),
    "assignment": (lambda n: X.clone().index_put_((at(n),), X), -3, 2),
    "gather": (lambda n: X.gather(-1, at(n)[:, None]), 0, 4),
    "scatter_add": (lambda n: X.scatter_add(0, at(n)[:, None], X), 0, 2),
    "index_select": (lambda n: X.index_select(1, at(n)), 0, 4),
    "index_add": (lambda n: X.index_add(0, at(n), X), 0, 2),
    "index_fill": (lambda n: X.index_fill(0, at(n), 1), -3, 2),
    "embedding": (lambda n: functional.embedding(at(n), X), 0, 2),
    "cross_entropy": (lambda n: functional.cross_entropy(X, at(n)), 0, 4),
    "binary": (lambda n: functional.binary_cross_entropy(X * 0 + n, X), 0, 1),
    "bernoulli": (lambda n: torch.bernoulli(X * 0 + n), 0, 1),
}


@pytest.mark.parametrize(("call", "first", "last"), OPERATORS.values(), ids=OPERATORS)
def test_exactly_the_values_out_of_range_are_stopped(call, first, last):
    with AsOnAGpu(), CheckedOperands():
        for good in (first, last):
            call(good)
        for bad in (first - 1, last + 1):
            with pytest.raises(IndexError, match=f"got {bad}"):
                call(bad)


def test_an_ignored_label_is_no_index_and_a_nan_is_no_probability():
    with AsOnAGpu(), CheckedOperands():
        assert functional.cross_entropy(X, at(-100)).isfinite()
        with pytest.raises(IndexError, match="got nan"):
            functional.binary_cross_entropy(X * torch.nan, X)


def test_a_rare_operator_is_tried_on_copies_and_draws_the_same_numbers():
    def draws():
        torch.manual_seed(0)
        return torch.multinomial(X, 9, True), X.clone().put_(at(2), X[0, :3], accumulate=True)

    plain, seen = draws(), []

    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with Seen(), CheckedOperands():
        assert all(map(torch.equal, draws(), plain))
    assert seen.count(torch.ops.aten.multinomial.default) == 2


def test_a_reference_with_a_bad_index_fails_as_the_original():
    task = Task(lambda x, index: x[index], tuple, [], [], ["x", "index"])
    with AsOnAGpu(), pytest.raises(OriginalFailed, match="`index` takes -3 to 2 here, and got 3"):
        expect(task, (X, at(3)))


@pytest.mark.gpu
def test_the_gpu_outlives_a_bad_index():
    task = Task(lambda x, index: x.take(index) + x[index, 0], tuple, [], [], ["x", "index"])
    for bad in (3, 99):
        with pytest.raises(OriginalFailed):
            expect(task, (X.cuda(), at(bad).cuda()))
    assert expect(task, (X.cuda(), at(2).cuda())).finite
